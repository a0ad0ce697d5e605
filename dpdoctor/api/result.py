"""Presents each command's result to Python programs and notebooks."""

from __future__ import annotations

import abc
import dataclasses
import io
import os
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any, Literal

import pandas as pd
from rich.console import Console

from dpdoctor.analysis.endings import ended_well, obstacle_of
from dpdoctor.analysis.problems import problem_of
from dpdoctor.errors import BadInput, DpdoctorError
from dpdoctor.record import results
from dpdoctor.record.basics import split_cell
from dpdoctor.record.cells import name_cells
from dpdoctor.record.encoding import write_whole
from dpdoctor.record.run import Run
from dpdoctor.record.scaling import ScalingPoint
from dpdoctor.reports import contents, formats, gate, html, terminal, wording
from dpdoctor.reports.view import Part

_FORMATS = {".json": "json", ".html": "html", ".md": "markdown", ".csv": "csv"}


class _Report(abc.ABC):
    """Prints as the command's report, shows as its page in Jupyter, and saves."""

    @property
    @abc.abstractmethod
    def _saved(self) -> results.Saved: ...

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save a run file, an HTML page, Markdown or CSV, by the path's extension."""
        ending = os.path.splitext(path)[1].lower()
        if ending not in _FORMATS:
            raise BadInput(f"Cannot tell the format of {path}.", f"End its name in {', '.join(_FORMATS)}.")
        write_whole(path, formats.text_of(self._saved, _FORMATS[ending]))

    def _parts(self) -> Sequence[Part]:
        return contents.for_terminal(self._saved)

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=80, color_system=None, force_jupyter=False).print(
            *terminal.draw(self._parts(), 80), sep="\n", crop=False
        )
        return "\n".join(line.rstrip() for line in text.getvalue().replace("\xa0", " ").strip().split("\n"))

    def _repr_html_(self) -> str | None:
        return html.fragment(self._saved)


class Result(_Report):
    """A run, as returned by `profile`, `load` and `watch`. Sizes are bytes and times are seconds."""

    def __init__(self, run: Run | None) -> None:
        self._finished = run and name_cells(run)

    @property
    def _run(self) -> Run:
        if self._finished is None:
            raise DpdoctorError("This result is not ready.", "Read it after the `with dpdoctor.watch()` block.")
        return self._finished

    @property
    def _saved(self) -> results.Saved:
        return self._run

    @property
    def backend(self) -> Literal["cuda", "simulated"]:
        return self._run.backend

    @property
    def steps(self) -> int:
        return self._run.steps

    @property
    def peaks(self) -> list[int]:
        """Return each GPU's allocated peak."""
        return [device.peak_allocated_bytes for device in self._run.devices]

    @property
    def imbalance(self) -> float | None:
        return self._run.imbalance

    @property
    def error(self) -> str | None:
        """Return why the script did not run to its end or to the step limit."""
        script, obstacle = self._run.script, obstacle_of(self._run)
        if ended_well(self._run):
            return None
        if script.error:
            return wording.summary_of(script.error)
        return obstacle.message if obstacle else script.ending

    @property
    def problem(self) -> str | None:
        """Return why the figures do not cover the whole job. Unlike `error`, it applies after exit code 0 too."""
        problem = problem_of(self._run)
        return " ".join([problem.headline, *problem.details]) if problem else None

    @property
    def memory(self) -> pd.DataFrame:
        """Return what each GPU holds at its peak."""
        rows = [
            {"host": device.host, "gpu": device.index, **vars(row)}
            for device in self._run.devices
            for row in device.at_peak
        ]
        return self._frame(rows, "host gpu category bytes file line")

    @property
    def phases(self) -> pd.DataFrame:
        """Return the phases of a steady step."""
        basis = wording.time_basis_key(self._run)
        rows = [(phase.name, phase.seconds, phase.bytes, basis) for phase in self._run.phases]
        return pd.DataFrame(rows, columns=["name", "seconds", "bytes", "basis"]).astype({"bytes": "Int64"})

    @property
    def step_seconds(self) -> float | None:
        """Return the time of a steady step."""
        return self._run.step_seconds or None

    @property
    def step_range_seconds(self) -> tuple[float, float] | None:
        """Return the low and the high end of an estimated step, or None if it was measured."""
        return self._run.step_range_seconds

    @property
    def scaling(self) -> pd.DataFrame:
        """Return the estimated step on other numbers of GPUs. It has no rows where that is not known."""
        curves = self._run.scaling.curves if self._run.scaling else {}
        rows = [{"strategy": name, **vars(point)} for name, points in curves.items() for point in points]
        columns = ["strategy", *(field.name for field in dataclasses.fields(ScalingPoint))]
        return pd.DataFrame(rows, columns=columns).astype({"pays_from_batch": "Int64"})

    @property
    def findings(self) -> pd.DataFrame:
        columns = "rule kind severity basis file line saves_bytes saves_seconds message fix"
        frame = self._frame([vars(finding) for finding in self._run.findings], columns)
        return frame.astype({"saves_bytes": "Int64", "saves_seconds": "Float64"})

    def _frame(self, rows: Sequence[Mapping[str, Any]], columns: str) -> pd.DataFrame:
        """Return rows that each have a `file` and a `line`. A notebook's get a `cell` too."""
        rows = [{**row, **dict(zip(("file", "cell"), split_cell(row["file"]), strict=True))} for row in rows]
        whole_numbers = ["line", "cell"] if self._run.notebook else ["line"]
        frame = pd.DataFrame(rows, columns=[*columns.split(), *whole_numbers[1:]])
        return frame.astype(dict.fromkeys(whole_numbers, "Int64"))

    def __repr__(self) -> str:
        return "<dpdoctor.Result, still watching>" if self._finished is None else super().__repr__()

    def _repr_html_(self) -> str | None:
        return None if self._finished is None else super()._repr_html_()


class CheckResult(Result):
    """A run that was held to limits. It is true if it passed, so that `assert dpdoctor.check(...)` works."""

    def __init__(self, checked: results.CheckResult) -> None:
        super().__init__(checked.run)
        self._checked = checked

    @property
    def passed(self) -> bool:
        return not self._checked.violations

    @property
    def violations(self) -> pd.DataFrame:
        return self._frame([vars(found) for found in self._checked.violations], "limit message cause file line")

    def __bool__(self) -> bool:
        return self.passed

    def _parts(self) -> Sequence[Part]:
        return gate.report(self._checked)

    def _repr_html_(self) -> str:
        return f"<pre>{escape(repr(self))}</pre>{super()._repr_html_()}"


class FitResult(Result):
    """The largest batch that fits, with the run at that batch. If there is none, it is the run that failed."""

    def __init__(self, fit: results.Fit) -> None:
        super().__init__(name_cells(fit).run)
        self._fit = fit

    @property
    def batch(self) -> int | None:
        return self._fit.batch

    @property
    def _saved(self) -> results.Saved:
        return self._fit


class ComparisonResult(_Report):
    """One script under several strategies."""

    def __init__(self, comparison: results.Comparison) -> None:
        self._comparison = name_cells(comparison)

    @property
    def runs(self) -> dict[str, Result]:
        return {name: Result(run) for name, run in self._comparison.runs.items()}

    @property
    def verdict(self) -> str | None:
        return self._comparison.verdict

    @property
    def problem(self) -> str | None:
        """Return why there is no verdict."""
        if self.verdict is not None:
            return None
        return self._comparison.refusal or next(filter(None, (run.problem for run in self.runs.values())), None)

    @property
    def _saved(self) -> results.Saved:
        return self._comparison
