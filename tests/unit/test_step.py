"""What-ifs on the saved records' steps. `profile_file` holds every run that a test makes to one step time too."""

import copy
import functools
import gzip
import json
import re
from dataclasses import replace

import pytest

from dpdoctor.analysis.usage import usages
from dpdoctor.hardware import errors
from dpdoctor.record.decoding import decode
from dpdoctor.record.run import Run
from dpdoctor.record.work import Work
from dpdoctor.reports.formats import text_of
from dpdoctor.strategies.dp.speed.stages import step_of
from dpdoctor.strategies.dp.speed.step import FAST_HOST, Stage
from dpdoctor.units import format_seconds
from tests.rules.speed_support import change_times, rediagnosed, speed_rules
from tests.support import DATA

RECORDS = ["format1_cuda", "format1_cuda_with_observations", "format1_simulated_run"]


@functools.cache
def saved(name):
    return decode(Run, json.loads(gzip.decompress((DATA / "runs" / f"{name}.json.gz").read_bytes())))


def step_in(run):
    return step_of(run, list(usages(run)))


def step_with(*stages):
    """On four GPUs."""
    return replace(step_in(saved("format1_cuda")), stages=stages, idle_seconds=0.0, pace=1.0)


def split(**times):
    """A replica's work, and the same for four chunks."""
    work = Work(**times)
    return Stage("apply", work, work.scaled(4, "arithmetic", "cell_arithmetic"))


@pytest.mark.parametrize("name", RECORDS)
def test_the_unchanged_step_is_the_reports(name):
    step = step_in(saved(name))
    assert step.seconds == pytest.approx(saved(name).step_seconds)
    assert max(step.total().host_seconds, step.total().gpu_seconds) <= step.seconds
    assert 0 <= step.saving(step.under_ddp()) < step.seconds


def test_an_old_record_is_diagnosed_with_one_step_time():
    run = rediagnosed(saved("format1_simulated_run"), lambda run: None)
    assert speed_rules(run) == ["too-small-to-split"]
    report = " ".join(text_of(run, "markdown").split())
    assert re.findall(r"A step takes ([\d.]+ ms)", report) == [format_seconds(run.step_seconds)] * 2


def test_a_phase_that_was_slower_on_real_gpus_is_what_one_gpu_saves():
    run = copy.copy(saved("format1_cuda"))
    run.devices = [replace(device, uuid=str(device.index)) for device in run.devices]
    usual = step_in(run).on_one_gpu().seconds
    (trace,) = run.processes
    run.processes = [replace(trace, spans=[replace(x, seconds=1.0) if x.phase == "reduce" else x for x in trace.spans])]
    run.phases = [replace(x, seconds=1.0) if x.name == "reduce" else x for x in run.phases]
    assert step_in(run).on_one_gpu().seconds == pytest.approx(usual, rel=0.15)


def test_a_host_that_measured_faster_than_the_model_does_not_shrink_the_copies():
    def change(run):
        for phase in ("apply", "backward"):
            change_times(run, phase, lambda span: setattr(span, "seconds", span.seconds / 10))

    run = rediagnosed(saved("format1_simulated_run"), change)
    gather = next(phase.seconds for phase in run.phases if phase.name == "gather")
    assert step_in(run).total("gather").link == pytest.approx(gather, rel=0.12)


def test_heavy_work_gains_nearly_every_gpu_and_never_more():
    low, high = step_with(split(arithmetic=1.0, host=0.01)).gain_range()
    assert 3 < low < high <= 4


def test_a_slower_link_lowers_the_gain():
    step = step_with(split(arithmetic=0.01), Stage("reduce", Work(link=0.02), Work()))
    assert [step.under(errors.Factors(links=factor)).gain() for factor in (0.5, 3.5)] == pytest.approx([2, 0.5])


def test_an_rnns_cells_are_not_shortened_by_splitting():
    step = step_with(split(cells=0.1, cell_arithmetic=0.001)).under(FAST_HOST)
    assert (step.gain(), step.with_batch(1000).gain()) == pytest.approx((1, 4))


def test_a_range_moves_with_the_gain_that_another_run_showed():
    step = step_with(split(arithmetic=0.01), Stage("reduce", Work(link=0.03), Work()))
    assert step.gain_range(centre=step.gain() / 2) == pytest.approx([end / 2 for end in step.gain_range()])


@pytest.mark.parametrize(
    ("work", "error"),
    [
        (Work(arithmetic=1.0, host=0.1), errors.KERNELS_OF_A_MEASURED_GPU),
        (Work(arithmetic=0.1, host=1.0), errors.HOST),
        (Work(link=1.0, host=0.1), errors.LINKS),
    ],
)
def test_a_steps_range_is_the_error_of_the_part_that_bounds_it(work, error):
    step = replace(step_with(Stage("apply", work, work)), idle_seconds=2.0)
    assert step.costs.gpu.key in errors.MEASURED_GPUS
    assert step.seconds_range() == pytest.approx((2 + 1 / error, 2 + error))


def test_kernels_that_were_not_measured_have_a_wider_range_and_two_parts_a_narrower_one_than_their_sum():
    assert errors.range_of(lambda x: x.kernels, "t4")[1] == pytest.approx(errors.KERNELS_BY_RATED_FIGURES)
    _, high = errors.range_of(lambda x: (x.host + x.links) / 2, "t4")
    assert (1 + errors.LINKS) / 2 < high < (errors.HOST + errors.LINKS) / 2


def test_only_an_estimated_step_has_a_range_and_every_format_gives_it():
    assert rediagnosed(saved("format1_cuda"), lambda run: None).step_range_seconds is None
    run = rediagnosed(saved("format1_simulated_run"), lambda run: None)
    low, high = run.step_range_seconds
    assert low < run.step_seconds < high
    assert json.loads(text_of(run, "json"))["step_range_seconds"] == pytest.approx([low, high])
    for kind in ("markdown", "html"):
        assert f"likely {low * 1e3:.1f} to {format_seconds(high)}" in text_of(run, kind)
