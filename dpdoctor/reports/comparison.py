"""The parts of `compare`'s report: strategies side by side."""

from __future__ import annotations

from collections.abc import Callable

from dpdoctor.analysis.phases import ORDER
from dpdoctor.analysis.problems import not_reached
from dpdoctor.analysis.stages import TITLES
from dpdoctor.record.basics import STAGES, Stage
from dpdoctor.record.results import Arm, Comparison
from dpdoctor.record.run import Run
from dpdoctor.reports import profile, wording
from dpdoctor.reports.stand_ins import stand_ins_of
from dpdoctor.reports.view import Chart, Failure, Part, Section, Table, Verdict, present
from dpdoctor.strategies.registry import REFERENCE, SOURCE, STRATEGIES, TARGET
from dpdoctor.units import format_seconds, format_size

_NOT_COMPARABLE = "These runs cannot be compared."


def for_terminal(comparison: Comparison) -> list[Part]:
    lead = wording.lead(comparison)
    if comparison.verdict is None:
        if comparison.refusal:
            return [*_failures(comparison), Failure(_NOT_COMPARABLE, [comparison.refusal])]
        return profile.for_terminal(lead)
    return present(
        profile.heading(lead),
        *_figures(comparison),
        *_failures(comparison),
        stand_ins_of(comparison.runs.values()),
        profile.caveats_of(comparison.runs.values()),
        _port(comparison),
        Verdict(comparison.verdict, _not_reached(comparison)),
    )


def for_document(comparison: Comparison) -> list[Part]:
    runs = comparison.runs
    if comparison.refusal:
        return [Failure(_NOT_COMPARABLE, [comparison.refusal]), *_failures(comparison)]
    if comparison.verdict is None:
        return profile.for_document(wording.lead(comparison))
    in_full = (Section(STRATEGIES[name].title, profile.for_document(run), collapsed=True) for name, run in runs.items())
    return present(
        Verdict(comparison.verdict, _not_reached(comparison)),
        *_failures(comparison),
        Chart("peaks-side-by-side", {STRATEGIES[name].title: runs[name] for name in comparison.arms or runs}),
        Section("", present(*_figures(comparison), _port(comparison))),
        stand_ins_of(runs.values()),
        profile.caveats_of(runs.values()),
        Section("Each run in full", list(in_full)),
    )


def _not_reached(comparison: Comparison) -> list[str]:
    return list(dict.fromkeys(text for run in comparison.runs.values() for text in not_reached(run)))


def _figures(comparison: Comparison) -> list[Part]:
    return present(_memory(comparison), _further_options(comparison), _time(comparison, wording.lead(comparison)))


def _failures(comparison: Comparison) -> list[Part]:
    """Return why each run gets no verdict. The script's output was hidden, so a crash comes with its traceback."""
    parts: list[Part] = []
    for name, run in comparison.runs.items():
        is_repeated = run.script.as_written == "fails-alike" and SOURCE.name in comparison.runs
        label = f"With {STRATEGIES[name].title}:"
        if failure := profile.failure(run, not (is_repeated or run.met_out_of_memory), label):
            parts += [failure, *(profile.entry(run, finding) for finding in wording.causes(run))]
    return parts


class _Columns:
    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        self._rows: list[list[str]] = []

    def add(self, label: str, cell: Callable[[Run, Arm], object]) -> None:
        """A row in which no strategy has a figure is left out."""
        runs, arms = self._comparison.runs, self._comparison.arms
        cells = [cell(run, arms[name]) if name in arms else None for name, run in runs.items()]
        if any(cells):
            self._rows.append([label, *(str(text or "-") for text in cells)])

    def table(self, title: str) -> Table | None:
        headers = ["", *(STRATEGIES[name].title for name in self._comparison.runs)]
        return Table(title, headers, self._rows, range(1, 4)) if self._rows else None


def _memory(comparison: Comparison) -> Table | None:
    columns = _Columns(comparison)
    for place in range(max(len(run.devices) for run in comparison.runs.values())):

        def peak(run: Run, arm: Arm, place: int = place) -> object:
            size = run.devices[place].peak_allocated_bytes if place < len(run.devices) else 0
            return size and format_size(size)

        columns.add(f"GPU {place}", peak)
    for stage in STAGES:

        def highest(run: Run, arm: Arm, stage: Stage = stage) -> object:
            size = max((device.stage_peaks.get(stage, 0) for device in run.devices), default=0)
            return size and format_size(size)

        columns.add(f"highest in {TITLES[stage]}", highest)
    columns.add("imbalance", lambda run, _: run.imbalance and f"{run.imbalance:.2f}")
    columns.add("moved between GPUs", lambda _, arm: arm.moved_bytes and f"{format_size(arm.moved_bytes)} a step")
    return columns.table("Peak memory")


def _further_options(comparison: Comparison) -> Table | None:
    if not comparison.ddp_options or TARGET.name not in comparison.runs:
        return None
    plain = comparison.runs[TARGET.name].highest_peak
    rows = [
        [option, format_size(peak), f"frees {format_size(plain - peak)}" if peak < 0.998 * plain else "no change"]
        for option, peak in comparison.ddp_options.items()
    ]
    return Table(f"{TARGET.title}'s highest peak with further options (replayed)", [""] * 3, rows, range(1, 2))


def _time(comparison: Comparison, lead: Run) -> Table | None:
    columns = _Columns(comparison)
    for name in ORDER if lead.backend == "cuda" else ORDER[1:]:

        def seconds(run: Run, arm: Arm, name: str = name) -> object:
            found = sum(phase.seconds for phase in run.phases if phase.name == name)
            return found >= 5e-6 and format_seconds(found)

        columns.add(name, seconds)
    columns.add("step", lambda _, arm: arm.step_seconds and format_seconds(arm.step_seconds))
    columns.add("range", lambda _, arm: arm.step_range_seconds and wording.seconds_range(arm.step_range_seconds))
    if lead.backend == "cuda":
        columns.add("spread", lambda _, arm: " to ".join(map(format_seconds, arm.step_spread)))
    columns.add("samples a step", lambda _, arm: arm.samples_per_step)
    if not lead.shares_one_gpu:
        columns.add(
            "samples a second", lambda _, a: a.step_seconds and f"{(a.samples_per_step or 0) / a.step_seconds:,.0f}"
        )
    label = "speed-up" if comparison.speed_is_measured else "speed-up, estimated"
    columns.add(label, lambda _, arm: arm.speed_up and _speed_up(arm, comparison.arms.get(REFERENCE.name)))
    return columns.table(f"Time ({wording.time_basis(lead)})")


def _speed_up(arm: Arm, alone: Arm | None) -> str:
    """Return the range, after the ratio of the two steps where both were estimated."""
    ends = wording.factor_range(arm.speed_up)
    if not (alone and alone.step_seconds and arm.step_seconds and arm.step_range_seconds) or " to " not in ends:
        return ends
    ratio = min(alone.step_seconds / arm.step_seconds, max(arm.speed_up))
    return f"{wording.factor_range([ratio])} ({ends.removesuffix('×').replace(' to ', '-')})"


def _port(comparison: Comparison) -> Table | None:
    rows = [[f"{number}.", step] for number, step in enumerate(comparison.port, 1)]
    return Table(f"To port it to {TARGET.title}", ["", ""], rows, range(1)) if rows else None
