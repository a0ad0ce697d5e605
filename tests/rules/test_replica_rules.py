"""What goes wrong inside replicas, and with what they return."""

from tests.rules.scenarios import BACKWARD, WRAP, Fault, net, scenario_tests, script

WITH_LOSS = script(
    """
    def forward(self, inputs, targets):
        logits = self.layer(inputs)
        return F.cross_entropy(logits, targets).view(1)
    """,
    "inputs, targets = torch.randn(13, 16).cuda(), torch.randint(4, (13,)).cuda()",
    "loss = model(inputs, targets).mean()\nloss.backward()",
)
PADDED = WITH_LOSS.replace("13, 16", "16, 16").replace("torch.randint(4, (13,))", "torch.tensor({})")
FORWARD_AND_CALL = ["def forward", "outputs = model("]
FORWARD_AND_LOSS = ["def forward", "loss = model("]
TWO_STEPS = "for _ in range(2):\n    outputs = model(inputs)"
WITH_TABLE = """
    def forward(self, inputs):
        outputs = self.layer(inputs + {})
        return outputs
    """
TABLE = "table = torch.randn(16).cuda()"
RETURNS = """
    def forward(self, inputs):
        outputs = {}
        return outputs
    """

FAULTS = {
    "penalty_read_by_a_method": Fault(
        "state-lost-in-forward",
        script(
            """
                self.penalty = 0.0
            def forward(self, inputs):
                outputs = features = self.layer(inputs)
                self.penalty = features.abs().mean()
                return outputs
            def extra(self):
                return self.penalty
            """,
            call="outputs = model(inputs); penalty = model.module.extra()\n"
            "loss = outputs.sum() + penalty\nloss.backward()",
        ),
        "self.penalty = features",
        ["`penalty`", "still 0.0", "4 replicas"],
        FORWARD_AND_CALL,
        {"self.penalty = features.abs().mean()": "", "; penalty = model.module.extra()": ""},
    ),
    "running_average": Fault(
        "state-lost-in-forward",
        script(
            """
                self.register_buffer('average', torch.zeros(4))
            def forward(self, inputs):
                features = self.layer(inputs)
                outputs = features - self.average
                self.average = self.average.lerp(features.detach().mean(0), 0.1)
                return outputs
            """,
            call=TWO_STEPS,
        ),
        "self.average = self",
        ["`average`", "every pass starts again"],
        FORWARD_AND_CALL,
        {"self.average = self.average.lerp(features.detach().mean(0), 0.1)": ""},
    ),
    "warm_up_counter": Fault(
        "state-lost-in-forward",
        script(
            """
                self.steps = 0
            def forward(self, inputs):
                scale = min(1.0, self.steps / 4)
                self.steps += 1
                return self.layer(inputs) * scale
            """,
            call=TWO_STEPS,
        ),
        "self.steps += 1",
        ["`steps` to 1", "still 0"],
        ["outputs = model("],
        {"self.steps += 1": ""},
    ),
    "stateful_rnn": Fault(
        "state-lost-in-forward",
        script(
            """
                self.rnn, self.state = nn.GRUCell(16, 4), None
            def forward(self, inputs):
                outputs = self.rnn(inputs, self.state)
                self.state = outputs.detach()
                return outputs
            """,
            "state = None",
            TWO_STEPS,
        ),
        "self.state = outputs",
        ["still None"],
        FORWARD_AND_CALL,
        {"self.state)": "state)", "self.state = outputs": "state = outputs"},
    ),
    "bfloat16": Fault(
        "autocast-dtype-lost",
        script(
            RETURNS.format("self.layer(inputs).float()"),
            call="with torch.autocast('cuda', dtype=torch.bfloat16):\n    outputs = model(inputs)",
        ).replace(BACKWARD, ""),
        "model(inputs)",
        ["layer (Linear) computed in float16", "Net.forward"],
        ["def forward"],
    ),
    "unequal_chunks": Fault(
        "mean-of-means", WITH_LOSS, "model(inputs", ["4 + 4 + 4 + 1 samples", "4.00 times"], FORWARD_AND_LOSS
    ),
    "ignored_targets": Fault(
        "mean-of-means",
        PADDED.format([1] * 13 + [-100] * 3),
        "model(inputs",
        ["4 + 4 + 4 + 1 targets", "not -100"],
        FORWARD_AND_LOSS,
    ),
    "masked_mean": Fault(
        "mean-of-means",
        PADDED.format([1] * 13 + [-100] * 3).replace(
            "F.cross_entropy(logits, targets)",
            "(F.cross_entropy(logits, targets, reduction='none').sum() / (targets > 0).sum())",
        ),
        "model(inputs",
        ["4 + 4 + 4 + 1 values"],
        FORWARD_AND_LOSS,
    ),
    "penalty_of_zero": Fault(
        "replica-has-no-parameters",
        WITH_LOSS.replace("13", "12").replace(
            "return F", "decay = sum(p.square().sum() for p in self.parameters())\n        return 0.1 * decay + F"
        ),
        "decay = ",
        ["a sum over it is 0"],
        ["loss = model("],
        {"sum(p.square().sum() for p in self.parameters())": "0", "net = ": "weight_decay = 0.1\nnet = "},
    ),
    "first_parameter": Fault(
        "replica-has-no-parameters",
        script("""
            def forward(self, inputs):
                device, dtype = next(iter(self.parameters())).device, torch.float32
                return self.layer(inputs + torch.ones(16, device=device, dtype=dtype))
            """),
        "next(iter",
        ["StopIteration"],
        ["device, dtype ="],
        crashes=True,
    ),
    "first_parameter_in_a_library": Fault(
        "replica-has-no-parameters",
        script(
            RETURNS.format("self.layer(inputs.to(device_of(self)))"),
            "library = os.path.join(os.path.dirname(torch.__path__[0]), 'library.py')\n"
            "device_of = eval(compile('lambda module: next(module.parameters()).device', library, 'eval'))",
        ),
        "device_of(self)",
        ["StopIteration", "A library makes the call", "torchrun --nproc-per-node 4"],
        None,
        crashes=True,
    ),
    "plain_tensor": Fault(
        "replica-uses-original",
        script(f"\n        {TABLE}\n        self.table = table" + WITH_TABLE.format("self.table")),
        "self.table)",
        ["`self.table` (16)", "GPU 0 and GPU 1"],
        ["self.table ="],
        crashes=True,
    ),
    "outer_variable": Fault(
        "replica-uses-original",
        script(WITH_TABLE.format("table"), TABLE),
        "+ table",
        ["`table` (16) belongs to no module"],
        ["outputs = self"],
        crashes=True,
    ),
    "stored_device": Fault(
        "replica-uses-original",
        script(
            "\n        self.device = torch.device('cuda:0')" + WITH_TABLE.format("table.to(self.device)"),
            "table = torch.randn(16)",
        ),
        "to(self.device)",
        ["`self.device`"],
        ["outputs = self"],
        crashes=True,
    ),
    "layers_in_a_list": Fault(
        "replica-uses-original",
        script("""
                layers = [nn.Linear(4, 4).cuda()]
                self.layers = layers
            def forward(self, inputs):
                return self.layers[0](self.layer(inputs))
            """),
        "self.layers[0]",
        ["A Linear is reached"],
        ["self.layers ="],
        crashes=True,
    ),
    "bound_method_that_moves_its_input": Fault(
        "replica-uses-original",
        script("""
                self.run = self.encode
            def encode(self, inputs):
                return self.layer(inputs.to(self.layer.weight.device))
            def forward(self, inputs):
                outputs = self.run(inputs)
                return outputs
            """),
        "self.run(inputs)",
        ["`self.run` is bound to the original", "`encode`"],
        ["self.run =", "outputs = self"],
        severity="warning",
        same_values=True,
    ),
    "string": Fault(
        "output-not-gatherable",
        script(
            RETURNS.format("{'scores': self.layer(inputs), 'head': 'linear'}"),
            call="both = model(inputs)\noutputs, kept = both['scores'], both['head'] == 'linear'",
        ),
        "model(inputs)",
        ["`output['head']` is a string"],
        edits={", 'head': 'linear'": "", "model(inputs)": "model(inputs) | {'head': 'linear'}"},
    ),
    "number": Fault(
        "output-not-gatherable",
        script(
            """
            def forward(self, inputs):
                outputs, count = self.layer(inputs), int((inputs > 0).sum())
                return outputs, count
            """,
            call="outputs, count = model(inputs)\nkept = count",
        ),
        "model(inputs)",
        ["`output[1]` is of type int"],
        ["def forward", "outputs, count = model("],
        crashes=True,
    ),
    "on_the_cpu": Fault(
        "output-not-gatherable",
        script(RETURNS.format("self.layer(inputs).cpu()")),
        "model(inputs)",
        ["(2 × 4) is on the CPU"],
        ["def forward"],
        crashes=True,
    ),
    "dataclass": Fault(
        "output-not-gatherable",
        script(
            RETURNS.format("Outputs(self.layer(inputs))"),
            "import dataclasses\nOutputs = dataclasses.make_dataclass('Outputs', ['logits'])",
            "outputs = model(inputs)\noutputs = outputs.logits",
        ),
        "model(inputs)",
        ["of type Outputs"],
        FORWARD_AND_CALL,
        crashes=True,
    ),
    "ragged": Fault(
        "output-not-gatherable",
        script(
            """
            def forward(self, inputs, lengths):
                packed = nn.utils.rnn.pack_padded_sequence(self.layer(inputs), lengths.cpu(), batch_first=True)
                outputs, _ = nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)
                return outputs
            """,
            call="outputs = model(torch.randn(8, 9, 16).cuda(), torch.arange(9, 1, -1))",
        ),
        "outputs = model(",
        ["2 × 9 × 4, 2 × 7 × 4"],
        ["outputs, _ ="],
        crashes=True,
    ),
    "vector_of_unequal_chunks": Fault(
        "loss-is-a-vector",
        WITH_LOSS.replace(".mean()", ""),
        "loss.backward()",
        ["4 + 4 + 4 + 1", "vector of 4"],
        ["loss = model("],
        crashes=True,
    ),
}

NEAR_MISSES = {
    "attributes_that_nobody_reads": net("""
                self.calls, self.last = 0, None
            def forward(self, x):
                self.calls += 1
                self.last = self.layer(x)
                return self.last
        """)
    + WRAP
    + "model(inputs)\nmodel.state_dict(), repr(model), model.train()\n",
    "caches": net("""
                self.table, self.length, self.shift = None, 0, torch.ones(16)
            def forward(self, x):
                self.shift = self.shift.to(x.device)
                if self.table is None or self.length < 16:
                    self.length = 16
                    self.table = torch.ones(self.length, device=x.device)
                return self.layer(x + self.table + self.shift)
        """)
    + WRAP
    + "model(inputs)\nwith torch.no_grad():\n    model.module(inputs)\nprint(model.module.length)\n",
    "layers_of_torch_that_rebind": """
        rnn = nn.GRU(16, 4, batch_first=True)
        model = nn.DataParallel(nn.Sequential(nn.utils.spectral_norm(nn.Linear(16, 16)), nn.BatchNorm1d(5), rnn)).cuda()
        model(torch.randn(8, 5, 16))
        print(model.module[0].weight.shape, model.module[1].running_mean.shape)
        """,
    "float16_as_asked": """
        with torch.autocast('cuda'):
            nn.DataParallel(nn.Linear(16, 4)).cuda()(torch.randn(8, 16))
        """,
    "equal_chunks": WITH_LOSS.replace("13", "12"),
    "equal_padding": PADDED.format([1, 1, 1, -100] * 4),
    "sums": WITH_LOSS.replace("(logits, targets)", "(logits, targets, reduction='sum').div(13)").replace("mean", "sum"),
    "mean_of_the_weights": WITH_LOSS.replace("F.cross_entropy(logits, targets)", "self.layer.weight.abs().mean()"),
    "parameters_with_a_default": net("""
            def forward(self, x):
                return self.layer(x.to(next(self.parameters(), x).device))
        """)
    + WRAP
    + "model(inputs)\n",
    "an_error_that_the_script_catches": net("""
            def forward(self, x):
                return self.layer(x), len(x)
        try:
            nn.DataParallel(Net()).cuda()(torch.randn(8, 16))
        except TypeError:
            pass
        """),
}


TestScenarios = scenario_tests(FAULTS, NEAR_MISSES)
