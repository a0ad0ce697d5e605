"""Describes the results of `compare`, `fit`, `fix`, `plan` and `check`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Literal

from dpdoctor.errors import ExitCode, most_severe
from dpdoctor.record.basics import InCell
from dpdoctor.record.constraints import duration, within
from dpdoctor.record.run import Run
from dpdoctor.units import format_size

# In an `Attempt`, in a rule's place: the port to DDP.
PORT = "ddp-port"


@dataclass
class Arm:
    """The figures that set one strategy beside the others."""

    samples_per_step: int | None = None
    moved_bytes: int | None = None
    step_seconds: float | None = None
    # The fastest and the slowest steady step.
    step_spread: list[float] = field(default_factory=list)
    # Over one GPU: the low and the high end, which are equal where it was measured.
    speed_up: list[float] = field(default_factory=list)
    # The low and the high end of an estimated step.
    step_range_seconds: list[float] = field(default_factory=list)


@dataclass
class Comparison:
    format: int
    runs: Annotated[dict[str, Run], within(min_length=1)]
    arms: dict[str, Arm] = field(default_factory=dict)
    # The target strategy's highest peak with each further option, from a replay of its timeline.
    ddp_options: dict[str, int] = field(default_factory=dict)
    verdict: str | None = None
    port: list[str] = field(default_factory=list)
    # Why the arms cannot be compared, and what would help. Then there is no verdict.
    refusal: str | None = None

    @property
    def speed_is_measured(self) -> bool:
        return all(run.backend == "cuda" and not run.shares_one_gpu for run in self.runs.values())


@dataclass
class Trial:
    batch: int
    fits: bool
    peak_allocated_bytes: int
    # The script ran, but never with a batch this large.
    not_taken: bool = False
    # The data set was too small for this batch, so its samples were repeated.
    repeated_samples: bool = False

    @property
    def outcome(self) -> str:
        if self.not_taken:
            return "the script made no batch that large"
        outcome = f"fits, at {format_size(self.peak_allocated_bytes)}" if self.fits else "runs out of memory"
        return f"{outcome} (samples repeated)" if self.repeated_samples else outcome


@dataclass
class Fit:
    format: int
    # None if not even one sample per GPU fits, or the script failed.
    batch: int | None
    # At that batch; or else the run that failed.
    run: Run
    trials: list[Trial] = field(default_factory=list)
    # An estimate, for once the run's memory warnings are fixed.
    cured_batch: int | None = None
    # Memory hardly grows with the batch, so no limit was found.
    unbounded: bool = False


@dataclass
class Attempt(InCell):
    """What came of patching one finding. Its line is that in the files as the earlier patches left them."""

    rule: str
    file: str | None
    line: int | None
    outcome: Literal["proved", "unsafe", "unverified", "refused"]
    peak_before_bytes: int
    peak_after_bytes: int | None = None
    applied: bool = False
    summary: str | None = None
    # What the runs with real values showed.
    proof: str | None = None
    # Why it is not simply proved.
    reason: str | None = None
    patch: str | None = None
    # It was refused because the change breaks the script, so making it by hand would too.
    harmful: bool = False
    # Of a speed patch: how much shorter the step is in the patched script's profile.
    saves_seconds: float | None = None


@dataclass
class Repair:
    format: int
    before: Run
    after: Run
    # All that was applied, as a unified diff.
    patch: str
    attempts: list[Attempt] = field(default_factory=list)
    written: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    interrupted: bool = False
    # What starts the script once it is ported to DDP.
    command: list[str] = field(default_factory=list)


@dataclass
class SetUp:
    """A patch and a command with which the job fits, and the run that showed it."""

    # Such as "zero" or "bf16". Empty for the script as it stands.
    changes: list[str]
    patch: str
    command: list[str]
    run: Run
    # The changes with their settings, as the report names the set-up.
    title: str = ""
    # The estimated time for one batch of the script's, however many passes that now takes.
    step_seconds: Annotated[float, duration()] | None = None
    # What it changes about the training. Empty if it should compute the same.
    effects: list[str] = field(default_factory=list)
    # What was and was not proved about its values.
    proofs: list[str] = field(default_factory=list)


@dataclass
class Rejection:
    """A change that could not be written, or a set-up that was run and is not offered."""

    title: str
    reason: str


@dataclass
class Planning:
    format: int
    # The best first.
    plans: list[SetUp]
    # The script as it stands.
    before: Run
    # Its estimated time for one batch, had memory been enough.
    before_step_seconds: Annotated[float, duration()] | None = None
    rejected: list[Rejection] = field(default_factory=list)
    # Where nothing fits: how many or which GPUs would do, by estimate.
    shortfall: list[str] = field(default_factory=list)
    written: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    interrupted: bool = False

    @property
    def patch(self) -> str:
        return self.plans[0].patch if self.plans else ""

    @property
    def run(self) -> Run:
        """Return the best set-up's run, or else the script's own."""
        return self.plans[0].run if self.plans else self.before


# All that a run file can hold.
Saved = Run | Comparison | Fit | Repair | Planning


def runs_in(saved: Saved) -> dict[str, Run]:
    """Return the runs of a result, by their JSON paths."""
    if isinstance(saved, Comparison):
        return {f"$.runs.{name}": run for name, run in saved.runs.items()}
    if isinstance(saved, Repair):
        return {"$.before": saved.before, "$.after": saved.after}
    if isinstance(saved, Planning):
        return {"$.before": saved.before} | {f"$.plans[{n}].run": plan.run for n, plan in enumerate(saved.plans)}
    return {"$.run": saved.run} if isinstance(saved, Fit) else {"$": saved}


@dataclass(frozen=True)
class Violation:
    """One way in which a run failed the gate."""

    limit: str
    exit_code: ExitCode
    # The value beside the limit, and then what lies behind it.
    message: str
    cause: str = ""
    file: str | None = None
    line: int | None = None


@dataclass
class CheckResult:
    run: Run
    violations: list[Violation]
    # The limits that were held, in a few words each.
    passed: dict[str, str]

    @property
    def exit_code(self) -> ExitCode:
        return most_severe(violation.exit_code for violation in self.violations)
