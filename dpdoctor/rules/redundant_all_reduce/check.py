"""DDP averages the gradients several times for each optimizer step."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.communication import links_of, network_of, route
from dpdoctor.analysis.fix_text import at, with_example
from dpdoctor.analysis.phases import reported_steps
from dpdoctor.hardware.links import Links
from dpdoctor.record.basics import Framework
from dpdoctor.record.run import Run, Severity
from dpdoctor.rules.base import Diagnosis, Evidence, Rule, time_severity
from dpdoctor.strategies.ddp.record import RepeatedReduction
from dpdoctor.strategies.ddp.reducers import Rank, by_wrapper
from dpdoctor.units import format_seconds, format_size

_ALL_BUT_THE_LAST = "Skip it in all passes but the last before each optimizer step."
_FIXES: dict[Framework | None, tuple[str, str]] = {
    None: (
        f"{_ALL_BUT_THE_LAST} no_sync must cover the forward pass as well as the backward pass.",
        "import contextlib\nwith contextlib.nullcontext() if is_last else model.no_sync():\n    ...",
    ),
    "accelerate": (
        "Give Accelerator gradient_accumulation_steps, with sync_each_batch off. Put the forward pass, the backward "
        "pass and the optimizer's step inside accumulate, which also divides the loss and skips the step.",
        "with accelerator.accumulate(model):\n    ...",
    ),
    "trainer": (
        "Leave the accumulation to Trainer, with sync_each_batch off in accelerator_config.",
        "args = TrainingArguments(output_dir, gradient_accumulation_steps=4)",
    ),
    "lightning": (
        f"{_ALL_BUT_THE_LAST} With automatic optimization, accumulate_grad_batches does that. With manual "
        "optimization, put manual_backward inside toggle_model.",
        "with self.optimizers().toggle_model(sync_grad=is_last):\n    ...",
    ),
    "fabric": (
        f"{_ALL_BUT_THE_LAST} no_backward_sync must cover the forward pass as well as the backward pass.",
        "with fabric.no_backward_sync(model, enabled=not is_last):\n    ...",
    ),
}


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    # compare's ranks are copies of a script that was written for one process.
    if evidence.run.setup.strategy is not None:
        return
    for rank, *_ in by_wrapper(evidence.run):
        reducer = rank.reducer
        has_stepped = any(optimizer.steps for optimizer in rank.trace.optimizers)
        # With a static graph, torch's no_sync fails in the first step.
        if reducer.repeated and has_stepped and reducer.ranks > 1 and not reducer.static_graph:
            yield _diagnose(evidence.run, rank, reducer.repeated)


def _diagnose(run: Run, rank: Rank, series: RepeatedReduction) -> Diagnosis:
    links, ranks = links_of(run, rank.trace), rank.reducer.ranks
    each, _ = links.gradient_all_reduce(rank.reducer.gradient_bytes, ranks, 0.0)
    saving = _saving(run, rank, series, links, each)
    over = route(links.nccl_link.name, network_of(links))
    message = (
        f"DDP averaged {format_size(rank.reducer.gradient_bytes)} of gradients {series.count} times for one optimizer "
        f"step, and only the last is needed. Each takes about {format_seconds(each)} over {over}"
    )
    message += ", of which the backward pass can hide a part." if links.overlaps(ranks) else "."
    if series.no_sync_too_late:
        message += f" no_sync has no effect here, since the forward pass{at(series.forward)} is outside it."
    # Passes at different lines, such as a discriminator's two, are the usual way to write such a loop.
    is_costly = saving and time_severity(saving, run.step_seconds) == "warning"
    severity: Severity = "warning" if is_costly and (series.is_loop or series.no_sync_too_late) else "note"
    fix = with_example(*_FIXES[rank.framework])
    return Diagnosis(severity, series.backward, message, fix, saves_seconds=saving or None, basis="estimated")


def _saving(run: Run, rank: Rank, series: RepeatedReduction, links: Links, each: float) -> float:
    """Return the mean time in a step that the needless all-reduces take, less what overlaps with the backward pass."""
    passes = series.count / series.steps
    backward = sum(phase.seconds for phase in run.phases if phase.name == "backward") / passes
    steps = reported_steps(rank.trace)
    works = [work for spans in steps for x in spans if x.phase == "backward" for work in (x.work or {}).values()]
    busy = sum(max(work.host_seconds, work.kernel_seconds) for work in works) / max(len(steps), 1) / passes
    # Where the ops were not seen, the pass's own work is at least what the all-reduce leaves of its time.
    _, exposed = links.gradient_all_reduce(
        rank.reducer.gradient_bytes, rank.reducer.ranks, max(busy, backward - each, 0)
    )
    return min(exposed, backward) * (series.count - 1) / series.steps


RULE = Rule("redundant-all-reduce", "speed", check)
