"""What goes wrong inside replicas, and with what they return."""

from tests.rules.scenarios import Fault, net, scenario_tests

CALL = "model = nn.DataParallel(Net()).cuda()\nx = torch.randn(8, 16)\nout = model(x)\n"
WITH_LOSS = net("""
        def forward(self, x, y):
            loss = F.cross_entropy(self.layer(x), y)
            return loss.view(1)
    model = nn.DataParallel(Net()).cuda()
    x, y = torch.randn(13, 16), torch.randint(4, (13,))
    loss = model(x, y).mean()
    loss.backward()
    """)
PADDED = WITH_LOSS.replace("torch.randn(13, 16), torch.randint(4, (13,))", "torch.randn(16, 16), torch.tensor({})")


def sums_and_counts(count):
    return {
        "return loss.view(1)": f"count = {count}; return (loss * count).view(1), count.view(1)",
        "loss = model(x, y).mean()": "sums, counts = model(x, y)\nloss = sums.sum() / counts.sum()",
    }


FAULTS = {
    "penalty_read_by_a_method": Fault(
        "state-lost-in-forward",
        net("""
                self.penalty = 0.0
            def forward(self, x):
                output = self.layer(x)
                self.penalty = output.abs().mean()
                return output
            def extra(self):
                return self.penalty
        """)
        + CALL
        + "penalty = model.module.extra()\n",
        "self.penalty = output",
        ["`penalty`", "still 0.0", "4 replicas"],
        {
            "self.penalty = output": "penalty = output",
            "return output": "return output, penalty",
            "out = model(x)\npenalty = model.module.extra()": "output, penalty = model(x)\npenalty = penalty.mean()",
        },
    ),
    "running_average": Fault(
        "state-lost-in-forward",
        net("""
                self.register_buffer('mean', torch.zeros(16))
            def forward(self, x):
                self.mean = (self.mean + x.mean(0)) / 2
                return self.layer(x - self.mean)
        """)
        + CALL,
        "self.mean = (",
        ["`mean`", "every pass starts again"],
        {"self.mean = (self.mean + x.mean(0)) / 2": "self.mean.copy_(((self.mean + x.mean(0)) / 2).detach())"},
    ),
    "warm_up_counter": Fault(
        "state-lost-in-forward",
        net("""
                self.steps = 0
            def forward(self, x):
                scale = min(1.0, self.steps / 100)
                self.steps += 1
                return self.layer(x) * scale
        """)
        + CALL,
        "self.steps += 1",
        ["`steps` to 1", "still 0"],
        {"self.steps += 1": "pass", "out = ": "model.module.steps += 1\nout = "},
    ),
    "stateful_rnn": Fault(
        "state-lost-in-forward",
        net("""
                self.rnn, self.state = nn.GRUCell(16, 4), None
            def forward(self, x):
                output = self.rnn(x, self.state)
                self.state = output.detach()
                return output
        """)
        + CALL,
        "self.state = output",
        ["still None"],
        {
            "forward(self, x)": "forward(self, x, state)",
            "(x, self.state)": "(x, state)",
            "self.state = output": "state = output",
            "return output": "return output, state",
            "out = model(x)": "state = None\noutput, state = model(x, state)",
        },
    ),
    "bfloat16": Fault(
        "autocast-dtype-lost",
        net("""
            def forward(self, x):
                return self.layer(x).float()
        model = nn.DataParallel(Net()).cuda()
        with torch.autocast('cuda', dtype=torch.bfloat16):
            out = model(torch.randn(8, 16))
        """),
        "out = ",
        ["layer (Linear) computed in float16"],
        {
            "model = nn.DataParallel(Net())": "class Bfloat16Net(Net):\n"
            "    def forward(self, *args, **kwargs):\n"
            '        with torch.autocast("cuda", dtype=torch.bfloat16):\n'
            "            return super().forward(*args, **kwargs)\n"
            "model = nn.DataParallel(Bfloat16Net())"
        },
    ),
    "unequal_chunks": Fault(
        "mean-of-means",
        WITH_LOSS,
        "model(x, y)",
        ["4 + 4 + 4 + 1 samples", "4.00 times"],
        sums_and_counts("loss.new_tensor(x.size(0))"),
    ),
    "ignored_targets": Fault(
        "mean-of-means",
        PADDED.format([1] * 13 + [-100] * 3),
        "model(x, y)",
        ["4 + 4 + 4 + 1 targets"],
        sums_and_counts("(y != -100).sum()"),
    ),
    "masked_mean": Fault(
        "mean-of-means",
        PADDED.format([1] * 13 + [0] * 3).replace(
            "F.cross_entropy(self.layer(x), y)", "(self.layer(x).square().sum(1) * y).sum() / y.sum()"
        ),
        "model(x, y)",
        ["4 + 4 + 4 + 1 values"],
        sums_and_counts("y.sum()"),
    ),
    "penalty_of_zero": Fault(
        "replica-has-no-parameters",
        net("""
            def forward(self, x):
                decay = sum(p.square().sum() for p in self.parameters())
                return self.layer(x) + decay
        """)
        + CALL,
        "decay = ",
        ["a sum over it is 0"],
        {
            "decay = sum(p.square().sum() for p in self.parameters())": "decay = 0",
            "out = ": "decay = sum((p.square().sum() for p in model.module.parameters()))\nout = ",
        },
    ),
    "device_property": Fault(
        "replica-has-no-parameters",
        net("""
            def forward(self, x):
                ones = torch.ones(16, device=next(iter(self.parameters())).device)
                return self.layer(x + ones)
        """)
        + CALL,
        "next(iter",
        ["StopIteration"],
        {"next(iter(self.parameters()))": "x"},
        crashes=True,
    ),
    "plain_tensor": Fault(
        "replica-uses-original",
        net("""
                shift = torch.ones(16).cuda()
                self.shift = shift
            def forward(self, x):
                return self.layer(x + self.shift)
        """)
        + CALL,
        "x + self.shift",
        ["`self.shift` (16)", "GPU 0's tensors met GPU 1's"],
        {"self.shift = shift": "self.register_buffer('shift', shift, persistent=False)"},
        crashes=True,
    ),
    "stored_device": Fault(
        "replica-uses-original",
        net("""
                self.device = torch.device('cuda:0')
            def forward(self, x):
                noise = torch.randn(16).to(self.device)
                return self.layer(x + noise)
        """)
        + CALL,
        "to(self.device)",
        ["`self.device`"],
        {"to(self.device)": "to(x.device)"},
        crashes=True,
    ),
    "bound_method_that_moves_its_input": Fault(
        "replica-uses-original",
        net("""
                self.run = self.plain
            def plain(self, x):
                return self.layer(x.to(self.layer.weight.device))
            def forward(self, x):
                return self.run(x)
        """)
        + CALL,
        "self.run(x)",
        ["`self.run` is bound to the original"],
        {"self.run = self.plain": "self.run_name = 'plain'", "self.run(x)": "getattr(self, self.run_name)(x)"},
        severity="warning",
    ),
    "string": Fault(
        "output-not-gatherable",
        net("""
            def forward(self, x):
                return {'scores': self.layer(x), 'head': 'linear'}
        """)
        + CALL,
        "out = ",
        ["`output['head']` is a string"],
        {", 'head': 'linear'": "", "out = model(x)": "output = model(x)\noutput['head'] = ..."},
    ),
    "dataclass": Fault(
        "output-not-gatherable",
        net("""
            def forward(self, x):
                output = Scores(self.layer(x))
                return output
        import dataclasses
        Scores = dataclasses.make_dataclass('Scores', ['logits'])
        """)
        + CALL,
        "out = ",
        ["of type Scores"],
        {"return output": "return vars(output)", "out = model(x)": "output = Scores(**model(x))"},
        crashes=True,
    ),
    "ragged": Fault(
        "output-not-gatherable",
        net("""
            def forward(self, x, lengths):
                packed = nn.utils.rnn.pack_padded_sequence(self.layer(x), lengths.cpu(), batch_first=True)
                return nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)[0]
        out = nn.DataParallel(Net()).cuda()(torch.randn(8, 9, 16), torch.arange(9, 1, -1))
        """),
        "out = ",
        ["2 × 9 × 4, 2 × 7 × 4"],
        {"(packed, batch_first=True)": "(packed, batch_first=True, total_length=x.size(1))"},
        crashes=True,
    ),
    "vector_of_unequal_chunks": Fault(
        "loss-is-a-vector",
        WITH_LOSS.replace(".mean()", ""),
        "loss.backward()",
        ["4 + 4 + 4 + 1", "vector of 4"],
        {
            "loss.backward()": "rows = loss.new_tensor("
            "[chunk.size(0) for chunk in x.chunk(len(model.device_ids), 0)])\n"
            "loss = (loss * rows).sum() / rows.sum()\nloss.backward()"
        },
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
    + CALL
    + "model.state_dict(), repr(model), model.train()\n",
    "caches": net("""
                self.table, self.length, self.shift = None, 0, torch.ones(16)
            def forward(self, x):
                self.shift = self.shift.to(x.device)
                if self.table is None or self.length < 16:
                    self.length = 16
                    self.table = torch.ones(self.length, device=x.device)
                return self.layer(x + self.table + self.shift)
        """)
    + CALL
    + "with torch.no_grad():\n    model.module(x.cuda())\nprint(model.module.length)\n",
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
    "sums": WITH_LOSS.replace("y)\n        return", "y, reduction='sum') / 13\n        return").replace("mean", "sum"),
    "mean_of_the_weights": WITH_LOSS.replace("F.cross_entropy(self.layer(x), y)", "self.layer.weight.abs().mean()"),
    "parameters_with_a_default": net("""
            def forward(self, x):
                return self.layer(x.to(next(self.parameters(), x).device))
        """)
    + CALL,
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
