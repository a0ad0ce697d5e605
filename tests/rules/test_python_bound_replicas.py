import pytest

from tests.rules.fixing import code_in, run_printed_launch, swap
from tests.rules.speed_support import change_times, rediagnosed, speed_rules, write_and_run
from tests.support import finding, line_of

RULE = "python-bound-replicas"

SCRIPT = """
    import sys

    width, rows = map(int, sys.argv[1:])
    net = nn.Sequential(*(part for _ in range(40) for part in (nn.Linear(width, width), nn.Tanh())))
    model = nn.DataParallel(net).cuda()
    for _ in range(2):
        model(torch.zeros(rows, width, device="cuda")).sum().backward()
"""


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return write_and_run(tmp_path_factory.mktemp("deep"), SCRIPT, 32, 64)


def test_fires_and_ddp_fixes_it(faulty):
    path, run = faulty
    found = finding(run, RULE)
    assert (found.severity, found.basis, found.line) == ("warning", "estimated", line_of(path, "nn.DataParallel"))
    assert "80 tensors for each of 2 GPUs" in found.message and "80 ops each" in found.message

    *set_up, _saving = code_in(found.fix)
    cured = run_printed_launch(path.parent, swap(SCRIPT, "model =", "\n".join(set_up)), found.fix, 32, 32)
    assert (cured.script.ending, cured.steps) == ("finished", 2)
    assert all(device.peak_allocated_bytes for device in cured.devices)
    assert speed_rules(cured) == []


def test_silent_where_the_same_layers_keep_the_gpus_busy(tmp_path):
    _, run = write_and_run(tmp_path, SCRIPT, 512, 100_000)
    assert speed_rules(run) == []


def test_where_one_gpu_would_do_it_speaks_alone_and_says_so(faulty):
    assert speed_rules(faulty[1]) == [RULE]
    assert "CUDA_VISIBLE_DEVICES=0" in finding(faulty[1], RULE).fix


def test_at_no_amount_of_work_does_too_small_to_split_speak_beside_it(faulty):
    def with_arithmetic(seconds):
        def add(span):
            span.seconds = max(span.seconds, seconds)
            for work in span.work.values():
                work.arithmetic = seconds

        run = rediagnosed(faulty[1], lambda run: change_times(run, "apply", add))
        return tuple((found.rule, found.severity) for found in run.findings if found.kind == "speed")

    outcomes = {with_arithmetic(ms / 1000) for ms in (0.01, 1, 2, 3, 3.5, 4, 4.5, 5, 6, 30)}
    assert outcomes == {((RULE, "warning"),), (("too-small-to-split", "warning"),), ((RULE, "note"),), ()}


CELLS = """
    class Own(nn.Module):
        def __init__(self, inputs, width):
            super().__init__()
            self.read, self.carry = nn.Linear(inputs, width), nn.Linear(width, width)

        def forward(self, item, state):
            return (self.read(item) + (0 if state is None else self.carry(state))).tanh()

    class Net(nn.Module):
        def __init__(self, cell, depth=2):
            super().__init__()
            self.cells = nn.ModuleList(cell(32, 32) for _ in range(depth))

        def forward(self, sequences):
            states = [None] * len(self.cells)
            for item in sequences.unbind(1):  # over time
                for place, (cell, state) in enumerate(zip(self.cells, states)):
                    states[place] = cell(item, state)
                    item = states[place][0] if isinstance(cell, nn.LSTMCell) else states[place]
            return item

    class Whole(nn.LSTM):
        def forward(self, sequences):
            return super().forward(sequences)[0][:, -1]

    model = nn.DataParallel(NET).cuda()
    for _ in range(2):
        model(torch.zeros(64, 50, 32)).sum().backward()
"""


@pytest.mark.parametrize(
    ("cell", "said", "fix"),
    [("nn.LSTMCell", "LSTMCell `cells.0` 50 times", "call of nn.LSTM on"), ("Own", "50 times", "nn.LSTM, nn.GRU")],
)
def test_a_loop_over_cells_is_named_and_not_the_loop_over_layers_inside_it(tmp_path, cell, said, fix):
    path, run = write_and_run(tmp_path, CELLS.replace("NET", f"Net({cell})"))
    found = finding(run, RULE)
    assert speed_rules(run) == [RULE]
    assert (found.severity, found.line) == ("warning", line_of(path, "over time"))
    assert said in found.message and "DistributedDataParallel" in found.fix
    assert fix in " ".join(found.fix.replace("#", "").split())

    def keep_the_gpus_busy(span):
        span.seconds = 1.0
        for work in span.work.values():
            work.arithmetic = 1.0

    assert speed_rules(rediagnosed(run, lambda run: change_times(run, "apply", keep_the_gpus_busy))) == []


def test_one_call_of_an_lstm_fixes_a_loop_over_cells(tmp_path):
    _, run = write_and_run(tmp_path, CELLS.replace("NET", "Whole(32, 32, 2, batch_first=True)"))
    assert RULE not in speed_rules(run)
