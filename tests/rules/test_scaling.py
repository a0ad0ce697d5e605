"""The speed-up's curves, against simulated runs on the GPUs that they speak of."""

import json
from dataclasses import replace

import pytest

import dpdoctor
from dpdoctor.record.work import Work
from dpdoctor.reports.formats import text_of
from dpdoctor.strategies.dp.speed.bounds import bound_of
from dpdoctor.strategies.dp.speed.step import Stage
from tests.rules.speed_support import as_if_measured, change_times, rediagnosed, run_well, write_and_run
from tests.unit.test_step import step_with

SCRIPT = """
    import os
    import sys

    ranks, rows = int(os.environ.get("WORLD_SIZE", 1)), int(sys.argv[1])
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    net = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(6)), nn.Linear(2048, 10)).cuda()
    if ranks > 1:
        torch.distributed.init_process_group("nccl")
        model = nn.parallel.DistributedDataParallel(net)
    else:
        model = nn.DataParallel(net)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.zeros(rows // ranks, 2048, device="cuda")).sum().backward()
        optimizer.step()
"""
ROWS = 8192


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    path, four = write_and_run(tmp_path_factory.mktemp("curve"), SCRIPT, ROWS, gpus=4)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    ddp = run_well(*torchrun, path, ROWS)
    return {"path": path, 1: run_well(path, ROWS, gpus=1), 2: run_well(path, ROWS), 4: four, "ddp": ddp}


def point(run, strategy, gpus):
    return next(found for found in run.scaling.curves[strategy] if found.gpus == gpus)


@pytest.mark.parametrize(
    ("source", "strategy", "gpus", "truth"),
    [
        (2, "dp", 4, 4),
        (4, "dp", 2, 2),
        (4, "dp", 1, 1),
        (4, "ddp", 2, "ddp"),
        (1, "ddp", 2, "ddp"),
        ("ddp", "ddp", 1, 1),
    ],
)
def test_a_replay_agrees_with_the_run_on_those_gpus(runs, source, strategy, gpus, truth):
    assert runs[source].scaling.batch == ROWS
    assert point(runs[source], strategy, gpus).step_seconds == pytest.approx(runs[truth].step_seconds, rel=0.12)


@pytest.mark.parametrize(("source", "strategies"), [(1, ["ddp"]), (4, ["dp", "ddp"]), ("ddp", ["ddp"])])
def test_a_curve_passes_through_the_reports_step(runs, source, strategies):
    run = runs[source]
    assert list(run.scaling.curves) == strategies
    own = point(run, strategies[0], run.scaling.gpus)
    assert (own.step_seconds, *own.step_range_seconds) == pytest.approx((run.step_seconds, *run.step_range_seconds))
    assert run.speed_up is None or own.speed_up_range == pytest.approx(run.speed_up)
    for points in run.scaling.curves.values():
        assert [found.gpus for found in points] == [1, 2, 4, 8]
        assert all(x.speed_up_range[0] <= x.speed_up <= x.speed_up_range[1] <= x.gpus for x in points)
        assert points[0].bound == "kernels"


def test_the_batch_that_it_names_is_about_where_a_second_gpu_pays(runs):
    batch = point(runs[2], "dp", 2).pays_from_batch
    assert point(run_well(runs["path"], batch), "dp", 2).speed_up > 1.05
    assert point(run_well(runs["path"], batch // 4), "dp", 2).speed_up < 1.15


def test_a_batch_that_may_not_fit_on_fewer_gpus_is_marked(runs):
    def fill(run):
        for device in run.devices:
            device.limit_bytes = device.peak_allocated_bytes + 1024

    run = rediagnosed(runs[4], fill)
    assert [found.fits for found in run.scaling.curves["dp"]] == [False, False, True, True]
    assert "may not fit on 2 GPUs" in text_of(run, "markdown")


def test_loading_bounds_data_parallel_and_is_shared_by_ranks(runs):
    def wait_for_data(run):
        run.phases.insert(0, replace(run.phases[0], name="data", seconds=20.0))

    run = rediagnosed(runs[2], wait_for_data)
    assert [point(run, name, 4).speed_up for name in ("dp", "ddp")] == pytest.approx([1, 4], rel=0.02)
    assert point(run, "dp", 4).bound == "data"
    assert ["wait for data (20.0 s)" in text_of(x, "markdown").replace("\\", "") for x in (run, runs[2])] == [
        True,
        False,
    ]


def test_every_format_gives_the_curves(runs):
    run = runs[4]
    assert "Speed-up over one GPU at a batch of 8,192" in repr(dpdoctor.Result(run))
    assert "4 (this run)" in text_of(run, "markdown").replace("\\", "")
    assert text_of(run, "html").count("<polyline") == 2
    assert json.loads(text_of(run, "json"))["scaling"]["curves"]["ddp"][3]["gpus"] == 8
    assert dpdoctor.Result(run).scaling["strategy"].tolist() == ["dp"] * 4 + ["ddp"] * 4


@pytest.mark.parametrize(("source", "phase"), [(2, "apply"), (1, "forward")])
def test_where_the_ops_were_not_seen_it_says_so_and_draws_nothing(runs, source, phase):
    def change(run):
        as_if_measured(run)
        change_times(run, phase, lambda span: setattr(span, "seconds", 5.0))

    run = rediagnosed(runs[source], change)
    page = text_of(run, "html")
    assert "does not know what bounds this step" in page and "<polyline" not in page and "over one GPU" not in page
    assert dpdoctor.Result(run).scaling.empty


@pytest.mark.parametrize(
    ("phase", "work", "whole", "bound"),
    [
        ("apply", Work(arithmetic=1.0, host=0.9), 4.0, "kernels"),
        ("apply", Work(arithmetic=0.9, host=1.0), 3.6, "host"),
        ("apply", Work(arithmetic=0.4, fixed=0.6), 1.6, "small-kernels"),
        ("gather", Work(link=1.0), 0.0, "link"),
        ("scatter", Work(host_copies=1.0), 0.0, "uploads"),
        ("loss", Work(arithmetic=1.0), 1.0, "outside-wrapper"),
        ("backward", Work(arithmetic=1.0), 1.3, "outside-wrapper"),
        ("backward", Work(arithmetic=1.0), 4.0, "kernels"),
        ("optimizer", Work(fixed=1.0), 0.0, "optimizer"),
    ],
)
def test_the_bound_is_the_part_that_the_step_waits_for(phase, work, whole, bound):
    assert bound_of(step_with(Stage(phase, work, replace(work, arithmetic=whole))), 4)[0] == bound
