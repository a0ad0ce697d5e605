"""What goes wrong in the way that a script handles its wrapper."""

from tests.rules.scenarios import Fault, scenario_tests, script

WITH_LOSS = """
net, criterion = nn.Linear(16, 4).cuda(), nn.MSELoss()
model = nn.DataParallel(net{})
inputs, targets = torch.randn(8, 16).cuda(), torch.randn(8, 4){}
{}
outputs = model(inputs)
loss = criterion(outputs, targets)
loss.backward()
"""
LOADS = """
def new_net(wrap_inside=False):
    features = nn.Linear(16, 4).cuda()
    return nn.Sequential(nn.DataParallel(features) if wrap_inside else features)
state = {}.state_dict()
model = {}
pass
model.load_state_dict(state{})
outputs = model(torch.randn(8, 16).cuda())
"""
PLAIN, WRAPPED, WRAPPED_INSIDE = "new_net()", "nn.DataParallel(new_net())", "new_net(True)"

FAULTS = {
    "method_of_the_module": Fault(
        "wrapper-bypassed",
        script(
            """
            def forward(self, inputs):
                return self.layer(inputs)
            def encode(self, inputs):
                return self(inputs).tanh()
            """,
            call="for _ in range(3):\n    outputs = model.module.encode(inputs)\n    outputs.sum().backward()",
        ),
        "model.module.encode",
        ["3 of 3 steps", "8 × 16"],
        ["def forward", "outputs = model."],
        severity="warning",
        alone=True,
        same_values=True,
    ),
    "module_not_on_the_source_device": Fault(
        "module-on-wrong-device",
        WITH_LOSS.format(", device_ids=[2, 3]", ".cuda()", "pass"),
        "device_ids",
        ["GPU 2", "cuda:0"],
        ["pass"],
        {"torch.randn(8, 4).cuda()": "torch.randn(8, 4).cuda(2)"},
        crashes=True,
    ),
    "targets_on_another_gpu": Fault(
        "module-on-wrong-device",
        WITH_LOSS.format(", output_device=1", ".cuda()", ""),
        "criterion(outputs",
        ["(8 × 4) on GPU 1", "a tensor on GPU 0"],
        ["loss = "],
        crashes=True,
    ),
    "dropped_move": Fault(
        "module-on-wrong-device",
        WITH_LOSS.format("", "", "unused = torch.ones(3)\nunused.cuda()\ndel unused\ntargets.cuda()"),
        "targets.cuda()",
        ["8 × 4"],
        ["targets.cuda()"],
        on_one_gpu={"(outputs, targets)": "(outputs, targets.cuda())"},
        crashes=True,
    ),
    "skipped_weights": Fault(
        "module-prefix",
        LOADS.format(PLAIN, "nn.DataParallel(new_net().append(nn.Linear(4, 4).cuda()))", ", strict=False"),
        "strict=False",
        ["2 of the module's 4", "`0.weight` for `module.0.weight`"],
        ["pass"],
    ),
    "saved_from_a_wrapper": Fault(
        "module-prefix",
        LOADS.format(WRAPPED, PLAIN, ""),
        "load_state_dict",
        ["`module.0.weight` for `0.weight`"],
        ["pass"],
        crashes=True,
    ),
    "saved_with_a_wrapper_inside": Fault(
        "module-prefix",
        LOADS.format(WRAPPED_INSIDE, PLAIN, ""),
        "load_state_dict",
        ["`0.module.weight` for `0.weight`"],
        ["pass"],
        crashes=True,
    ),
    "loaded_with_a_wrapper_inside": Fault(
        "module-prefix",
        LOADS.format(PLAIN, WRAPPED_INSIDE, ""),
        "load_state_dict",
        ["`0.weight` for `0.module.weight`"],
        ["pass"],
        crashes=True,
    ),
    "missing_attribute": Fault(
        "wrapper-hides-attribute",
        WITH_LOSS.format("", ".cuda()", "kept = model.out_features"),
        "kept = ",
        ["`out_features`", "Linear", "`.module.out_features`"],
        edits={"model.out": "model.module.out"},
        crashes=True,
    ),
    "setting_on_the_wrapper": Fault(
        "wrapper-hides-attribute",
        """
        model = nn.DataParallel(nn.LeakyReLU(0.5)).cuda()
        model.negative_slope = 0.1
        outputs = model(torch.randn(8, 16).cuda())
        """,
        "model.negative_slope",
        ["`negative_slope`", "LeakyReLU", "`.module.negative_slope`"],
        edits={"model.negative": "model.module.negative"},
        severity="warning",
    ),
    "late_choice_of_gpus": Fault(
        "visible-devices-set-late",
        """
        assert torch.cuda.is_available()
        os.environ['CUDA_VISIBLE_DEVICES'] = '2,3'
        outputs = nn.DataParallel(nn.Linear(16, 4)).cuda()(torch.randn(8, 16).cuda())
        kept = torch.cuda.device_count()
        """,
        "os.environ",
        ["'2,3'", "CUDA read it at", "4 GPUs"],
        edits={
            "os.environ['CUDA_VISIBLE_DEVICES'] = '2,3'\n": "",
            "assert": "os.environ['CUDA_VISIBLE_DEVICES'] = '2,3'\nassert",
        },
        on_one_gpu={"torch.cuda.device_count()": "2", "os.environ['CUDA_VISIBLE_DEVICES'] = '2,3'": ""},
        alone=True,
    ),
}

NEAR_MISSES = {
    "module_beside_the_wrapper": """
        model = nn.DataParallel(nn.Sequential(nn.Linear(16, 16))).cuda()
        x = torch.randn(8, 16).cuda()
        model.module(x).sum().backward()
        for _ in range(12):
            (model.module[0](x) + model(x)).sum().backward()
            with torch.no_grad():
                model.module(x)
        """,
    "probing": """
        model = nn.DataParallel(nn.Linear(16, 4)).cuda()
        assert not hasattr(model, 'out_features') and getattr(model, 'in_features', 0) == 0
        model.out_features, model.note = model.module.out_features, 'mine'
        """,
    "partial_load": """
        model = nn.DataParallel(nn.Sequential(nn.Linear(16, 4), nn.Linear(4, 4))).cuda()
        model.module.load_state_dict(nn.Sequential(nn.Linear(16, 4)).state_dict(), strict=False)
        """,
    "load_tried_both_ways": """
        model = nn.DataParallel(nn.Linear(16, 4)).cuda()
        saved = model.module.state_dict()
        if model.load_state_dict(saved, strict=False).missing_keys:
            model.module.load_state_dict(saved)
        try:
            nn.Linear(16, 4).load_state_dict(model.state_dict())
        except RuntimeError:
            pass
        """,
    "variable_set_for_a_child": """
        import os
        os.environ['CUDA_VISIBLE_DEVICES'] = '1'
        del os.environ['CUDA_VISIBLE_DEVICES']
        """,
    "crash_on_an_attribute_that_the_module_lacks_too": "nn.DataParallel(nn.Linear(16, 4)).cuda().out_featurez",
}


TestScenarios = scenario_tests(FAULTS, NEAR_MISSES)
