"""What goes wrong in the way that a script handles its wrapper."""

from tests.rules.scenarios import Fault, net, run_alone, scenario_tests

FAULTS = {
    "method_of_the_module": Fault(
        "wrapper-bypassed",
        net("""
            def forward(self, x):
                return self.layer(x)
            def loss(self, x):
                return self(x).square().mean()
        class Trainer:
            def __init__(self):
                self.net = nn.DataParallel(Net()).cuda()
            def step(self, x):
                loss = self.net.module.loss(x)
                loss.backward()
        trainer = Trainer()
        for _ in range(3):
            trainer.step(torch.randn(8, 16).cuda())
        """),
        "self.net.module.loss",
        ["3 of 3 steps", "8 × 16"],
        {
            "def forward(self, x):": "def forward(self, *args, method='predict', **kwargs):\n"
            "        return getattr(self, method)(*args, **kwargs)\n    def predict(self, x):",
            "self.net.module.loss(x)": "self.net(x, method='loss').mean()",
        },
        severity="warning",
        alone=True,
    ),
    "wrong_home": Fault(
        "module-on-wrong-device",
        """
        net = nn.DataParallel(nn.Linear(16, 4), device_ids=[2, 3]).cuda()
        out = net(torch.randn(8, 16))
        """,
        "device_ids",
        ["GPU 2", "cuda:0"],
        {"out = ": "net.to('cuda:2')\nout = "},
        crashes=True,
    ),
    "dropped_move": Fault(
        "module-on-wrong-device",
        """
        model = nn.DataParallel(nn.Linear(16, 4)).cuda()
        x, y = torch.randn(8, 16), torch.randn(8, 4)
        x.cuda()
        del x
        y.cuda()
        F.mse_loss(model(torch.randn(8, 16)), y)
        """,
        "y.cuda()",
        ["8 × 4"],
        {"y.cuda()": "y = y.cuda()"},
        crashes=True,
    ),
    "skipped_weights": Fault(
        "module-prefix",
        """
        saved = nn.Sequential(nn.Linear(16, 4)).state_dict()
        model = nn.DataParallel(nn.Sequential(nn.Linear(16, 4), nn.Linear(4, 4))).cuda()
        model.load_state_dict(saved, strict=False)
        """,
        "strict=False",
        ["2 of the module's 4", "`0.weight` for `module.0.weight`"],
        {
            "model.load_state_dict(saved": "renamed = {'module.' + key: value for key, value in saved.items()}\n"
            "model.load_state_dict(renamed"
        },
    ),
    "wrapper_in_the_middle": Fault(
        "module-prefix",
        """
        saved = nn.ModuleDict({'features': nn.DataParallel(nn.Linear(16, 4)).cuda()}).state_dict()
        bare = nn.ModuleDict({'features': nn.Linear(16, 4)})
        bare.load_state_dict(saved)
        """,
        "bare.load",
        ["`features.module.weight` for `features.weight`"],
        {
            "bare.load_state_dict(saved)": "renamed = {key.replace('.module.', '.', 1): value for key, value in "
            "saved.items()}\nbare.load_state_dict(renamed)"
        },
        crashes=True,
    ),
    "missing_attribute": Fault(
        "wrapper-hides-attribute",
        """
        model = nn.DataParallel(nn.Linear(16, 4)).cuda()
        width = model.out_features
        """,
        "width = ",
        ["`out_features`", "Linear"],
        {"model.out": "model.module.out"},
        crashes=True,
    ),
    "setting_on_the_wrapper": Fault(
        "wrapper-hides-attribute",
        """
        model = nn.DataParallel(nn.Dropout(0.5)).cuda()
        model.p = 0.1
        """,
        "model.p",
        ["`p`", "Dropout"],
        {"model.p": "model.module.p"},
        severity="warning",
    ),
    "late_choice_of_gpus": Fault(
        "visible-devices-set-late",
        """
        import os
        assert torch.cuda.is_available()
        os.environ['CUDA_VISIBLE_DEVICES'] = '2,3'
        nn.DataParallel(nn.Linear(16, 4)).cuda()(torch.randn(8, 16))
        """,
        "os.environ",
        ["'2,3'", "train.py:6", "4 GPUs"],
        {
            "os.environ['CUDA_VISIBLE_DEVICES'] = '2,3'\n": "",
            "import os": "import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '2,3'",
        },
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
}


TestScenarios = scenario_tests(FAULTS, NEAR_MISSES)


def test_an_attribute_that_the_module_lacks_too_gets_no_finding(tmp_path):
    run, found = run_alone(tmp_path, "nn.DataParallel(nn.Linear(16, 4)).cuda().out_featurez")
    assert (run.script.error.type, found) == ("AttributeError", [])
