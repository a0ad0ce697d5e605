"""Steps that the timed ones alone, or a replay without the wait for data, would get wrong."""

from dataclasses import replace

import pytest

from dpdoctor.analysis.usage import usages
from dpdoctor.record.results import Attempt, Repair
from dpdoctor.reports.repair import conclusion
from dpdoctor.strategies.dp.speed.stages import step_of
from dpdoctor.units import format_seconds
from tests.rules.speed_support import run_well, write_and_run
from tests.support import finding, write_script

ACCUMULATING = """
    import contextlib, os, sys

    period, offset = map(int, sys.argv[1:])
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    model = nn.Linear(2048, 2048, bias=False).cuda()
    if "RANK" in os.environ:
        torch.distributed.init_process_group("nccl")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())
    for i in range(200):
        updates = (i + offset) % period == 0
        with model.no_sync() if "RANK" in os.environ and not updates else contextlib.nullcontext():
            model(torch.zeros(8192, 2048, device="cuda")).sum().backward()
        if updates:
            optimizer.step()
            optimizer.zero_grad()
"""
LOADING = """
    import time

    class Slow(list):
        def __getitem__(self, index):
            time.sleep(0.2)
            return torch.zeros(1)

    net = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(3)))
    # Replicating these keeps the host busy.
    for number in range(100):
        net.register_buffer(f"buffer{number}", torch.zeros(1))
    model = nn.DataParallel(net).cuda()
    for _ in torch.utils.data.DataLoader(Slow(range(5))):
        model(torch.zeros(16384, 4096, device="cuda")).sum().backward()
"""
OPS = """
    model = nn.LSTM(8, 8).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    kept, new = ([torch.full((4,), value, device="cuda") for _ in range(50)] for value in (0.0, 2.0))
    square = torch.zeros(4096, 4096, device="cuda", dtype=torch.bfloat16)
    for _ in range(3):
        model(torch.zeros(35, 20, 8, device="cuda"))[0].sum().backward()
        optimizer.step()
        torch._foreach_copy_(kept, new)
        square @ square
    assert kept[-1].tolist() == [2.0] * 4
"""
TUNING = """
    torch.backends.cudnn.benchmark = True
    model = nn.DataParallel(nn.Conv2d(512, 512, 5)).cuda()
    for _ in range(3):
        model(torch.zeros(4, 512, 32, 32, device="cuda")).sum().backward()
"""


def seconds_of(run, name):
    return sum(phase.seconds for phase in run.phases if phase.name == name)


def update_seconds(run):
    return [span.seconds for span in run.processes[0].spans if span.phase == "optimizer"][-1]


@pytest.mark.parametrize("offset", [0, 1])
def test_a_small_batch_holds_its_share_of_the_update(tmp_path, offset):
    run = run_well(write_script(tmp_path, ACCUMULATING), 8, offset, gpus=1, steps=None)
    assert seconds_of(run, "optimizer") == pytest.approx(update_seconds(run) / 8)
    assert run.scaling.curves["ddp"][0].step_seconds == pytest.approx(run.step_seconds)


def test_a_small_batch_holds_its_share_of_the_all_reduce(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    run = run_well(*torchrun, write_script(tmp_path, ACCUMULATING), 8, 1, steps=17)
    assert run.communication.bytes == pytest.approx(4 * 2048**2 / 8)
    assert run.scaling.curves["ddp"][1].step_seconds == pytest.approx(run.step_seconds)


@pytest.fixture(scope="module")
def loading(tmp_path_factory):
    return write_and_run(tmp_path_factory.mktemp("loading"), LOADING, gpus=4, link="nvlink")[1]


def test_host_work_that_a_wait_for_data_exposes_is_not_taken_for_slower_kernels(loading):
    step = step_of(loading, list(usages(loading)))
    kernels = sum(stage.unsplit.kernel_seconds for stage in step.stages)
    assert step.on_one_gpu().busy_seconds == pytest.approx(kernels, rel=0.1)
    # With its queue left full, the step would be much shorter than the report's.
    assert replace(step, stages=step.stages[1:]).busy_seconds < 0.85 * loading.busy_seconds


def test_fix_compares_steps_without_the_wait_for_data(loading):
    phases = [replace(x, seconds=x.seconds * (2 if x.name == "data" else 0.5)) for x in loading.phases]
    attempt = Attempt("cudnn-benchmark-repeated", None, None, "proved", 0, applied=True, saves_seconds=0.01)
    said = conclusion(Repair(1, loading, replace(loading, phases=phases), "", [attempt]))
    slow, fast = (format_seconds(loading.busy_seconds * factor) for factor in (1, 0.5))
    assert f"The estimated step goes from {slow} to {fast}, leaving out the wait for data." in said


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    return write_and_run(tmp_path_factory.mktemp("ops"), OPS, gpus=1, gpu_model="t4")[1]


def between_steps(run):
    return [span.work[0] for span in run.processes[0].spans if span.step == 2 and span.phase == "other" and span.work]


def test_a_copy_of_a_list_is_one_launch(ops):
    assert 2 <= sum(work.ops for work in between_steps(ops)) < 10


def test_bfloat16_has_no_tensor_cores_on_a_t4(ops):
    assert sum(work.kernel_seconds for work in between_steps(ops)) > 2 * 4096**3 / 8.1e12


def test_an_rnns_time_steps_are_not_named_as_its_batch(ops):
    assert ops.scaling.curves and ops.scaling.batch is None


def test_a_batch_that_pays_only_without_tuning_says_so(tmp_path):
    _, run = write_and_run(tmp_path, TUNING, link="nvlink")
    assert "With cudnn.benchmark off, splitting starts to pay" in finding(run, "too-small-to-split").message
