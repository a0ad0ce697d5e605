"""What a change to a script is."""

from __future__ import annotations

from abc import ABC, abstractmethod

from dpdoctor.analysis.timeline import Change
from dpdoctor.codemod.base import Case, Patch
from dpdoctor.codemod.project import Files
from dpdoctor.codemod.survey import Survey
from dpdoctor.codemod.syntax.source import Source
from dpdoctor.record.basics import Site
from dpdoctor.record.run import Run


class SourceChange(ABC):
    """A way to train in less memory or time. Instances compare by value, and can be hashed."""

    # It computes the same gradients, which the proof can check.
    is_exact = False

    @property
    @abstractmethod
    def name(self) -> str:
        """Return its name in reports and in JSON, such as "bf16"."""

    @abstractmethod
    def patch(self, case: Case) -> Patch:
        """Return the patch, or raise NoPatch with the reason."""

    @abstractmethod
    def effect(self, case: Case) -> str | None:
        """Return a sentence on what it changes about the training. None if it changes nothing."""

    @abstractmethod
    def estimate(self, case: Case) -> Change:
        """Return its estimated effect on the blocks of the case's run, which must not have run out of memory."""


def case_of(run: Run, files: Files, sources: list[Source], survey: Survey) -> Case:
    """Return the case for a whole script. No finding gives it a line."""
    return Case(run, Site(sources[0].shown if sources else "", 1), None, files, sources, survey, survey.module_calls)
