"""Runs a target under the probe until it ends or has been seen enough."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from dpdoctor.errors import ExitCode
from dpdoctor.launch import process, scratch, terminal
from dpdoctor.launch.family import Family
from dpdoctor.launch.interrupts import interrupts
from dpdoctor.launch.nvml import Nvml, Sampler
from dpdoctor.launch.outcome import Outcome as Outcome
from dpdoctor.launch.process import Output as Output
from dpdoctor.launch.synthetic import SCRIPT_NAME
from dpdoctor.launch.target import Target
from dpdoctor.launch.watch import Watch
from dpdoctor.record.exchange import FOLDER_VARIABLE, RANK_VARIABLE, Exchange, Settings
from dpdoctor.record.writes import read_diverted


@dataclass(frozen=True)
class Job:
    target: Target
    settings: Settings
    environment: dict[str, str] = field(default_factory=dict)
    output: Output = "inherit"
    timeout: float | None = None
    # Where the copies of a script get different arguments.
    rank_commands: list[list[str]] | None = None


def run(job: Job, nvml: Nvml | None, on_step: Callable[[int], object]) -> Outcome:
    if interrupts.count:
        return Outcome("interrupted", 0, ExitCode.INTERRUPTED, [], [], {}, None)
    with interrupts.held(), scratch.run_folder(job.settings) as exchange, terminal.modes_restored():
        generated_path = _write_generated(job.target, exchange)
        with Sampler(nvml) if nvml else contextlib.nullcontext() as sampler:
            root = process.start(_command(job, generated_path), _variables(job, exchange), job.output)
            family = Family(root.pid, exchange.folder)
            try:
                last_words = process.LastWords(root.stderr)
                watch = Watch(root, family, exchange, sampler, on_step)
                ending = watch.until_over(job.timeout)
            finally:
                family.end()
        outcome = Outcome(
            ending=ending,
            root_pid=root.pid,
            exit_status=root.wait(),
            traces=exchange.traces(),
            diverted_writes=read_diverted(exchange.scratch()),
            usage=sampler.usage if sampler else {},
            generated_path=generated_path,
            last_words=last_words.line(),
            answers=exchange.answers(),
        )
        if (fault := exchange.fault()) and ending != "interrupted":
            outcome.blame_the_probe(fault)
        elif watch.vanished_rank is not None and ending == "exited":
            outcome.blame_the_vanished_rank(watch.vanished_rank)
    if job.output == "discard" and not process.has_repeatable_input():
        outcome.explain_empty_input()
    return outcome


def _write_generated(target: Target, exchange: Exchange) -> str | None:
    if target.generated is None:
        return None
    path = Path(exchange.folder, SCRIPT_NAME)
    with scratch.explained("Cannot write to the scratch folder"):
        path.write_text(target.generated, encoding="utf-8")
    return str(path)


def _command(job: Job, generated_path: str | None) -> list[str]:
    command = [*job.target.command, *filter(None, [generated_path])]
    if job.settings.copies == 1:
        return command
    commands = job.rank_commands or [command] * job.settings.copies
    # Isolated, so that the probe does not start in it.
    return [sys.executable, "-I", str(Path(__file__).with_name("ranks.py")), RANK_VARIABLE, json.dumps(commands)]


def _variables(job: Job, exchange: Exchange) -> dict[str, str]:
    # The order of a set of strings can decide the order of allocations.
    seed = {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")} if job.settings.is_seeded else {}
    return {**seed, **job.environment, FOLDER_VARIABLE: exchange.folder}
