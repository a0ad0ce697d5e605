"""Real waits vary, so the near misses put chosen waits into a real record."""

import itertools
import re

import pytest

from dpdoctor.reports import tables
from tests.rules.fixing import prose
from tests.rules.speed_support import rediagnosed, write_and_run
from tests.support import finding, line_of

RULE = "input-pipeline-bound"

SCRIPT = """
    import time
    from torch.utils.data import DataLoader

    class Slow:
        def __len__(self):
            return 20

        def __getitem__(self, index):
            time.sleep(0.02)
            return torch.ones(8)

    if __name__ == "__main__":
        net = nn.DataParallel(nn.Linear(8, 2)).cuda()
        for rows in DataLoader(Slow(), batch_size=4, num_workers=0):
            net(rows).sum().backward()
"""


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return write_and_run(tmp_path_factory.mktemp("loader"), SCRIPT)


def with_waits(run, waits, workers=0, gpu_seconds=None):
    def change(run):
        (trace,) = run.processes
        trace.loaders[0].workers = workers
        spans = (span for span in trace.spans if span.phase == "data")
        for span, wait in zip(spans, itertools.chain(waits, itertools.repeat(0.0)), strict=False):
            span.seconds = wait
        if gpu_seconds:
            next(phase for phase in run.phases if phase.name == "backward").seconds = gpu_seconds

    return finding(rediagnosed(run, change), RULE)


def test_names_the_loader_and_says_where_the_wait_was_timed(faulty):
    path, run = faulty
    found = finding(run, RULE)
    assert (found.severity, found.line) == ("warning", line_of(path, "in DataLoader("))
    assert "loads in the training process" in found.message and "machine that ran dpdoctor" in found.message


@pytest.mark.filterwarnings("ignore")
def test_the_fix_runs_with_workers(faulty, tmp_path):
    _, run = faulty
    arguments = re.search(r"num_workers=\d+, pin_memory=True", prose(finding(run, RULE).fix))[0]
    # The first batch is the slowest by far, so the other workers are done before their batches are asked for.
    _, run = write_and_run(tmp_path, SCRIPT.replace("num_workers=0", arguments).replace("0.02", "0.02 if index else 1"))
    (loader,) = run.processes[0].loaders
    assert loader.workers >= 4 and loader.pin_memory
    assert finding(run, RULE) is None


@pytest.mark.parametrize("factor", [0.8, 3])
def test_it_quotes_the_wait_of_the_step_table_and_says_what_any_other_is(faulty, factor):
    run = faulty[1]
    _, seconds, share, _ = tables.phases(run).rows[0]
    found = with_waits(run, [factor * run.phases[0].seconds] * 5)
    assert f"waits {seconds} of that ({share}) for data" in found.message
    assert found.saves_seconds <= run.phases[0].seconds
    assert ("its usual wait is" in found.message) == (factor == 3)


def test_too_few_workers_show_as_bursts(faulty):
    found = with_waits(faulty[1], [0.5, 0, 0.2, 0, 0.2], workers=2)
    assert "has 2 workers" in found.message and "num_workers=8" in found.fix


@pytest.mark.parametrize(
    ("waits", "options"),
    [
        ([0.004] * 5, {}),
        ([2.0], {}),
        ([0, 0, 2.0], {}),
        ([2.0, 0, 0, 2.0], {"workers": 4}),
        ([0.02] * 5, {"gpu_seconds": 1.0}),
    ],
    ids=["from memory", "slow start", "one hiccup", "a new epoch's workers", "a long step"],
)
def test_near_misses(faulty, waits, options):
    assert with_waits(faulty[1], waits, **options) is None
