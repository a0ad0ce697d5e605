"""input-not-split, non-batch-tensor-split, wrong-split-dimension and batch-too-small."""

from tests.rules.scenarios import Fault, net, run_alone, scenario_tests

NORMALISED = """
model = nn.DataParallel(nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8))).cuda()
data = torch.utils.data.TensorDataset(torch.randn({samples}, 16))
loader = torch.utils.data.DataLoader(data, batch_size=16)
for step, (x,) in enumerate(loader):
    model(x).sum().backward()
    if step == {last_step}:
        break
"""
DROP_LAST = {"batch_size=16)": "batch_size=16, drop_last=True)"}

FAULTS = {
    "lengths_in_a_dict": Fault(
        "input-not-split",
        net("""
            def forward(self, batch):
                rows = [batch['x'][i, : batch['n'][i]].mean(0) for i in range(len(batch['x']))]
                return self.layer(torch.stack(rows))
        model = nn.DataParallel(Net()).cuda()
        batch = {'x': torch.randn(8, 9, 16), 'n': [9, 8, 7, 6, 5, 4, 3, 2]}
        out = model(batch)
        """),
        "model(batch)",
        ["`batch['n']` is a list of 8", "2 + 2 + 2 + 2", "6 of the 8"],
        {"out = ": "batch['n'] = torch.as_tensor(batch['n'])\nout = "},
    ),
    "names_by_keyword": Fault(
        "input-not-split",
        net("""
            def forward(self, x, tasks):
                return torch.stack([self.layer(row) * len(task) for task, row in zip(tasks, x)])
        model = nn.DataParallel(Net()).cuda()
        x, names = torch.randn(8, 16), list('abcdefgh')
        out = model(x, tasks=names)
        """),
        "tasks=names",
        ["`names` is a list of 8"],
        {
            "tasks=names": "tasks=(names, torch.arange(len(names)))",
            "return torch": "tasks = [tasks[0][row] for row in tasks[1].tolist()]; return torch",
        },
    ),
    "user_dict": Fault(
        "input-not-split",
        net("""
            def forward(self, batch):
                return self.layer(batch['x'])
        import collections
        model = nn.DataParallel(Net()).cuda()
        encoded = collections.UserDict(x=torch.randn(8, 16).cuda())
        out = model(encoded)
        """),
        "model(encoded)",
        ["UserDict", "`encoded['x']` (8 × 16)"],
        {"model(encoded)": "model(dict(encoded))"},
        crashes=True,
    ),
    "object_with_a_loss_inside": Fault(
        "input-not-split",
        net("""
            def forward(self, batch):
                return self.layer(batch.x.cuda()).mean().view(1)
        import types
        model = nn.DataParallel(Net()).cuda()
        sample = types.SimpleNamespace(x=torch.randn(8, 16))
        out = model(sample)
        """),
        "model(sample)",
        ["all 4 replicas", "`sample.x` (8 × 16)"],
        {"model(sample)": "model({'x': sample.x})", "batch.x": "batch['x']"},
    ),
    "adjacency": Fault(
        "non-batch-tensor-split",
        net("""
            def forward(self, edges, nodes):
                return self.layer(edges @ nodes).mean(1)
        model = nn.DataParallel(Net()).cuda()
        edges, nodes = torch.eye(20), torch.randn(8, 20, 16)
        out = model(edges, nodes)
        """),
        "model(edges",
        ["`edges` (20 × 20)", "5 × 20"],
        {"model(edges": "model(torch.cat([edges] * len(model.device_ids))"},
    ),
    "rows_vanish": Fault(
        "non-batch-tensor-split",
        net("""
            def forward(self, scale, x):
                return self.layer(x) * scale
        model = nn.DataParallel(Net()).cuda()
        x, scale = torch.randn(32, 16), torch.ones(1, 4)
        out = model(scale, x)
        """),
        "model(scale, x",
        ["`scale` (1 × 4)", "24 of its 32 rows"],
        {"model(scale, x)": "model(torch.cat([scale] * len(model.device_ids)), x)\nassert len(out) == 32"},
    ),
    "lstm_state": Fault(
        "non-batch-tensor-split",
        net("""
                self.rnn = nn.LSTM(16, 16, 4, batch_first=True)
            def forward(self, x, hidden):
                return self.rnn(x, hidden)[0]
        model = nn.DataParallel(Net()).cuda()
        x, state = torch.randn(24, 5, 16), (torch.zeros(4, 24, 16), torch.zeros(4, 24, 16))
        out = model(x, state)
        """),
        "model(x, state",
        ["`state[0]` (4 × 24 × 16)", "1 × 24 × 16"],
        {
            "model(x, state)": "model(x, tuple(part.transpose(0, 1) for part in state))",
            "return self": "hidden = tuple(part.transpose(0, 1).contiguous() for part in hidden); return self",
        },
        crashes=True,
    ),
    "class_weights": Fault(
        "non-batch-tensor-split",
        net("""
            def forward(self, x, y, weights):
                return F.cross_entropy(self.layer(x).repeat(1, 3), y, weights).view(1)
        model = nn.DataParallel(Net()).cuda()
        x, y, weights = torch.randn(32, 16), torch.randint(12, (32,)), torch.ones(12)
        out = model(x, y, weights)
        """),
        "model(x, y",
        ["`weights` (12)"],
        {"model(x, y, weights)": "model(x, y, torch.cat([weights] * len(model.device_ids)))"},
        crashes=True,
    ),
    "time_major_attention": Fault(
        "wrong-split-dimension",
        """
        encoder = nn.TransformerEncoderLayer(16, 2, 32)
        model = nn.DataParallel(encoder).cuda()
        out = model(torch.randn(40, 12, 16))
        """,
        "out = ",
        ["40 × 12 × 16", "10 + 10 + 10 + 10", "`self_attn`", "all 12 sequences"],
        {"(encoder)": "(encoder, dim=1)"},
    ),
    "language_model_with_a_state": Fault(
        "wrong-split-dimension",
        net("""
                self.rnn = nn.LSTM(16, 16, 2)
            def forward(self, x, state):
                return self.rnn(x, state)
        model = nn.DataParallel(Net()).cuda()
        out = model(torch.randn(36, 20, 16), (torch.zeros(2, 20, 16), torch.zeros(2, 20, 16)))
        """),
        "out = ",
        ["9 + 9 + 9 + 9", "all 20 sequences"],
        {"(Net())": "(Net(), dim=1)"},
        crashes=True,
    ),
    "time_major_output": Fault(
        "wrong-split-dimension",
        net("""
            def forward(self, x):
                output = self.layer(x).permute(1, 0, 2)
                return output
        model = nn.DataParallel(Net()).cuda()
        x, target = torch.randn(12, 7, 16), torch.randn(12, 4).cuda()
        error = model(x)[-1] - target
        """),
        "model(x)",
        ["28 × 3 × 4, not 7 × 12 × 4"],
        {"return output": "return output.transpose(0, 1)", "model(x)": "model(x).transpose(0, 1)"},
        crashes=True,
    ),
    "foreseen_last_batch": Fault(
        "batch-too-small",
        NORMALISED.format(samples=1607, last_step=1),
        "model(x)",
        ["1,607 samples", "last batch of 7", "2 + 2 + 2 + 1", "BatchNorm1d"],
        DROP_LAST,
        severity="warning",
    ),
    "last_batch": Fault(
        "batch-too-small",
        NORMALISED.format(samples=23, last_step=None),
        "model(x)",
        ["The last batch, of 7", "2 + 2 + 2 + 1"],
        DROP_LAST,
        crashes=True,
    ),
    "surplus_replica": Fault(
        "batch-too-small",
        net("""
            def forward(self, x, scale=1.0):
                return self.layer(x) * scale
        model = nn.DataParallel(Net()).cuda()
        out = model(torch.randn(9, 16), scale=2.0)
        """),
        "out = ",
        ["3 + 3 + 3", "`scale`"],
        {"scale=2.0": "2.0"},
        crashes=True,
    ),
}

NEAR_MISSES = {
    "settings_as_long_as_the_batch": net("""
            def forward(self, x, scales, size):
                return sum(self.layer(x) * scale for scale in scales) * size[0]
        nn.DataParallel(Net()).cuda()(torch.randn(4, 16), [1, 2, 4, 8], (1, 2, 3, 4))
        """),
    "config_with_a_tensor": net("""
            def forward(self, x, config):
                return self.layer(x) * config.weights.to(x.device).sum()
        import types
        nn.DataParallel(Net()).cuda()(torch.randn(8, 16), types.SimpleNamespace(weights=torch.ones(8), rate=0.1))
        """),
    "unread_file_names": net("""
            def forward(self, batch):
                return self.layer(batch['x'])
        nn.DataParallel(Net()).cuda()({'x': torch.randn(8, 16), 'path': list('abcdefgh')})
        """),
    "second_batch": net("""
            def forward(self, labelled, unlabelled):
                return self.layer(labelled), self.layer(unlabelled)
        nn.DataParallel(Net()).cuda()(torch.randn(8, 16), torch.randn(16, 16))
        """),
    "batch_first_with_states_inside": net("""
                self.rnn = nn.GRU(16, 16, batch_first=True)
            def forward(self, x):
                return self.rnn(x, x.new_zeros(1, len(x), 16))[0]
        nn.DataParallel(Net()).cuda()(torch.randn(8, 5, 16))
        """),
    "time_major_inside_only": net("""
                self.rnn = nn.GRU(16, 16)
            def forward(self, x):
                return self.rnn(x.transpose(0, 1))[0][-1]
        model = nn.DataParallel(Net()).cuda()
        model(torch.randn(8, 5, 16)), model(torch.randn(8, 2, 16))
        """),
    "last_batch_fills_every_gpu": NORMALISED.format(samples=1608, last_step=1),
    "one_image_is_enough": """
        model = nn.DataParallel(nn.BatchNorm2d(3)).cuda()
        model(next(iter(torch.utils.data.DataLoader(torch.randn(23, 3, 4, 4), batch_size=16))))
        """,
    "short_batch_is_skipped": NORMALISED.format(samples=39, last_step=None).replace(
        "    model(x)", "    if len(x) == 16: model(x)"
    ),
}


TestScenarios = scenario_tests(FAULTS, NEAR_MISSES)


def test_an_error_that_one_gpu_would_have_too_gets_no_finding(tmp_path):
    source = net("""
            def forward(self, x, extra, sizes):
                return self.layer(x)
        nn.DataParallel(Net()).cuda()(torch.randn(7, 12), torch.randn(16, 3), [1, 2, 3, 4, 5, 6, 7])
        """)
    run, found = run_alone(tmp_path, source)
    assert "Caught RuntimeError in replica 0" in run.script.error.message
    assert found == []
