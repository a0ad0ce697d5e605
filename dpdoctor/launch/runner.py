"""Runs a target under the probe until it ends or has been seen enough."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from dpdoctor.errors import BadInput, DpdoctorError
from dpdoctor.launch.family import Family
from dpdoctor.launch.nvml import Nvml, Sampler
from dpdoctor.launch.synthetic import SCRIPT_NAME
from dpdoctor.launch.target import Target
from dpdoctor.launch.watch import Ending, Interrupts, Watch
from dpdoctor.record.cards import CardUsage
from dpdoctor.record.exchange import FOLDER_VARIABLE, RANK_VARIABLE, Exchange, Settings
from dpdoctor.record.proof import Answers
from dpdoctor.record.trace import Trace
from dpdoctor.record.writes import DivertedWrite, read_diverted, read_temporary

Output = Literal["inherit", "stderr", "discard"]

_SET_PARENT_DEATH_SIGNAL = 1


@dataclass(frozen=True)
class Job:
    target: Target
    settings: Settings
    environment: dict[str, str] = field(default_factory=dict)
    output: Output = "inherit"
    timeout: float | None = None
    # Where the copies of a script get different arguments.
    rank_commands: list[list[str]] | None = None


@dataclass
class Outcome:
    ending: Ending
    root_pid: int
    exit_status: int
    traces: list[Trace]
    diverted_writes: list[DivertedWrite]
    usage: dict[str, CardUsage]
    # Where a generated script was, now that it is gone.
    generated_path: str | None
    # The last line of the script's standard error, if that was hidden.
    last_words: str = ""
    answers: list[Answers] = field(default_factory=list)


def run(job: Job, nvml: Nvml | None, on_step: Callable[[int], object]) -> Outcome:
    with _run_folder(job.settings.copies) as exchange, Interrupts() as interrupts:
        command, generated_path = job.target.command, None
        try:
            exchange.create(job.settings)
            if job.target.generated is not None:
                generated_path = os.path.join(exchange.folder, SCRIPT_NAME)
                Path(generated_path).write_text(job.target.generated, encoding="utf-8")
                command = [*command, generated_path]
        except OSError as error:
            raise _no_scratch(error) from None
        if job.settings.copies > 1:
            commands = job.rank_commands or [command] * job.settings.copies
            # Isolated, so that the probe does not start in it.
            command = [
                sys.executable,
                "-I",
                str(Path(__file__).with_name("ranks.py")),
                RANK_VARIABLE,
                json.dumps(commands),
            ]
        with Sampler(nvml) if nvml else contextlib.nullcontext() as sampler:
            process = _start(command, job, exchange)
            family = Family(process.pid, exchange.folder)
            try:
                ending = Watch(process, family, exchange, sampler, on_step).until_over(job.timeout, interrupts)
            finally:
                family.end()
        return Outcome(
            ending, process.pid, process.wait(), exchange.traces(), read_diverted(exchange.scratch()),
            sampler.usage if sampler else {}, generated_path, _last_words(exchange), exchange.answers(),
        )  # fmt: skip


def _last_words(exchange: Exchange) -> str:
    with contextlib.suppress(OSError), open(exchange.hidden_errors, "rb") as errors:
        errors.seek(max(0, errors.seek(0, os.SEEK_END) - 2000))
        return errors.read().decode(errors="replace").strip().rpartition("\n")[2]
    return ""


def _no_scratch(error: OSError) -> DpdoctorError:
    return DpdoctorError(f"Cannot make a scratch folder: {error}.", "Set TMPDIR to a folder with free space.")


@contextlib.contextmanager
def _run_folder(copies: int) -> Iterator[Exchange]:
    try:
        exchange = Exchange(os.path.realpath(tempfile.mkdtemp(prefix="dpdoctor-")))
    except OSError as error:
        raise _no_scratch(error) from None
    try:
        yield exchange
    finally:
        # A stopped script never reaches the code that would remove its temporary files.
        temporary = [path for rank in range(copies) for path in read_temporary(exchange.scratch(rank))]
        for path in [*temporary, exchange.folder]:
            _remove(path)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        if os.path.islink(path) or not os.path.isdir(path):
            os.remove(path)
            return
        for parent, folders, _ in os.walk(path):
            for folder in (os.path.join(parent, name) for name in folders):
                if not os.path.islink(folder):
                    os.chmod(folder, 0o700)
    shutil.rmtree(path, ignore_errors=True)


def _start(command: list[str], job: Job, exchange: Exchange) -> subprocess.Popen[bytes]:
    boot = str(Path(__file__).with_name("boot"))
    search_path = os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, **job.environment, "PYTHONPATH": search_path, FOLDER_VARIABLE: exchange.folder}
    if job.settings.is_seeded:
        # The order of a set of strings can decide the order of allocations.
        environment.setdefault("PYTHONHASHSEED", "0")
    quiet = subprocess.DEVNULL if job.output == "discard" else None
    try:
        with open(exchange.hidden_errors, "wb") as hidden:
            return subprocess.Popen(
                command,
                env=environment,
                stdin=quiet,
                stdout=2 if job.output == "stderr" else quiet,
                stderr=hidden if quiet else None,
                preexec_fn=_die_with_us(),
            )
    except OSError as error:
        raise BadInput(f"Cannot start {command[0]}: {error.strerror}.") from None


def _die_with_us() -> Callable[[], None] | None:
    """Should dpdoctor be killed outright, the script must not train on unwatched."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
