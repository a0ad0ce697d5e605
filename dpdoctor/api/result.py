"""Presents a run to Python programs and notebooks."""

from __future__ import annotations

import io
import os
from typing import Literal

import pandas as pd
from rich.console import Console

from dpdoctor.analysis.endings import ended_well, obstacle_of
from dpdoctor.analysis.problems import problem_of
from dpdoctor.errors import BadInput, DpdoctorError
from dpdoctor.record.encoding import write_whole
from dpdoctor.record.run import Run
from dpdoctor.reports import formats, html, terminal, wording

_FORMATS = {".json": "json", ".html": "html", ".md": "markdown", ".csv": "csv"}


class Result:
    """A run, as returned by `profile`, `load` and `watch`. Sizes are bytes and times are seconds."""

    def __init__(self, run: Run | None) -> None:
        self._finished = run

    @property
    def _run(self) -> Run:
        if self._finished is None:
            raise DpdoctorError("This result is not ready.", "Read it after the `with dpdoctor.watch()` block.")
        return self._finished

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
            (device.host, device.index, row.category, row.bytes, row.file, row.line)
            for device in self._run.devices
            for row in device.at_peak
        ]
        return pd.DataFrame(rows, columns=["host", "gpu", "category", "bytes", "file", "line"]).astype(
            {"line": "Int64"}
        )

    @property
    def phases(self) -> pd.DataFrame:
        """Return the phases of a steady step."""
        basis = wording.time_basis_key(self._run)
        rows = [(phase.name, phase.seconds, phase.bytes, basis) for phase in self._run.phases]
        return pd.DataFrame(rows, columns=["name", "seconds", "bytes", "basis"]).astype({"bytes": "Int64"})

    @property
    def findings(self) -> pd.DataFrame:
        columns = "rule kind severity basis file line saves_bytes saves_seconds message fix".split()
        frame = pd.DataFrame([vars(finding) for finding in self._run.findings], columns=columns)
        return frame.astype({"line": "Int64", "saves_bytes": "Int64", "saves_seconds": "Float64"})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save a run file, an HTML page, Markdown or CSV, by the path's extension."""
        ending = os.path.splitext(path)[1].lower()
        if ending not in _FORMATS:
            raise BadInput(f"Cannot tell the format of {path}.", f"End its name in {', '.join(_FORMATS)}.")
        write_whole(path, formats.text_of(self._run, _FORMATS[ending]))

    def __repr__(self) -> str:
        if self._finished is None:
            return "<dpdoctor.Result, still watching>"
        text = io.StringIO()
        Console(file=text, width=80, color_system=None, force_jupyter=False).print(
            *terminal.render(self._run, 80, True), sep="\n", crop=False
        )
        return "\n".join(line.rstrip() for line in text.getvalue().replace("\xa0", " ").strip().split("\n"))

    def _repr_html_(self) -> str | None:
        return None if self._finished is None else html.fragment(self._run)
