"""Strategies side by side, on a terminal."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from rich.console import RenderableType

from dpdoctor.analysis.phases import ORDER
from dpdoctor.record.results import STRATEGIES, Arm, Comparison
from dpdoctor.record.run import Run
from dpdoctor.reports import tables, terminal, wording
from dpdoctor.reports.caveats import caveats
from dpdoctor.reports.terminal import Section
from dpdoctor.reports.text import inert
from dpdoctor.units import format_seconds, format_size


def render(comparison: Comparison, width: int) -> Iterator[RenderableType]:
    runs = comparison.runs
    lead = wording.lead(comparison)
    if comparison.verdict is None and not comparison.refusal:
        return terminal.render(lead, width, with_traceback=True)
    failures = [section for name in runs for section in _failure(comparison, name, width)]
    if comparison.verdict is None:
        refusal: Section = [inert("These runs cannot be compared.", "bold red"), inert(comparison.refusal or "")]
        return terminal.spaced([*failures, refusal])
    return terminal.spaced(
        [
            terminal.heading(wording.heading(lead), width),
            _memory(comparison),
            _ddp_options(comparison),
            _time(comparison, lead),
            *failures,
            [inert(text, "dim") for text in caveats(*runs.values())],
            _port(comparison),
            [inert(comparison.verdict, "bold")],
        ]
    )


def _failure(comparison: Comparison, name: str, width: int) -> list[Section]:
    """Return why an arm gets no verdict. The script's output was hidden, so a crash comes with its traceback."""
    run = comparison.runs[name]
    ending = terminal.ending(run)
    if not ending:
        return []
    is_repeated = run.script.as_written == "fails-alike" and "dp" in comparison.runs
    causes = [terminal.finding_section(run, finding, width) for finding in wording.causes(run)]
    return [
        [inert(f"With {STRATEGIES[name]}:", "bold"), *ending],
        [] if is_repeated or run.met_out_of_memory else terminal.traceback(run),
        *causes,
    ]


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

    def table(self, title: str) -> Section:
        headers = ["", *(STRATEGIES[name] for name in self._comparison.runs)]
        return tables.table(title, headers, self._rows, range(1, 4)) if self._rows else []


def _memory(comparison: Comparison) -> Section:
    columns = _Columns(comparison)
    for place in range(max(len(run.devices) for run in comparison.runs.values())):

        def peak(run: Run, arm: Arm, place: int = place) -> object:
            size = run.devices[place].peak_allocated_bytes if place < len(run.devices) else 0
            return size and format_size(size)

        columns.add(f"GPU {place}", peak)
    columns.add("imbalance", lambda run, _: run.imbalance and f"{run.imbalance:.2f}")
    columns.add("moved between GPUs", lambda _, arm: arm.moved_bytes and f"{format_size(arm.moved_bytes)} a step")
    return columns.table("Peak memory")


def _ddp_options(comparison: Comparison) -> Section:
    if not comparison.ddp_options or "ddp" not in comparison.runs:
        return []
    plain = comparison.runs["ddp"].highest_peak
    rows = [
        [option, format_size(peak), f"frees {format_size(plain - peak)}" if peak < 0.998 * plain else "no change"]
        for option, peak in comparison.ddp_options.items()
    ]
    return tables.table("DDP's highest peak with further options (replayed)", [""] * 3, rows, range(1, 2))


def _time(comparison: Comparison, lead: Run) -> Section:
    columns = _Columns(comparison)
    for name in ORDER if lead.backend == "cuda" else ORDER[1:]:

        def seconds(run: Run, arm: Arm, name: str = name) -> object:
            found = sum(phase.seconds for phase in run.phases if phase.name == name)
            return found >= 5e-6 and format_seconds(found)

        columns.add(name, seconds)
    columns.add("step", lambda _, arm: arm.step_seconds and format_seconds(arm.step_seconds))
    if lead.backend == "cuda":
        columns.add("spread", lambda _, arm: " to ".join(map(format_seconds, arm.step_spread)))
    columns.add("samples a step", lambda _, arm: arm.samples_per_step)
    if not lead.shares_one_card:
        columns.add(
            "samples a second", lambda _, a: a.step_seconds and f"{(a.samples_per_step or 0) / a.step_seconds:,.0f}"
        )
    label = "speed-up" if comparison.speed_is_measured else "speed-up, estimated"
    columns.add(label, lambda _, arm: arm.speed_up and wording.factor_range(arm.speed_up))
    return columns.table(f"Time ({wording.time_basis(lead)})")


def _port(comparison: Comparison) -> Section:
    rows = [[f"{number}.", step] for number, step in enumerate(comparison.port, 1)]
    return tables.table("To port it to DDP", ["", ""], rows, range(1)) if rows else []
