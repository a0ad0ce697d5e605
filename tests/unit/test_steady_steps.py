"""Which spans make a report's step, on changed copies of a measured record."""

from dataclasses import replace

import pytest

from dpdoctor.analysis.phases import summarize_phases
from dpdoctor.record.basics import Site
from dpdoctor.record.trace import BlockList, Span
from tests.reports import saved_runs

TRAINING, VALIDATION = Site("train.py", 1), Site("train.py", 2)


def phases_with(opening):
    """Return the phases by name, after each step is opened with `opening(step, fetch, untrained_pass)`."""
    run = saved_runs.measured()
    trace = run.processes[0]
    trace.calls = [*trace.calls, replace(trace.calls[0], id=99, site=VALIDATION, with_gradients=False, outputs=[])]
    spans = []
    for span in trace.spans:
        if span.step and span.step != spans[-1].step:
            fetch = Span("data", span.step, site=TRAINING, timed=span.timed, seconds=0.5)
            spans += opening(span.step, fetch, replace(fetch, phase="apply", site=VALIDATION, call=99))
        spans.append(span)
    trace.spans = spans
    return {phase.name: phase for phase in summarize_phases(run)}


def test_validation_between_epochs_is_left_out():
    def opening(step, fetch, untrained):
        other = replace(fetch, site=VALIDATION)
        return [fetch, other, untrained, other, fetch] if step == 3 else [fetch]

    plain, validated = phases_with(lambda _, fetch, __: [fetch]), phases_with(opening)
    assert validated["data"].seconds == 0.5 and validated["apply"] == plain["apply"]


def test_a_teacher_is_part_of_the_step():
    plain, taught = phases_with(lambda *_: []), phases_with(lambda _, fetch, untrained: [untrained, fetch])
    assert taught["apply"].seconds == pytest.approx(plain["apply"].seconds + 0.5)


@pytest.mark.parametrize(("freed_at", "kept"), [(15, 100), (None, 200)])
def test_two_passes_keep_only_what_is_held_at_one_time(freed_at, kept):
    run = saved_runs.measured()
    trace = run.processes[0]
    trace.spans = [Span("apply", 1, 0, 10), Span("backward", 1, 10, 20), Span("apply", 1, 20, 30)]
    block = replace(next(iter(trace.blocks)), requested=100, role=None)
    trace.blocks = BlockList([replace(block, born=5, died=freed_at), replace(block, born=25, died=None)])
    assert summarize_phases(run)[0].bytes == kept
