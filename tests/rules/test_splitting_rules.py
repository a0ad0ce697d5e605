"""input-not-split, non-batch-tensor-split, wrong-split-dimension and batch-too-small."""

from tests.rules.scenarios import Fault, net, scenario_tests, script

NORMALISED = """
net = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Tanh()).cuda()
model = nn.DataParallel(net)
dataset, batch_size = torch.randn({samples}, 16).cuda(), 16
loader = torch.utils.data.DataLoader(dataset, batch_size)
for step, inputs in enumerate(loader):
    model(inputs).sum().backward()
    if step == {last_step}:
        break
"""
# Each replica normalises its own chunk, so one GPU is given the chunks in turn.
IN_CHUNKS = {"model(inputs)": "torch.cat([model(chunk) for chunk in inputs.chunk(4)])"}
CALL = ["outputs = model("]
FORWARD_AND_CALL = ["def forward", *CALL]
SCALED = """
    def forward(self, inputs, scale):
        return self.layer(inputs) * scale
    """

FAULTS = {
    "lengths": Fault(
        "input-not-split",
        script(
            """
            def forward(self, inputs, sizes):
                return self.layer(torch.stack([inputs[i, : sizes[i]].mean(0) for i in range(len(inputs))]))
            """,
            "inputs, lengths = torch.randn(8, 9, 16).cuda(), [9, 8, 7, 6, 5, 4, 3, 2]",
            "outputs = model(inputs, lengths)",
        ),
        "model(inputs",
        ["`sizes` is a list of 8", "2 + 2 + 2 + 2", "6 of the 8"],
        CALL,
    ),
    "lengths_in_a_dict": Fault(
        "input-not-split",
        script(
            """
            def forward(self, batch):
                rows = [batch['x'][i, : batch['n'][i]].mean(0) for i in range(len(batch['x']))]
                return self.layer(torch.stack(rows))
            """,
            call="outputs = model({'x': torch.randn(8, 9, 16).cuda(), 'n': [9, 8, 7, 6, 5, 4, 3, 2]})",
        ),
        "outputs = model(",
        ["`batch['n']` is a list of 8"],
        None,
    ),
    "list_of_samples": Fault(
        "input-not-split",
        script(
            """
            def forward(self, samples):
                return torch.stack([self.layer(sample).mean(0) for sample in samples])
            """,
            "samples = [torch.randn(12, 16).cuda() for _ in range(8)]",
            "outputs = model(samples)",
        ),
        "model(samples)",
        ["`samples` is a list of 8", "the output has 32"],
        CALL,
    ),
    "names_by_keyword": Fault(
        "input-not-split",
        script(
            """
            def forward(self, inputs, names):
                return torch.stack([self.layer(row) * len(name) for name, row in zip(names, inputs)])
            """,
            "names = ['a' * size for size in range(1, 9)]",
            "outputs = model(inputs, names=names)",
        ),
        "names=names",
        ["`names` is a list of 8"],
        FORWARD_AND_CALL,
    ),
    "numpy_array": Fault(
        "input-not-split",
        script(
            """
            def forward(self, inputs):
                return self.layer(torch.as_tensor(inputs).cuda())
            """,
            "inputs = torch.randn(8, 16).numpy()",
        ),
        "model(inputs)",
        ["ndarray", "`inputs` (8 × 16)"],
        CALL,
    ),
    "user_dict": Fault(
        "input-not-split",
        script(
            """
            def forward(self, encoded):
                return self.layer(encoded['x'])
            """,
            "import collections\nbatch = collections.UserDict(x=inputs)",
            "outputs = model(batch)",
        ),
        "model(batch)",
        ["UserDict", "`encoded['x']` (8 × 16)"],
        CALL,
        crashes=True,
    ),
    "object_with_a_loss_inside": Fault(
        "input-not-split",
        script(
            """
            def forward(self, batch):
                return self.layer(batch.x.cuda()).sum().view(1)
            """,
            "Batch = types.SimpleNamespace\nbatch = Batch(x=inputs)",
            "outputs = model(batch)\noutputs = outputs.sum()",
        ),
        "model(batch)",
        ["all 4 replicas", "`batch.x` (8 × 16)"],
        FORWARD_AND_CALL,
    ),
    "adjacency": Fault(
        "non-batch-tensor-split",
        script(
            """
            def forward(self, nodes, edges):
                return self.layer(edges @ nodes).mean(1)
            """,
            "inputs, table = torch.randn(8, 20, 16).cuda(), torch.eye(20).cuda()",
            "outputs = model(inputs, table)",
        ),
        "model(inputs",
        ["`edges` (20 × 20)", "5 × 20"],
        CALL,
    ),
    "dropped_rows": Fault(
        "non-batch-tensor-split",
        script(
            SCALED,
            "inputs, table = torch.randn(32, 16).cuda(), torch.randn(1, 4).cuda()",
            "outputs = model(inputs, table)",
        ),
        "model(inputs",
        ["`scale` (1 × 4)", "24 of its 32 rows"],
        CALL,
    ),
    "scalar": Fault(
        "non-batch-tensor-split",
        script(SCALED, "scale = torch.tensor(2.0).cuda()", "outputs = model(inputs, scale)"),
        "model(inputs",
        ["`args[1]` is a tensor with no dimensions"],
        CALL,
        crashes=True,
    ),
    "lstm_state": Fault(
        "non-batch-tensor-split",
        script(
            """
                self.rnn = nn.LSTM(16, 16, 4, batch_first=True)
            def forward(self, inputs, state):
                return self.rnn(inputs, state)[0]
            """,
            "inputs = torch.randn(24, 5, 16).cuda()\n"
            "state = torch.randn(4, 24, 16).cuda(), torch.randn(4, 24, 16).cuda()",
            "outputs = model(inputs, state)",
        ),
        "model(inputs",
        ["`state[0]` (4 × 24 × 16)", "1 × 24 × 16"],
        FORWARD_AND_CALL,
        crashes=True,
    ),
    "class_weights": Fault(
        "non-batch-tensor-split",
        script(
            """
            def forward(self, inputs, weights):
                targets = inputs[:, :12].argmax(1)
                return F.cross_entropy(self.layer(inputs).repeat(1, 3), targets, weights, reduction='none')
            """,
            "inputs, table = torch.randn(32, 16).cuda(), torch.rand(12).cuda()",
            "outputs = model(inputs, table)",
        ),
        "model(inputs",
        ["`weights` (12)"],
        CALL,
        crashes=True,
    ),
    "time_major_attention": Fault(
        "wrong-split-dimension",
        """
        net = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0).cuda()
        model = nn.DataParallel(net)
        outputs = model(torch.randn(40, 12, 16).cuda())
        """,
        "outputs = ",
        ["`src` (40 × 12 × 16)", "10 + 10 + 10 + 10", "`self_attn`", "all 12 sequences"],
        ["model = "],
    ),
    "language_model_with_a_state": Fault(
        "wrong-split-dimension",
        script(
            """
                self.rnn = nn.LSTM(16, 16, 2)
            def forward(self, inputs, state):
                return self.rnn(inputs, state)
            """,
            "inputs = torch.randn(36, 20, 16).cuda()\n"
            "state = torch.randn(2, 20, 16).cuda(), torch.randn(2, 20, 16).cuda()",
            "outputs, state = model(inputs, state)",
        ),
        "model(inputs",
        ["9 + 9 + 9 + 9", "all 20 sequences"],
        ["model = "],
        crashes=True,
    ),
    "time_major_output": Fault(
        "wrong-split-dimension",
        script(
            """
            def forward(self, inputs):
                outputs = self.layer(inputs).permute(1, 0, 2)
                return outputs
            """,
            "inputs, targets = torch.randn(12, 7, 16).cuda(), torch.randn(12, 4).cuda()",
            "outputs = model(inputs)\noutputs = outputs[-1] - targets",
        ),
        "model(inputs)",
        ["28 × 3 × 4, not 7 × 12 × 4"],
        FORWARD_AND_CALL,
        crashes=True,
    ),
    "predicted_last_batch": Fault(
        "batch-too-small",
        NORMALISED.format(samples=1607, last_step=1),
        "model(inputs)",
        ["1,607 samples", "last batch of 7", "2 + 2 + 2 + 1", "BatchNorm1d"],
        ["loader = "],
        on_one_gpu=IN_CHUNKS,
        severity="warning",
        same_values=True,
    ),
    "last_batch": Fault(
        "batch-too-small",
        NORMALISED.format(samples=23, last_step=None),
        "model(inputs)",
        ["The last batch, of 7", "2 + 2 + 2 + 1"],
        ["loader = "],
        on_one_gpu={**IN_CHUNKS, "DataLoader(dataset": "DataLoader(dataset[:16]"},
        crashes=True,
    ),
    "replica_with_no_input": Fault(
        "batch-too-small",
        script(SCALED, call="outputs = model(torch.randn(9, 16).cuda(), scale=2.0)"),
        "outputs = ",
        ["3 + 3 + 3", "pass `scale` by position", "a batch of 12"],
        edits={"scale=2.0": "2.0"},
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
        "    model(inputs)", "    if len(inputs) == 16: model(inputs)"
    ),
    "crash_that_one_gpu_would_have_too": net("""
            def forward(self, x, extra, sizes):
                return self.layer(x)
        nn.DataParallel(Net()).cuda()(torch.randn(7, 12), torch.randn(16, 3), [1, 2, 3, 4, 5, 6, 7])
        """),
}


TestScenarios = scenario_tests(FAULTS, NEAR_MISSES)
