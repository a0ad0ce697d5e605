"""What a rule is, and what it is given."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from dpdoctor.analysis.devices import imbalance
from dpdoctor.analysis.imbalance import Imbalance, imbalance_of
from dpdoctor.analysis.problems import is_whole
from dpdoctor.analysis.timeline import Change, Timeline
from dpdoctor.analysis.usage import Usage
from dpdoctor.record.basics import Site
from dpdoctor.record.run import Basis, Device, Kind, Run, Severity
from dpdoctor.strategies.dp.speed.stages import step_of
from dpdoctor.strategies.dp.speed.step import Step
from dpdoctor.units import MIB

if TYPE_CHECKING:
    from dpdoctor.codemod.base import Codemod

_MIN_FOR_A_NOTE = 16 * MIB


@dataclass(frozen=True)
class Evidence:
    run: Run
    timeline: Timeline
    usages: list[Usage]

    @cached_property
    def step(self) -> Step | None:
        """The report's step, from which every time in a finding comes. None where no batch was split."""
        return step_of(self.run, self.usages)

    @cached_property
    def imbalance(self) -> Imbalance | None:
        """The cause of an imbalance that is worth a note. None also where no whole step shows in the peaks."""
        found = imbalance_of(self.run)
        is_whole_step = is_whole(self.run) or any(device.needed_bytes for device in self.run.devices)
        return found if found and found.gap >= _MIN_FOR_A_NOTE and is_whole_step else None

    def imbalance_of(self, peaks: Sequence[float]) -> float | None:
        return imbalance(peaks, [device.in_job for device in self.run.devices])

    def gpu(self, usage: Usage, device: int) -> str:
        """As the report names it."""
        return f"GPU {self.device(usage.process, device).index}"

    def device(self, process: int, device: int) -> Device:
        """The GPU that this process knew by this number."""
        return self.run.devices[self.timeline.place_of(process, device)]

    def could_matter(self, bytes_a_call: float, usage: Usage) -> bool:
        """A cheap test before a replay. The previous step's bytes may be alive beside this one's."""
        calls = sum(call.step == usage.typical.step for call in usage.calls)
        return bytes_a_call > 0 and self.memory_severity(round(3 * calls * bytes_a_call)) is not None

    def memory_severity(self, saving: int) -> Severity | None:
        highest = self.run.highest_peak
        if saving >= max(0.1 * highest, 32 * MIB):
            return "warning"
        return "note" if saving >= max(0.05 * highest, _MIN_FOR_A_NOTE) else None


def time_severity(saving: float, step: float) -> Severity | None:
    return "warning" if saving >= 0.1 * step else "note" if saving >= 0.05 * step else None


@dataclass(frozen=True)
class Diagnosis:
    severity: Severity
    site: Site | None
    message: str
    fix: str
    # What the first fix does to the timeline. Its saving is worked out from this.
    what_if: Change | None = None
    saves_seconds: float | None = None
    # If it is not the run's own: "estimated" for whatever rests on the cost model.
    basis: Basis | None = None
    # The wrapper that it is about, where `fix` needs to know.
    usage: Usage | None = None


@dataclass(frozen=True)
class Rule:
    name: str
    kind: Kind
    check: Callable[[Evidence], Iterable[Diagnosis]]
    # The strategy that the fix ports the job to. It is replayed after the fixes that only adjust the job.
    ports_to: str | None = None
    # It reads the other rules' findings from the run.
    runs_last: bool = False

    @property
    def folder(self) -> Path:
        return Path(inspect.getfile(inspect.unwrap(self.check))).parent

    @property
    def has_codemod(self) -> bool:
        return (self.folder / "fix.py").exists()

    def load_codemod(self) -> Codemod:
        """Return the `patches` function of the rule's fix.py. It is imported late, since LibCST is slow to load."""
        codemod: Codemod = importlib.import_module(f"dpdoctor.rules.{self.folder.name}.fix").patches
        return codemod
