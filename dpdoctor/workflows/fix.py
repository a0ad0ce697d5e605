"""Patches one finding after another, the largest gain first, and keeps each patch only if it is proved."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass

from dpdoctor.analysis.strategies import ran
from dpdoctor.errors import BadInput, DpdoctorError
from dpdoctor.fixes import diff, writing
from dpdoctor.fixes.base import Case, Patch
from dpdoctor.fixes.effect import shortfall
from dpdoctor.fixes.patches import AUTHORS
from dpdoctor.fixes.project import Files, Project, texts_of
from dpdoctor.fixes.survey import Survey
from dpdoctor.fixes.syntax.source import NoPatch
from dpdoctor.launch.target import Target
from dpdoctor.record.basics import Site
from dpdoctor.record.proof import Experiment
from dpdoctor.record.results import Attempt, Repair
from dpdoctor.record.run import FORMAT, Finding, Run
from dpdoctor.rules.engine import evidence_of, find_rule
from dpdoctor.rules.loss_on_output_device import losses_across_samples
from dpdoctor.workflows.plan import Options
from dpdoctor.workflows.profile import Bench, Progress
from dpdoctor.workflows.proof import Prover, failure_of
from dpdoctor.workflows.targets import Request

_MOST_PATCHES = 20
# A script that fails in several places by one rule can be proved only once all are patched.
_MOST_FAILURES_IN_A_PATCH = 4


@dataclass
class _Version:
    """The script with some patches, and its profile."""

    patched: dict[str, bytes]
    run: Run
    files: Files
    survey: Survey | None = None


def fix(request: Request, options: Options, progress: Progress, write: bool, unsafe: bool) -> Repair:
    if request.model is not None:
        raise BadInput("fix patches a training script, and --model has none.", "Name the script.")
    if options.allow_writes:
        raise BadInput("fix runs the script many times, so the write guard stays on.", "Leave out --allow-writes.")
    project, target = Project(), request.target(options)
    bench = Bench.prepare(target, options, progress)
    job = bench.job(target, "discard")
    before = bench.diagnose(bench.observe(job), job)
    repair = Repair(FORMAT, before, before, "")
    if before.script.ending not in ("finished", "stopped", "failed"):
        return repair
    fixer = _Fixer(bench, target, project, unsafe)
    try:
        fixer.work(repair)
    except KeyboardInterrupt:
        repair.interrupted = True
    repair.patch = diff.unified_diff(project.originals, fixer.patched)
    repair.notes = list(_notes(repair, project, fixer.patched))
    if write and fixer.patched and not repair.interrupted:
        try:
            writing.write(project, fixer.patched)
            repair.written = sorted(map(os.path.relpath, fixer.patched))
        except DpdoctorError as error:
            raise NotWritten(error, repair) from None
    return repair


class NotWritten(Exception):
    """The patch stands, and is still worth showing."""

    def __init__(self, error: DpdoctorError, repair: Repair) -> None:
        self.error, self.repair = error, repair


def _notes(repair: Repair, project: Project, patched: dict[str, bytes]) -> Iterator[str]:
    if patched and (folder := diff.folder_for(project.originals)) != os.path.realpath(os.getcwd()):
        yield f"The diff's paths start from {os.path.relpath(folder)}."
    for path in sorted(project.stale.intersection(patched)):
        yield f"{os.path.relpath(path)} changed while it was run."
    for site in losses_across_samples(evidence_of(repair.after)) if repair.after.highest_peak else ():
        yield (
            f"The loss on the outputs of {site.file}:{site.line} compares samples across the batch, so it cannot move "
            "into the replicas. By hand: reduce what is gathered, or compute the loss in blocks."
        )


class _Fixer:
    def __init__(self, bench: Bench, target: Target, project: Project, unsafe: bool) -> None:
        self._bench, self._target, self._project, self._unsafe = bench, target, project, unsafe
        self._prover = Prover(bench, target)
        self._unlimited = False
        # Those that real values decided. The same code would only be judged the same again.
        self._settled: dict[object, Attempt] = {}
        self.patched: dict[str, bytes] = {}

    def work(self, repair: Repair) -> None:
        version, bench = _Version({}, repair.before, Files(self._project, {})), self._bench
        if repair.before.ran_out_of_memory:
            if repair.before.backend == "cuda":
                raise BadInput(
                    "The script runs out of memory, so there is nothing to check a patch against.",
                    "Use --backend simulated, which can lift the limit, or a smaller batch.",
                )
            self._unlimited = True
            version = self._profile({})
        applied: list[Attempt] = []
        while len(applied) < _MOST_PATCHES:
            # A patch that was of no use may be of use once another has lowered the peak.
            repair.attempts = list(applied)
            for finding in (found for found in version.run.findings if found.rule in AUTHORS):
                attempt, better = self._attempt(version, finding)
                repair.attempts.append(attempt)
                if better is not None:
                    applied.append(attempt)
                    version, self.patched, repair.after = better, better.patched, better.run
                    break
            else:
                break
        if self._unlimited and applied:
            job = bench.job(self._target, "discard", experiment=Experiment(texts_of(self.patched)))
            repair.after = bench.diagnose(bench.observe(job), job)

    def _profile(self, patched: dict[str, bytes]) -> _Version:
        job = self._bench.job(
            self._target, "discard", experiment=Experiment(texts_of(patched)), unlimited=self._unlimited
        )
        run = self._bench.diagnose(_uninterrupted(self._bench.observe(job)), job)
        return _Version(patched, run, Files(self._project, patched))

    def _attempt(self, version: _Version, finding: Finding) -> tuple[Attempt, _Version | None]:
        """Tries each of the finding's patches. The first's failure is the one that is told."""
        excerpt = version.run.excerpt(Site(finding.file or "", finding.line or 0))
        key = finding.rule, finding.file, excerpt and excerpt.text
        if (settled := self._settled.get(key)) is not None:
            return dataclasses.replace(settled, line=finding.line), None
        self._bench.progress(f"trying a patch for {finding.rule} at {finding.file}:{finding.line}")
        blank = Attempt(finding.rule, finding.file, finding.line, "refused", version.run.highest_peak)
        failures: list[Attempt] = []
        try:
            for patch, better in self._candidates(version, finding, _MOST_FAILURES_IN_A_PATCH):
                attempt = self._judge(blank, finding, version, patch, better)
                if attempt.outcome != "refused":
                    attempt.applied = attempt.outcome == "proved" or self._unsafe
                    return attempt, better if attempt.applied else None
                failures.append(attempt)
        except NoPatch as refusal:
            failures.append(dataclasses.replace(blank, reason=str(refusal)))
        if failures[0].proof is not None:
            self._settled[key] = failures[0]
        return failures[0], None

    def _candidates(self, version: _Version, finding: Finding, failures: int) -> Iterator[tuple[Patch, _Version]]:
        if not ran(version.run) and finding.rule != "loss-is-a-vector":
            raise NoPatch("The script fails for another reason, so no patch can be proved. Mend that first.")
        tried = []
        for patch in AUTHORS[finding.rule](self._case(version, finding)):
            if patch.changes in tried:
                continue
            tried.append(patch.changes)
            better = self._profile(version.patched | patch.changes)
            again = next((found for found in better.run.findings if found.rule == finding.rule), None)
            if again is not None and not ran(better.run) and failures > 1 and better.patched != version.patched:
                further = next(self._candidates(better, again, failures - 1))
                patch, better = dataclasses.replace(further[0], unsafe=patch.unsafe or further[0].unsafe), further[1]
            yield patch, better

    def _judge(self, blank: Attempt, finding: Finding, version: _Version, patch: Patch, better: _Version) -> Attempt:
        old = self._project.originals | version.patched
        if not ran(better.run):
            return dataclasses.replace(
                blank, reason=f"A patch was tried, and with it the script {failure_of(better.run)}."
            )
        if reason := shortfall(finding, version.run, better.run, old, better.patched):
            return dataclasses.replace(blank, reason=f"A patch was tried, and {reason}.")
        heavier = version.run if ran(version.run) else better.run
        verdict = self._prover.prove(
            texts_of(version.patched), texts_of(better.patched), patch, heavier, finding.kind == "correctness"
        )
        if verdict.outcome == "differs":
            hint = " The loss may compare samples across the batch." * patch.joins_chunks
            return dataclasses.replace(
                blank, reason=f"A patch was tried, and computes something else.{hint}", proof=verdict.text
            )
        attempt = dataclasses.replace(blank, summary=patch.summary, peak_after_bytes=better.run.highest_peak)
        attempt.patch = diff.unified_diff(old, better.patched)
        if verdict.outcome == "unverified":
            attempt.outcome, attempt.reason = "unverified", " ".join(filter(None, [verdict.text, patch.unsafe]))
        else:
            attempt.outcome, attempt.reason, attempt.proof = (
                "unsafe" if patch.unsafe else "proved",
                patch.unsafe,
                verdict.text,
            )
        return attempt

    def _case(self, version: _Version, finding: Finding) -> Case:
        if finding.file is None or finding.line is None:
            raise NoPatch("No line of the script is at fault.")
        run, site = version.run, Site(finding.file, finding.line)
        files = version.files
        files.source(site.file)
        sources = files.sources(dict.fromkeys(excerpt.file for excerpt in run.excerpts))
        if version.survey is None:
            version.survey = self._survey(version)
        diagnoses = find_rule(finding.rule).check(evidence_of(run))
        usage = next((diagnosis.usage for diagnosis in diagnoses if diagnosis.site == site), None)
        return Case(run, site, usage, files, sources, version.survey)

    def _survey(self, version: _Version) -> Survey:
        survey = Survey(version.run, version.files)
        experiment = Experiment(texts_of(version.patched), survey.texts)
        job = self._bench.job(self._target, "discard", experiment=experiment, unlimited=self._unlimited)
        surveyed, answers = self._bench.experiment(job)
        _uninterrupted(surveyed)
        for found in reversed(answers):
            survey.sights |= found.sights
        return survey


def _uninterrupted(run: Run) -> Run:
    if run.script.ending == "interrupted":
        raise KeyboardInterrupt
    return run
