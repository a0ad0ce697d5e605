"""Ports a script to DDP, and keeps the port only if it is proved and DDP's rules find nothing in it."""

from __future__ import annotations

import os
import shlex

from dpdoctor.analysis.endings import ran
from dpdoctor.codemod import diff
from dpdoctor.codemod.project import Project, texts_of
from dpdoctor.codemod.syntax.source import NoPatch
from dpdoctor.commands.interruption import unless_interrupted
from dpdoctor.commands.porting import DDP_RULES, PortProver, failure_of_port, ported_job, python_arguments, study_of
from dpdoctor.commands.profile import Runner
from dpdoctor.commands.proof import Verdict
from dpdoctor.errors import BadInput, DpdoctorError, is_debugging
from dpdoctor.launch.target import Target
from dpdoctor.record.basics import Site
from dpdoctor.record.proof import Experiment
from dpdoctor.record.results import PORT, Attempt, Repair
from dpdoctor.record.run import Run
from dpdoctor.strategies.ddp.porting.port import Port, port_of
from dpdoctor.strategies.ddp.porting.script import Study
from dpdoctor.strategies.ddp.porting.wrappers import DDP, ZERO

_MAX_ATTEMPTS = 3


class Porter:
    def __init__(self, runner: Runner, target: Target, project: Project, unsafe: bool, zero: bool) -> None:
        self._runner, self._target, self._project, self._unsafe = runner, target, project, unsafe
        self._wrapping = ZERO if zero else DDP
        self.patched: dict[str, bytes] = {}

    def profile_original(self) -> Run:
        try:
            python_arguments(self._target)
        except NoPatch as refusal:
            raise BadInput(str(refusal)) from None
        self._study = study_of(self._runner, self._target, self._project)
        return self._runner.diagnose(self._study.run, self._runner.job(self._target, "discard"))

    def work(self, repair: Repair) -> None:
        study = self._study
        if study.run.ran_out_of_memory and study.run.backend == "simulated":
            study = study_of(self._runner, self._target, self._project, unlimited=True)
        if not ran(unless_interrupted(study.run)):
            return
        sites = (wrapper.site for trace in study.run.processes for wrapper in trace.wrappers if wrapper.site)
        file, line = next(sites, (None, None))
        attempt = Attempt(PORT, file, line, "refused", repair.before.highest_peak)
        repair.attempts = [attempt]
        try:
            self._port(study, repair, attempt)
        except NoPatch as refusal:
            attempt.reason = str(refusal)
        except DpdoctorError:
            raise
        except Exception as error:
            if is_debugging():
                raise
            attempt.reason = f"Writing it failed, which is a bug in dpdoctor: {error!r}"

    def _port(self, study: Study, repair: Repair, attempt: Attempt) -> None:
        port, verdict = self._best(study)
        if verdict.outcome == "differs":
            raise NoPatch(f"A port was tried, and is not right. {verdict.text}")
        after = self._profile(port)
        batch = "" if port.framework == "Lightning" else ", with the same whole batch"
        attempt.summary = " ".join([f"It runs on {port.ranks} ranks{batch}.", *port.notes])
        attempt.patch = diff.unified_diff(self._project.originals, port.changes)
        attempt.peak_after_bytes = after.highest_peak
        if verdict.outcome == "unverified" and not (port.framework and port.doubts):
            attempt.outcome, attempt.reason = "unverified", verdict.text
        else:
            attempt.proof, attempt.reason = verdict.text, next(iter(port.doubts), None)
            attempt.outcome = "unsafe" if port.doubts else "proved"
        if attempt.outcome == "proved" or self._unsafe or (port.framework and not port.doubts):
            attempt.applied, self.patched = True, port.changes
            repair.after, repair.command = after, port.command

    def _best(self, study: Study) -> tuple[Port, Verdict]:
        """Return the first port that the proof does not refuse, or else the first of all."""
        prover = PortProver(self._runner, self._target, study)
        tried = [(port := port_of(study, self._wrapping), prover.prove(port))]
        for number in range(1, _MAX_ATTEMPTS):
            # A gather can also make shapes disagree.
            is_the_loss = "gradient" in tried[-1][1].text or "gather" in tried[-1][0].joinings
            if tried[-1][1].outcome != "differs" or not is_the_loss:
                break
            try:
                port = port_of(study, self._wrapping, attempt=number)
            except NoPatch:
                break
            if all(port.changes != earlier.changes for earlier, _ in tried):
                tried.append((port, prover.prove(port)))
        return tried[0] if tried[-1][1].outcome == "differs" else tried[-1]

    def _profile(self, port: Port) -> Run:
        """Return the port's profile. Raise NoPatch if it shows a fault of the port's."""
        runner = self._runner
        runner.progress(f"profiling the port: {shlex.join(port.command)}")
        experiment = Experiment(texts_of(port.changes), watches_for_port=True)
        job = ported_job(runner, self._target, port, {}, experiment=experiment)
        run, answers = runner.experiment(job)
        runner.diagnose(unless_interrupted(run), job)
        for finding in run.findings:
            if finding.rule in DDP_RULES and finding.severity != "note":
                raise NoPatch(f"A port was tried, and {finding.rule} finds a fault in it. {finding.message}")
        if not ran(run) and not run.ran_out_of_memory:
            raise NoPatch(f"A port was tried, and over the whole job it {failure_of_port(run)}.")
        writers = [
            {use.stack[0] for use in found.port_facts.files if use.kind == "write"} for found in answers if found.rank
        ]
        if not port.framework and (site := min(set[Site]().union(*writers), default=None)):
            port.doubts.append(f"Ranks other than 0 still write a file at {os.path.relpath(site.file)}:{site.line}.")
        return run
