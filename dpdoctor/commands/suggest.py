"""Gives each finding that has a codemod its diff, or the reason why there is none. Nothing is proved or written."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import libcst as cst

from dpdoctor.analysis.endings import ran
from dpdoctor.codemod import diff
from dpdoctor.codemod.base import Case, Patch, no_doubts
from dpdoctor.codemod.coverage import Coverage
from dpdoctor.codemod.project import Files, Project, imported_files
from dpdoctor.codemod.survey import Survey
from dpdoctor.codemod.syntax.source import HarmfulFix, NoPatch
from dpdoctor.commands.interruption import was_interrupted
from dpdoctor.errors import DpdoctorError, is_debugging
from dpdoctor.launch.launcher import Job
from dpdoctor.record.basics import Site
from dpdoctor.record.proof import Answers, Experiment, ValueInfo
from dpdoctor.record.run import Finding, Run, Suggestion
from dpdoctor.rules.engine import find_rule, usage_of
from dpdoctor.units import MIB, counted, format_size

if TYPE_CHECKING:
    from dpdoctor.commands.profile import Runner

# Unless --timeout says otherwise. The report is waiting.
_MAX_SECONDS = 120.0
_MAX_SOURCE_BYTES = MIB // 4
_MEND_A_CRASH = ("loss-is-a-vector", "unused-parameters")


class _Skipped(Exception):
    """Why the codemod could not be asked, in a sentence for the user."""


def site_to_patch(run: Run, finding: Finding, files: Files) -> Site:
    """Return the finding's line. Raise NoPatch if the run or the file rules out every patch."""
    if not ran(run) and finding.rule not in _MEND_A_CRASH:
        raise NoPatch("The script fails for another reason, so no patch can be proved. Mend that first.")
    if ran(run) and not run.steps:
        raise NoPatch("The script made no training step, so no patch can be proved.")
    if finding.file is None or finding.line is None:
        raise NoPatch("No line of the script is at fault.")
    files.source(finding.file)
    return Site(finding.file, finding.line)


class Suggester:
    """Asks the codemods about one run's findings.

    A codemod needs the values of expressions and the lines that ran. Recording those would slow the run that is being
    measured, so they come from one short run of marked source, which starts only when a codemod first asks.
    """

    def __init__(
        self, runner: Runner, job: Job, run: Run, answers: Sequence[Answers], project: Project, single_run: str | None
    ) -> None:
        """`single_run` says why the script must not run again, if that is so."""
        self._runner, self._job, self._run, self._project, self._no_run = runner, job, run, project, single_run
        project.note_written_files(run)
        self._files, self._names = Files(project, {}), imported_files(run, answers)

    def add_to(self, finding: Finding) -> None:
        """Set the finding's `patch`, and take away a general fix that would do harm at its line."""
        try:
            finding.patch = self._suggestion(finding)
        except NoPatch as refusal:
            finding.refuse_patch(str(refusal), isinstance(refusal, HarmfulFix))
        except (_Skipped, DpdoctorError) as reason:
            finding.patch = Suggestion("skipped", reason=str(reason))
        except Exception as error:
            if is_debugging():
                raise
            finding.refuse_patch(f"Writing one failed, which is a bug in dpdoctor: {error!r}", False)

    def _suggestion(self, finding: Finding) -> Suggestion:
        if (size := sum(map(os.path.getsize, filter(os.path.isfile, self._names)))) > _MAX_SOURCE_BYTES:
            raise _Skipped(f"The script imports {format_size(size)} of your code, which takes long to analyse.")
        site = site_to_patch(self._run, finding, self._files)
        sources = self._files.sources(self._names)
        for path in sorted(self._project.stale):
            raise _Skipped(f"{os.path.relpath(path)} changed while it was run.")
        case = Case(self._run, site, usage_of(self._run, finding), self._files, sources, self._seen)
        doubted = []
        for patch in find_rule(finding.rule).load_codemod()(case):
            if patch.doubts is no_doubts or (doubt := next(iter(patch.doubts(self._observed[1])), None)) is None:
                return Suggestion("unproved", self._diff(patch), patch.summary)
            doubted.append(Suggestion("unsafe", self._diff(patch), patch.summary, doubt))
            if not patch.has_narrower:
                break
        return doubted[0]

    def _diff(self, patch: Patch) -> str:
        return diff.unified_diff(self._project.originals, patch.changes)

    def _seen(self, node: cst.CSTNode) -> ValueInfo | None:
        return self._observed[0](node)

    @cached_property
    def _observed(self) -> tuple[Survey, Coverage]:
        """Run the marked script, at most once."""
        if self._no_run:
            raise _Skipped(self._no_run)
        self._no_run = "The second run, which a patch is written from, did not end as the first did."
        steps = _steps_needed(self._run)
        first_steps = "the first step" if steps == 1 else f"the first {steps} steps"
        survey, coverage = Survey(self._run, self._files), Coverage(self._files.sources(self._names), first_steps)
        experiment = Experiment(marked=survey.texts | coverage.texts(survey.marks))
        settings = dataclasses.replace(
            self._job.settings, experiment=experiment, steps=steps, wait_for_optimizers=False
        )
        seconds = self._runner.options.timeout or _MAX_SECONDS
        self._runner.progress(f"running {counted(steps, 'step')} again, to write the patches (--no-patches skips this)")
        second, answers = self._runner.experiment(
            dataclasses.replace(self._job, settings=settings, output="discard", timeout=seconds)
        )
        if second.script.ending == "interrupted":
            if not was_interrupted():
                # The signal was meant for a program that called us.
                raise KeyboardInterrupt
            self._no_run = "The second run, which a patch is written from, was interrupted."
        elif second.script.ending == "timed-out":
            self._no_run = f"The second run, which a patch is written from, took longer than {seconds:g} s."
        elif ran(second) or _fail_alike(self._run, second):
            survey.take(answers)
            coverage.take(answers)
            return survey, coverage
        raise _Skipped(self._no_run)


def _fail_alike(first: Run, second: Run) -> bool:
    old, new = first.script.error, second.script.error
    return old is not None and new is not None and (old.type, old.file, old.line) == (new.type, new.file, new.line)


def _steps_needed(run: Run) -> int:
    """Return the step by which each finding's line has run, and each forward pass that builds a graph."""
    sites = {(finding.file, finding.line) for finding in run.findings if find_rule(finding.rule).has_codemod}
    first: dict[object, int] = {}
    for trace in run.processes:
        routes: dict[int | None, object] = {call.id: call.id for call in trace.direct_calls if call.graphs}
        routes |= {call.id: (*call.stack, call.training) for call in trace.calls if call.with_gradients}
        for span in trace.spans:
            if key := routes.get(span.call) or (span.site in sites and span.site):
                first.setdefault(key, span.step)
    return max([1, *first.values()])
