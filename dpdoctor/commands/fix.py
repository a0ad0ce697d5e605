"""Profiles a script, has it patched, and writes the files if asked to."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Literal

from dpdoctor.codemod import diff, writing
from dpdoctor.codemod.project import Project
from dpdoctor.commands.fix_ddp import Porter
from dpdoctor.commands.interruption import was_interrupted
from dpdoctor.commands.patching import Fixer
from dpdoctor.commands.profile import Progress, Runner
from dpdoctor.commands.settings import Options
from dpdoctor.commands.targets import Request
from dpdoctor.errors import BadInput, DpdoctorError
from dpdoctor.record.results import Attempt, Repair
from dpdoctor.record.run import FORMAT, Suggestion
from dpdoctor.rules.engine import evidence_of
from dpdoctor.rules.loss_on_output_device.check import losses_across_samples


def fix(
    request: Request,
    options: Options,
    progress: Progress,
    write: bool,
    unsafe: bool,
    ddp: bool = False,
    zero: bool = False,
) -> Repair:
    """Patch the script's findings. With `ddp`, port it to DDP instead, and with `zero` shard its optimizer too."""
    if zero and not ddp:
        raise BadInput("--zero is part of the port to DDP.", "Give --ddp too.")
    if ddp and options.ranks:
        raise BadInput("The port gets one rank for each of the script's GPUs.", "Give --gpus in place of --ranks.")
    if request.model is not None:
        raise BadInput("fix patches a training script, and --model has none.", "Name the script.")
    if options.allow_writes:
        raise BadInput("fix runs the script many times, so the write guard stays on.", "Leave out --allow-writes.")
    project, target = Project(), request.target(options)
    runner = Runner.prepare(target, options, progress)
    fixer = Porter(runner, target, project, unsafe, zero) if ddp else Fixer(runner, target, project, unsafe)
    if isinstance(fixer, Porter):
        before = fixer.profile_original()
    else:
        job = runner.job(target, "discard")
        before = runner.diagnose(runner.observe(job), job)
    repair = Repair(FORMAT, before, before, "", interrupted=before.script.ending == "interrupted")
    if before.script.ending not in ("finished", "stopped", "failed"):
        return repair
    project.note_written_files(before)
    try:
        fixer.work(repair)
        repair.interrupted = was_interrupted()
    except KeyboardInterrupt:
        repair.interrupted = True
    _explain_what_remains(repair)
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


def _explain_what_remains(repair: Repair) -> None:
    """Give each remaining finding the outcome of its patch, for the formats that show only the run after."""
    left = {(attempt.rule, attempt.file, attempt.line): attempt for attempt in repair.attempts if not attempt.applied}
    for finding in repair.after.findings:
        match attempt := left.get((finding.rule, finding.file, finding.line)):
            case Attempt(outcome="refused"):
                finding.refuse_patch(" ".join(filter(None, [attempt.reason, attempt.proof])), attempt.harmful)
            case Attempt():
                status: Literal["unsafe", "unproved"] = "unsafe" if attempt.outcome == "unsafe" else "unproved"
                finding.patch = Suggestion(status, attempt.patch, attempt.summary, attempt.reason)
                # The general fix would make the same change, without the warning.
                finding.fix = ""


def _notes(repair: Repair, project: Project, patched: dict[str, bytes]) -> Iterator[str]:
    if patched and (folder := diff.folder_for(patched)) != os.path.realpath(os.getcwd()):
        yield f"The diff's paths start from {os.path.relpath(folder)}."
    for path in sorted(project.stale.intersection(patched)):
        yield f"{os.path.relpath(path)} changed while it was run."
    for site in losses_across_samples(evidence_of(repair.after)) if repair.after.highest_peak else ():
        yield (
            f"The loss on the outputs of {site.file}:{site.line} compares samples across the batch, so it cannot move "
            "into the replicas. By hand: reduce what is gathered, or compute the loss in blocks."
        )
