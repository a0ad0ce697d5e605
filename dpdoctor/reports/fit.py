"""What `fit` found, on a terminal."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from dpdoctor.analysis.devices import by_category
from dpdoctor.analysis.problems import is_whole
from dpdoctor.record.results import Fit
from dpdoctor.reports import tables, terminal, wording
from dpdoctor.units import format_size


def render(fit: Fit, width: int) -> Iterator[RenderableType]:
    """The report of the run that decided it, and then the answer, where the eye lands."""
    yield from terminal.render(fit.run, width, with_traceback=not fit.run.ran_out_of_memory)
    yield from terminal.spaced([trials(fit), terminal.answer(answer_of(fit))])


def trials(fit: Fit) -> terminal.Section:
    rows = [[str(trial.batch), trial.outcome] for trial in sorted(fit.trials, key=lambda trial: trial.batch)]
    return tables.table("Batches tried", ["", ""], rows, range(1)) if rows else []


def answer_of(fit: Fit) -> list[str]:
    run = fit.run
    if run.script.ending == "interrupted":
        fitted = [trial.batch for trial in fit.trials if trial.fits]
        return [f"Interrupted. The largest batch that had fitted was {max(fitted):,}." if fitted else "Interrupted."]
    if fit.batch is None or not run.devices:
        if run.met_out_of_memory and fit.trials:
            return ["Not even one sample a GPU fits."]
        return ["The search stopped at the failure above, so no batch is known to fit."]
    if not is_whole(run):
        return [
            f"A batch of {fit.batch:,} got through the part that ran ({run.memory_basis}).",
            "No training step was seen, so that says nothing of the batch that training can take.",
        ]
    if fit.unbounded:
        return [
            f"A batch of {fit.batch:,} fits, and memory hardly grows with it.",
            "Check that {batch} sets the batch size.",
        ]
    above = min((trial for trial in fit.trials if not trial.fits), key=lambda trial: trial.batch, default=None)
    if above is not None and above.not_taken:
        return [
            f"A batch of {fit.batch:,} fits, and memory is not what stops a larger one.",
            "The script made none: its data set may be too small, or {batch} may not set the batch size.",
        ]
    top = max(
        run.devices, key=lambda device: device.peak_allocated_bytes / (device.limit_bytes or device.total_bytes or 1)
    )
    mostly = " and ".join(f"{category} ({format_size(size)})" for category, size in by_category(top).most_common(2))
    lines = [
        f"The largest batch that fits is {fit.batch:,} ({run.memory_basis}).",
        f"{wording.gpu_label(run, top)} limits it: {format_size(top.peak_allocated_bytes)} of "
        f"{format_size(top.limit_bytes or top.total_bytes)}, mostly {mostly}.",
    ]
    if fit.cured_batch:
        lines.append(f"With the memory warnings above cured, up to about {fit.cured_batch:,} would fit (estimated).")
    return lines
