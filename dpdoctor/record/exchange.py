"""Manages the folder through which the launcher and the script's processes talk."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from dpdoctor.errors import DpdoctorError
from dpdoctor.record.assumptions import Assumption
from dpdoctor.record.calibration import Calibration
from dpdoctor.record.collectives import CollectiveLog
from dpdoctor.record.encoding import to_json, write_whole
from dpdoctor.record.proof import Answers, Experiment
from dpdoctor.record.run import Backend
from dpdoctor.record.skipping import Skip
from dpdoctor.record.stand_ins import StandIn
from dpdoctor.record.trace import Trace
from dpdoctor.record.writes import GuardTier
from dpdoctor.strategies.base import Conversion

# Names the folder, and marks every process that belongs to the run.
FOLDER_VARIABLE = "DPDOCTOR_RUN"
# Set in the copies of a script that `compare` starts. Not RANK, which frameworks would act on.
RANK_VARIABLE = "DPDOCTOR_RANK"

MAKE_ROOM = "Set TMPDIR to a folder with free space."
_MAX_FAULT_BYTES = 1000

_FileKind = Literal["status", "trace", "answers", "stand_ins", "collectives", "notebook"]


@dataclass(frozen=True)
class Repetition:
    """Asks that the data set of this many `samples` be repeated to fill `batches`, where it is too small."""

    samples: int
    batches: int

    def applies_to(self, samples: int | None, batch_size: int | None) -> bool:
        # Two full batches, since the optimizer's state is in the peak only from the second step on.
        return samples == self.samples and batch_size is not None and self.samples < 2 * batch_size


@dataclass
class Settings:
    """What the tracker is asked to do."""

    backend: Backend
    gpu_model: str
    link: str
    # None lets the script finish.
    steps: int | None
    # Go on past `steps` until each optimizer has stepped twice, and skipping has reached the rest of the job.
    wait_for_optimizers: bool = False
    # What may be skipped. None leaves the script's loops alone.
    skips: tuple[Skip, ...] | None = None
    # How many batches each search for the largest reads, in their order. Further searches have a time budget.
    searches: tuple[int, ...] = ()
    write_guard: bool = True
    # The tier of the write guard that the launcher has found to work, and why no stronger one does.
    guard: GuardTier | None = None
    guard_reason: str = ""
    # The folders that the guard leaves real, each under the variable that names it.
    compiler_caches: dict[str, str] = field(default_factory=dict)
    # Every loader ends after this many batches.
    shorten: int | None = None
    repetition: Repetition | None = None
    # One limit for every GPU, or one for each.
    limits: list[int] = field(default_factory=list)
    # Files under these count as the user's even inside site-packages.
    user_paths: list[str] = field(default_factory=list)
    # The name of the real GPU, where it is not in the table and `gpu_model` stands in for it.
    unlisted_gpu: str | None = None
    # Stand in for weights, data and packages that are absent.
    fake_missing: bool = False
    assumptions: list[Assumption] = field(default_factory=list)
    conversion: Conversion | None = None
    experiment: Experiment | None = None
    launcher_pid: int = field(default_factory=os.getpid)
    # Of each node, in Gb/s.
    network: float | None = None
    calibration: Calibration | None = None
    # The rest is for simulated GPUs only.
    gpus: int = 0
    gpus_are_fixed: bool = False
    visible_at_launch: str | None = None
    unlimited: bool = False
    real_values: bool = False
    # The size that the script is told its world has, and the most processes that the host has memory for.
    ranks: int | None = None
    max_processes: int | None = None

    @property
    def is_seeded(self) -> bool:
        """Return whether to seed the run. Runs that are predicted, or compared with each other, must repeat."""
        return self.backend == "simulated" or self.conversion is not None or self.experiment is not None

    @property
    def copies(self) -> int:
        return self.conversion.copies if self.conversion else 1


@dataclass
class Status:
    pid: int
    steps: int
    is_rank: bool
    state: Literal["running", "finished", "stopped"]
    has_failed: bool


@dataclass
class NotebookLog:
    """What a notebook's magics did."""

    notes: list[str] = field(default_factory=list)
    # As in `Notebook`, by absolute path.
    written: dict[str, int | None] = field(default_factory=dict)


class Exchange:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.tracker_files = os.path.join(folder, "tracker")
        self.stand_in_files = os.path.join(self.tracker_files, "stand-ins")
        self.rendezvous = os.path.join(self.tracker_files, "rendezvous")
        # Where the kernel enforces the write guard, no process of the run can write to this file.
        self.read_only_file = os.path.join(folder, "read-only")
        self.notebook_code = os.path.join(self.tracker_files, "notebook.py")
        self._settings = os.path.join(self.tracker_files, "settings.pickle")
        self._fault = os.path.join(self.tracker_files, "fault")
        self._stacks_wanted = os.path.join(self.tracker_files, "stacks-wanted")

    def scratch(self, rank: int = 0) -> str:
        """Return the folder for a rank's writes. Copies of a script do not know of each other, so each has its own."""
        return os.path.join(self.folder, f"writes-{rank}")

    def temp_folder(self, rank: int = 0) -> str:
        """Return the script's TMPDIR where its writes are diverted. The name is short, as a socket's path must be."""
        return os.path.join(self.folder, f"t{rank}")

    def create(self, settings: Settings) -> None:
        os.makedirs(self.stand_in_files)
        for rank in range(settings.copies):
            os.mkdir(self.scratch(rank))
        # Pickled, so that the script's process needs no decoder. Its Python may be older than ours.
        with open(self._settings, "wb") as file:
            pickle.dump(settings, file, protocol=5)
        write_whole(self.read_only_file, "")
        # Its space is taken now, so that it can report a full disk.
        write_whole(self._fault, " " * _MAX_FAULT_BYTES)

    def settings(self) -> Settings:
        with self._still_there(), open(self._settings, "rb") as file:
            settings: Settings = pickle.load(file)
        return settings

    def write_status(self, status: Status) -> None:
        self._write(f"{status.pid}.status", status)

    def write_trace(self, trace: Trace) -> None:
        self._write(f"{trace.pid}.trace", trace)

    def write_answers(self, pid: int, answers: Answers) -> None:
        self._write(f"{pid}.answers", answers)

    def write_stand_ins(self, pid: int, stand_ins: list[StandIn]) -> None:
        self._write(f"{pid}.stand_ins", stand_ins)

    def write_collectives(self, log: CollectiveLog) -> None:
        self._write(f"{log.pid}.collectives", log)

    def ask_for_stacks(self) -> None:
        write_whole(self._stacks_wanted, "")

    def are_stacks_wanted(self) -> bool:
        return os.path.exists(self._stacks_wanted)

    def write_notebook_log(self, log: NotebookLog) -> None:
        self._write(f"{os.getpid()}.notebook", log)

    def write_fault(self, text: str) -> None:
        """Write why the tracker cannot go on, which ends the run. Only the first reason is kept."""
        # Not `os.open`: the fault may be the write guard's.
        import posix

        descriptor = posix.open(self._fault, os.O_RDWR)
        try:
            if os.pread(descriptor, 1, 0) == b" ":
                os.pwrite(descriptor, text.encode(errors="replace")[:_MAX_FAULT_BYTES], 0)
        finally:
            os.close(descriptor)

    def fault(self) -> str:
        with self._still_there(), open(self._fault, encoding="utf-8", errors="replace") as file:
            return file.read().strip()

    def read_all(self, kind: _FileKind) -> list[Any]:
        """Return the JSON value of each process's file of this kind, for the launcher to decode."""
        with self._still_there():
            return [self._read(name) for name in self._names(kind)]

    def times_written(self, kind: _FileKind) -> list[int]:
        with self._still_there():
            return [os.stat(os.path.join(self.tracker_files, name)).st_mtime_ns for name in self._names(kind)]

    def _names(self, kind: _FileKind) -> list[str]:
        return sorted(name for name in os.listdir(self.tracker_files) if name.endswith(f".{kind}"))

    def _write(self, name: str, record: object) -> None:
        write_whole(os.path.join(self.tracker_files, name), to_json(record))

    def _read(self, name: str) -> Any:
        with open(os.path.join(self.tracker_files, name), encoding="utf-8") as file:
            return json.load(file)

    @contextlib.contextmanager
    def _still_there(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise DpdoctorError(
                f"The scratch folder {self.folder} was removed during the run.",
                "Set TMPDIR to a folder that nothing else clears.",
            ) from None


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def check_torch(version: str, backend: Backend) -> None:
    """Raise if torch is too old. The launcher checks where it can, and the tracker checks the script's own torch."""
    release = release_of(version)
    if backend == "cuda" and release < (2, 4):
        raise DpdoctorError(f"torch {version} is too old to measure.", "Install torch 2.4 or later.")
    if backend == "simulated" and release < (2, 10):
        raise DpdoctorError(
            f"torch {version} is too old to simulate GPUs.",
            "Install torch 2.10 or later, or measure on real GPUs with --backend cuda.",
        )
