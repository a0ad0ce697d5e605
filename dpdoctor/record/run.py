"""Describes a whole run: its figures and its findings. `docs/run-format.md` explains the keys."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Literal

from dpdoctor.record.basics import InCell, Shape, Site, Stage
from dpdoctor.record.calibration import Calibration
from dpdoctor.record.constraints import duration, within
from dpdoctor.record.limits import MAX_GPUS_IN_A_RUN
from dpdoctor.record.scaling import Scaling
from dpdoctor.record.skipping import Fallback
from dpdoctor.record.stand_ins import StandIn
from dpdoctor.record.trace import ScriptError, Trace
from dpdoctor.record.writes import DivertedWrite, GuardTier

FORMAT = 1

Backend = Literal["cuda", "simulated"]
Basis = Literal["measured", "predicted", "estimated"]
Kind = Literal["memory", "speed", "correctness"]
Severity = Literal["error", "warning", "note"]


@dataclass
class Script:
    argv: list[str]
    error: ScriptError | None = None
    ending: Literal["finished", "stopped", "failed", "interrupted", "timed-out", "hung", "obstructed"] = "finished"
    # For an arm of `compare` that ended with an error: what the unchanged script does, where its run tells.
    as_written: Literal["runs", "fails-alike"] | None = None


@dataclass
class RunOptions:
    """The options that shaped a run, and that `check` repeats when the run is its baseline."""

    # How many the script was offered, and whether that was asked for.
    gpus: int
    gpus_given: bool
    gpu_memory: list[int]
    # None lets the script finish.
    steps: int | None
    steps_given: bool
    # The simulated GPUs were given as much memory as the real ones had free.
    copied_free_memory: bool = False
    # The run went on past its first steps, by skipping the middle of loops.
    whole_job: bool = False
    ranks: int | None = None


@dataclass
class Setup:
    dpdoctor: str
    # The model and link behind every estimate; on real GPUs, the nearest in the table.
    gpu_model: str
    link: str
    # Why this backend ran, where the user left the choice open.
    reason: str | None = None
    write_guard: bool = True
    real_values: bool = False
    shorten: int | None = None
    ignored_rules: list[str] = field(default_factory=list)
    # The name of the real GPU, where it is not in the table and `gpu_model` stands in for it.
    unlisted_gpu: str | None = None
    # None in a file from before they were recorded.
    options: RunOptions | None = None
    # What `compare` changed the script to.
    strategy: str | None = None
    # The weakest tier of the write guard that any process ran under. None if it was off, or is not known.
    guard: GuardTier | None = None
    fake_missing: bool = False
    assume: list[str] = field(default_factory=list)
    # What --network gave, in Gb/s for each node.
    network: Annotated[float, within(gt=0)] | None = None
    # What --calibration gave.
    calibration: Calibration | None = None


@dataclass
class Problem(InCell):
    """Why a run gets no verdict. `docs/report.md` lists the causes."""

    cause: str
    headline: str
    details: list[str] = field(default_factory=list)
    file: str | None = None
    line: int | None = None


@dataclass
class Holding(InCell):
    """Blocks of one kind, from one line, that are alive at a GPU's peak."""

    category: str
    bytes: Annotated[int, within(ge=0)]
    file: str | None = None
    line: int | None = None
    blocks: int = 0
    # Of the largest block, where it is known.
    shape: Shape | None = None


@dataclass
class Device:
    index: int
    host: str
    name: str
    total_bytes: int
    peak_allocated_bytes: int
    peak_reserved_bytes: Annotated[int, within(ge=0)]
    uuid: str | None = None
    # Whether the job was given this GPU, used or not.
    in_job: bool = False
    limit_bytes: int | None = None
    nvml_peak_bytes: int | None = None
    context_bytes: int | None = None
    other_programs_bytes: int | None = None
    benchmark_peak_bytes: int | None = None
    # The top of the predicted range, where reserved memory depends on timing. `peak_reserved_bytes` is its bottom.
    late_reserved_bytes: int | None = None
    # After an out-of-memory error: the peak of the same run with no limit.
    needed_bytes: int | None = None
    peak_step: int | None = None
    peak_phase: str | None = None
    at_peak: list[Holding] = field(default_factory=list)
    # For each process that saw this GPU, by its place in `Run.processes`: the number it had there.
    seen_as: dict[int, int] = field(default_factory=dict)
    peak_stage: Stage | None = None
    # The allocated peak of each stage that ran. Empty in older files.
    stage_peaks: dict[Stage, Annotated[int, within(ge=0)]] = field(default_factory=dict)
    # The allocated peak of the steps that `Run.phases` describes.
    steady_step_bytes: Annotated[int, within(ge=0)] | None = None
    # After an out-of-memory error: those of the same run with no limit.
    needed_by_stage: dict[Stage, Annotated[int, within(ge=0)]] = field(default_factory=dict)
    # For the GPU of a rank that did not run: the place in `Run.devices` of the one whose figures it was given.
    same_as: Annotated[int, within(ge=0)] | None = None
    # For each process whose use of this GPU counts for absent ranks too: how many times it counts.
    repeats: dict[int, int] = field(default_factory=dict)
    # In a simulation, `benchmark_peak_bytes` is the bottom of a range, and this is its top.
    benchmark_top_bytes: int | None = None
    # How low and how high the allocated peak could be, where made-up values decided shapes that matter to it.
    peak_range_bytes: tuple[int, int] | None = None


@dataclass
class DevicePhase:
    # A place in `Run.devices`.
    device: int
    seconds: Annotated[float, duration()] | None
    bytes: int | None


@dataclass
class Phase:
    """One phase's share of a steady step."""

    name: str
    seconds: Annotated[float, duration()]
    bytes: int | None
    devices: list[DevicePhase] = field(default_factory=list)


@dataclass
class Communication:
    """What passes between GPUs in a steady step. The figures are means over the steps."""

    # Those that one rank issued to its process groups, and the bytes of their whole tensors.
    collectives: Annotated[float, within(ge=0, lt=1e9)] = 0.0
    bytes: Annotated[int, within(ge=0)] = 0
    # The rest is estimated, and None on real GPUs. No kernel runs on the GPU in the exposed part.
    seconds: Annotated[float, duration()] | None = None
    exposed_seconds: Annotated[float, duration()] | None = None
    link: str | None = None
    # Of each node, if the job has several.
    network_gbits: float | None = None


@dataclass
class Suggestion:
    """What a rule's codemod made of one finding, without the proof that `fix` gives."""

    # "unsafe" is a diff that may go wrong later in the run. "skipped" says nothing about whether there is a patch.
    status: Literal["unproved", "unsafe", "refused", "skipped"]
    # A unified diff against the files on disk, and what it does.
    diff: str | None = None
    summary: str | None = None
    # Why it is unsafe, or why there is no diff.
    reason: str | None = None


@dataclass
class Finding(InCell):
    rule: str
    kind: Kind
    severity: Severity
    basis: Basis
    file: str | None
    line: int | None
    message: str
    fix: str
    saves_bytes: int | None = None
    saves_seconds: float | None = None
    # The strategy that the fix ports the job to, such as "DDP".
    ports_to: str | None = None
    # None where the rule has no codemod, or it was not asked.
    patch: Suggestion | None = None

    def refuse_patch(self, reason: str, fix_is_harmful: bool) -> None:
        """Record why there is no patch. Drop the general fix if following it at this line would do harm."""
        self.patch = Suggestion("refused", reason=reason)
        if fix_is_harmful:
            self.fix = ""


@dataclass
class Outlook:
    """What remains once every finding's first fix is made."""

    peak_allocated_bytes: int
    imbalance: float | None


@dataclass
class Excerpt:
    """The statement that a line belongs to."""

    file: str
    line: int
    first_line: int
    text: str


@dataclass
class Notebook:
    """Where a notebook's cells lie in the Python text that ran in its place."""

    file: str
    # By each code cell's number: the line before its first.
    headings: dict[int, int]
    # The files that `%%writefile` wrote, each with the magic's line if one cell alone wrote it.
    written: dict[str, int | None] = field(default_factory=dict)


@dataclass
class Run:
    format: int
    backend: Backend
    script: Script
    setup: Setup
    steps: int = 0
    imbalance: float | None = None
    devices: Annotated[list[Device], within(max_length=MAX_GPUS_IN_A_RUN)] = field(default_factory=list)
    phases: list[Phase] = field(default_factory=list)
    # The low and the high end of an estimated step. None where it was measured, and in older files.
    step_range_seconds: tuple[Annotated[float, duration()], Annotated[float, duration()]] | None = None
    # The estimated speed-up over one GPU: its low and its high end.
    speed_up: Annotated[list[float], within(min_length=2, max_length=2)] | None = None
    # The estimated step on one GPU, if the batch would fit there. On one shared GPU only its ratio to the step holds.
    one_gpu_seconds: Annotated[float, duration()] | None = None
    # None without a steady training step, and in older files.
    scaling: Scaling | None = None
    findings: list[Finding] = field(default_factory=list)
    silenced: list[Finding] = field(default_factory=list)
    outlook: Outlook | None = None
    notes: list[str] = field(default_factory=list)
    diverted_writes: list[DivertedWrite] = field(default_factory=list)
    # Commands that the write guard did not run, or that failed while it refused their writes.
    refused_commands: list[str] = field(default_factory=list)
    # New files that were kept after the run.
    downloads: list[str] = field(default_factory=list)
    stand_ins: list[StandIn] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    # Those of every process, also of one that used no GPU.
    empty_folders: list[str] = field(default_factory=list)
    excerpts: list[Excerpt] = field(default_factory=list)
    notebook: Notebook | None = None
    processes: list[Trace] = field(default_factory=list)
    # These two are filled in for programs that read the file. dpdoctor works them out, which also serves older files.
    problem: Problem | None = None
    not_reached: list[str] = field(default_factory=list)
    # Calls to the Hugging Face Hub that the write guard did not send, each with its repository.
    held_uploads: list[str] = field(default_factory=list)
    communication: Communication | None = None

    @property
    def memory_basis(self) -> Basis:
        return "measured" if self.backend == "cuda" else "predicted"

    @property
    def shares_one_gpu(self) -> bool:
        """Return whether several devices are one physical GPU. Their times then say nothing about several GPUs."""
        gpus = [(device.host, device.uuid) for device in self.devices if device.uuid]
        return len(set(gpus)) < len(gpus)

    @property
    def step_seconds(self) -> float:
        return sum(phase.seconds for phase in self.phases)

    @property
    def busy_seconds(self) -> float:
        """Return the step without its wait for data, which varies from run to run."""
        return sum(phase.seconds for phase in self.phases if phase.name != "data")

    @property
    def highest_peak(self) -> int:
        return max((device.peak_allocated_bytes for device in self.devices), default=0)

    @property
    def ran_out_of_memory(self) -> bool:
        """Return whether an out-of-memory error ended the script. One that it caught does not count."""
        return self.script.error is not None and any(map(died_of_memory, self.processes))

    @property
    def met_out_of_memory(self) -> bool:
        """Return whether memory ran out, even if the script caught the error. Those that cuDNN catches do not count."""
        is_sure = self.backend == "simulated" or not self.steps
        return self.ran_out_of_memory or any(
            trace.out_of_memory and (is_sure or trace.observations.out_of_memory_raised) for trace in self.processes
        )

    def source_of(self, device: Device) -> Device:
        """Return the GPU whose processes gave this one's figures. That is itself, unless its rank did not run."""
        return device if device.same_as is None else self.devices[device.same_as]

    def excerpt(self, site: Site | None) -> Excerpt | None:
        return next((found for found in self.excerpts if (found.file, found.line) == site), None)


def died_of_memory(trace: Trace) -> bool:
    return trace.out_of_memory is not None and trace.error is not None and "out of memory" in trace.error.message
