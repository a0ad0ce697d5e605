"""Patches one finding after another, the largest gain first, and keeps each patch only if it is proved."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from dpdoctor.analysis.endings import ran
from dpdoctor.codemod import diff
from dpdoctor.codemod.base import Case, Patch
from dpdoctor.codemod.coverage import Coverage
from dpdoctor.codemod.effect import new_warning, seconds_saved, shortfall
from dpdoctor.codemod.project import Files, Project, imported_files, texts_of
from dpdoctor.codemod.survey import Survey
from dpdoctor.codemod.syntax.source import HarmfulFix, NoPatch, Source
from dpdoctor.commands.interruption import unless_interrupted
from dpdoctor.commands.profile import Runner
from dpdoctor.commands.proof import Original, Prover, Verdict, failure_of
from dpdoctor.commands.suggest import site_to_patch
from dpdoctor.errors import BadInput, DpdoctorError, is_debugging
from dpdoctor.launch.target import Target
from dpdoctor.record.basics import Site
from dpdoctor.record.cells import with_cells_named
from dpdoctor.record.proof import Experiment
from dpdoctor.record.results import Attempt, Repair
from dpdoctor.record.run import Finding, Run
from dpdoctor.rules.engine import find_rule, usage_of

T = TypeVar("T")

_MAX_PATCHES = 20
# A script that fails in several places by one rule can be proved only once all are patched.
_MAX_FAILURES_IN_A_PATCH = 4
_UNCOMPARED = "The patched script runs, the finding is gone, and no new fault appears. Values were not compared: {why}."


@dataclass
class _Version:
    """The script with some patches, and its profile."""

    patched: dict[str, bytes]
    run: Run
    files: Files
    survey: Survey | None = None
    # The user's files that the survey's run imported.
    sources: list[Source] = field(default_factory=list)

    @cached_property
    def original(self) -> Original:
        return Original(texts_of(self.patched), Coverage(self.sources))


# Patches that are judged as one, each with the version that it changes.
_Series = list[tuple[_Version, Patch]]


def _by_cell(value: T, run: Run) -> T:
    """Name a notebook's cells now, before a patch moves the lines of its text."""
    return with_cells_named(value, run.notebook) if run.notebook else value


class Fixer:
    def __init__(
        self, runner: Runner, target: Target, project: Project, unsafe: bool, rules: Collection[str] | None = None
    ) -> None:
        """With `rules`, only their findings are patched."""
        self._rules = rules
        self._runner, self._target, self._project, self._unsafe = runner, target, project, unsafe
        self._prover = Prover(runner, target)
        self._unlimited = False
        # Those that real values decided. The same code would only be judged the same again.
        self._settled: dict[object, Attempt] = {}
        self.patched: dict[str, bytes] = {}

    def work(self, repair: Repair) -> None:
        version, runner = _Version({}, repair.before, Files(self._project, {})), self._runner
        if repair.before.ran_out_of_memory:
            if repair.before.backend == "cuda":
                raise BadInput(
                    "The script runs out of memory, so there is nothing to check a patch against.",
                    "Use --backend simulated, which can lift the limit, or a smaller batch.",
                )
            self._unlimited = True
            version = self._profile({})
        applied: list[Attempt] = []
        while len(applied) < _MAX_PATCHES:
            # A patch that was of no use may be of use once another has lowered the peak.
            repair.attempts = list(applied)
            for finding in filter(self._is_wanted, version.run.findings):
                attempt, better = self._attempt(version, finding)
                repair.attempts.append(attempt)
                if better is not None:
                    applied.append(_by_cell(attempt, version.run))
                    version, self.patched, repair.after = better, better.patched, better.run
                    break
            else:
                break
        if self._unlimited and applied:
            job = runner.job(self._target, "discard", experiment=Experiment(texts_of(self.patched)))
            repair.after = runner.diagnose(unless_interrupted(runner.observe(job)), job)

    def _is_wanted(self, finding: Finding) -> bool:
        return find_rule(finding.rule).has_codemod and (self._rules is None or finding.rule in self._rules)

    def _profile(self, patched: dict[str, bytes]) -> _Version:
        job = self._runner.job(
            self._target, "discard", experiment=Experiment(texts_of(patched)), unlimited=self._unlimited
        )
        run = self._runner.diagnose(unless_interrupted(self._runner.observe(job)), job)
        return _Version(patched, run, Files(self._project, patched))

    def _attempt(self, version: _Version, finding: Finding) -> tuple[Attempt, _Version | None]:
        """Try the finding's patches until one is proved. Otherwise take the first that is not refused."""
        excerpt = version.run.excerpt(Site(finding.file or "", finding.line or 0))
        key = finding.rule, finding.file, excerpt and excerpt.text
        if (settled := self._settled.get(key)) is not None:
            return dataclasses.replace(settled, line=finding.line), None
        self._runner.progress(
            _by_cell(f"trying a patch for {finding.rule} at {finding.file}:{finding.line}", version.run)
        )
        blank = Attempt(finding.rule, finding.file, finding.line, "refused", version.run.highest_peak)
        failures: list[Attempt] = []
        passed: list[tuple[Attempt, _Version]] = []
        try:
            for series, better in self._candidates(version, finding, _MAX_FAILURES_IN_A_PATCH):
                attempt = self._judge(blank, finding, series, better)
                if attempt.outcome == "refused":
                    failures.append(attempt)
                    continue
                passed.insert(0 if attempt.outcome == "proved" else len(passed), (attempt, better))
                if attempt.outcome != "unsafe" or not series[-1][1].has_narrower:
                    break
        except NoPatch as refusal:
            failures.append(dataclasses.replace(blank, reason=str(refusal), harmful=isinstance(refusal, HarmfulFix)))
        except DpdoctorError:
            raise
        except Exception as error:
            if is_debugging():
                raise
            failures.append(
                dataclasses.replace(blank, reason=f"Writing one failed, which is a bug in dpdoctor: {error!r}")
            )
        for attempt, better in passed[:1]:
            attempt.applied = attempt.outcome == "proved" or self._unsafe
            return attempt, better if attempt.applied else None
        if failures[0].proof is not None:
            self._settled[key] = failures[0]
        return failures[0], None

    def _candidates(self, version: _Version, finding: Finding, failures: int) -> Iterator[tuple[_Series, _Version]]:
        tried = []
        for patch in find_rule(finding.rule).load_codemod()(self._case(version, finding)):
            if patch.changes in tried:
                continue
            tried.append(patch.changes)
            better = self._profile(version.patched | patch.changes)
            again = next((found for found in better.run.findings if found.rule == finding.rule), None)
            if again is not None and not ran(better.run) and failures > 1 and better.patched != version.patched:
                further, better = next(self._candidates(better, again, failures - 1))
                yield [(version, patch), *further], better
            else:
                yield [(version, patch)], better

    def _judge(self, blank: Attempt, finding: Finding, series: _Series, better: _Version) -> Attempt:
        version, (last, patch) = series[0][0], series[-1]
        old = self._project.originals | version.patched
        if not ran(better.run):
            return dataclasses.replace(
                blank, reason=f"A patch was tried, and with it the script {failure_of(better.run)}."
            )
        if reason := shortfall(finding, version.run, better.run, old, better.patched):
            return dataclasses.replace(blank, reason=f"A patch was tried, and {reason}.")
        heavier = version.run if ran(version.run) else better.run
        against_one_gpu = finding.kind == "correctness" and all(trace.rank is None for trace in heavier.processes)
        if not patch.uncompared:
            verdict = self._prover.prove(last.original, texts_of(better.patched), patch, heavier, against_one_gpu)
        elif rule := new_warning(version.run, better.run):
            return dataclasses.replace(blank, reason=f"A patch was tried, and it brought a new fault, {rule}.")
        else:
            verdict = Verdict("agrees", _UNCOMPARED.format(why=patch.uncompared))
        if verdict.outcome == "differs":
            hint = " The loss may compare samples across the batch." * patch.joins_chunks
            return dataclasses.replace(
                blank, reason=f"A patch was tried, and computes something else.{hint}", proof=verdict.text, harmful=True
            )
        attempt = dataclasses.replace(blank, summary=patch.summary, peak_after_bytes=better.run.highest_peak)
        attempt.patch = diff.unified_diff(old, better.patched)
        attempt.saves_seconds = seconds_saved(version.run, better.run) if finding.kind == "speed" else None
        if verdict.outcome == "unverified":
            attempt.outcome, attempt.reason = "unverified", verdict.text
        else:
            doubts = (
                next(iter(each.doubts(before.original.coverage)), None)
                if each.uncompared
                else self._prover.doubt(before.original, each, heavier, against_one_gpu)
                for before, each in series
            )
            attempt.reason, attempt.proof = next(filter(None, doubts), None), verdict.text
            attempt.outcome = "unsafe" if attempt.reason else "proved"
        return attempt

    def _case(self, version: _Version, finding: Finding) -> Case:
        run, files = version.run, version.files
        site = site_to_patch(run, finding, files)
        if version.survey is None:
            survey = Survey(run, files)
            experiment = Experiment(texts_of(version.patched), survey.texts)
            job = self._runner.job(self._target, "discard", experiment=experiment, unlimited=self._unlimited)
            surveyed, answers = self._runner.experiment(job)
            unless_interrupted(surveyed)
            survey.take(answers)
            version.survey, version.sources = survey, files.sources(imported_files(run, answers))
        return Case(run, site, usage_of(run, finding), files, version.sources, version.survey)
