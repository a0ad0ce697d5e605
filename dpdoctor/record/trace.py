"""Describes what one process of the script did, as the tracker saw it.

Devices are numbered as that process saw them. A tick orders the events of one process; it is not a time.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from dpdoctor.record.basics import InCell, Shape, Site, Stage
from dpdoctor.record.collectives import CollectiveLog
from dpdoctor.record.columns import columns_type, from_columns, to_columns
from dpdoctor.record.constraints import duration, within
from dpdoctor.record.encoding import CustomEncoded
from dpdoctor.record.light_steps import LightSteps
from dpdoctor.record.observations import Observations
from dpdoctor.record.work import Work
from dpdoctor.record.world import World


@dataclass(slots=True)
class Block:
    """One allocation, from when it is made to when it is freed."""

    device: int
    size: Annotated[int, within(ge=0)]
    requested: int
    born: int
    died: int | None
    phase: str
    step: int
    # The id of the `Call` or `DirectCall` that was under way, or whose output the phase was working on.
    call: int | None = None
    site: Site | None = None
    shape: Shape | None = None
    # What the block was seen to be, such as "parameter". Without one, its phase says what it is.
    role: str | None = None
    # It was filled by a copy from the host.
    uploaded: bool = False
    # The loss's graph keeps it for the backward pass.
    saved_by_loss: bool = False
    stage: Stage | None = None
    # It stands for what this many skipped batches would have kept.
    skipped_batches: int = 0
    # The number that a strategy gives the group of parameters that it belongs to, such as an FSDP unit.
    unit: int | None = None


class BlockList(list[Block], CustomEncoded):
    """A process's blocks, which are stored by column."""

    @classmethod
    def stored_type(cls) -> type:
        return columns_type(Block)

    @classmethod
    def from_stored(cls, stored: Any) -> BlockList:
        return cls(from_columns(Block, stored))

    def to_stored(self) -> Any:
        return to_columns(Block, self, plain=("device", "size", "requested", "born", "died", "step", "call"))


@dataclass
class Span:
    """A stretch of one phase. Spans follow each other without gaps or overlap."""

    phase: str
    # Steps count from 1; 0 is the set-up.
    step: int
    start: int = 0
    end: int = 0
    site: Site | None = None
    call: int | None = None
    # No stacks were taken and nothing was inspected, so the times are close to the script's own.
    timed: bool = False
    seconds: Annotated[float, duration()] = 0.0
    device_seconds: dict[int, Annotated[float, duration()]] = field(default_factory=dict)
    # Bytes that crossed a link, under the GPU at the far end from the wrapper's source device.
    moved_bytes: dict[int, int] = field(default_factory=dict)
    # What each GPU's ops cost. None where the backend does not see ops.
    work: dict[int, Work] | None = None
    # None in older files.
    stage: Stage | None = None
    # The first tensors that a fetch gave, or that a module was called with as this span began.
    batch: list[Shape] | None = None
    # The collectives that were issued in it, by their `index`.
    collectives: list[int] = field(default_factory=list)
    # How long it had lasted when the first of them was issued. Only real GPUs' clocks are read for this.
    seconds_before_collectives: Annotated[float, duration()] | None = None

    @property
    def fetched_a_batch(self) -> bool:
        return self.phase == "data" and self.batch is not None


@dataclass
class Layer:
    """A module with parameters or buffers of its own, and its work in one forward pass of the whole batch."""

    path: str
    type: str
    site: Site | None
    parameters: int
    parameter_bytes: int
    frozen_bytes: int = 0
    calls: int = 0
    flops: int = 0
    precision: Literal["float32", "tf32", "half"] = "float32"
    # Its place in the order in which layers first ran.
    order: int | None = None
    # Parameters and buffers: Python handles each one for each replica.
    tensors: int = 0
    buffer_bytes: int = 0
    weight_shape: tuple[int, ...] = ()
    # Another layer has the same parameter.
    tied: bool = False
    input_bytes: int = 0
    output_bytes: int = 0
    # Time steps × layers × directions of an RNN, which run one after another whatever the batch.
    cells: int = 0
    # One for each shape of convolution that it ran. cuDNN plans for each.
    convolutions: list[str] = field(default_factory=list)
    # The paths of the modules around it that were called, and so could be wrapped.
    called_within: list[str] = field(default_factory=list)
    # What it returned is what the wrapped module returned.
    gives_result: bool = False
    # The user's `for` or `while` that calls it again and again, as over time steps, and its calls in one replica.
    loop: Site | None = None
    looped_calls: int = 0


@dataclass
class Wrapper:
    id: int
    # The name of torch's class or function.
    kind: str
    site: Site | None
    module_type: str
    devices: list[int]
    output_device: int | None = None
    dim: int = 0
    calls: int = 0
    # Of the wrapped module's top level, where it has any: these are what a user can wrap instead.
    children: list[str] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)


@dataclass
class Transfer:
    """A tensor that was split among the replicas or joined from them."""

    # Where it sat among the arguments or outputs, such as `0` or `batch['image']`.
    path: str
    shape: Shape
    bytes: int
    # None is the host.
    device: int | None
    dim: int
    chunks: dict[int, int]
    requires_grad: bool = False
    # The rest is for outputs. `loss_ops` are the autograd nodes between this tensor and the loss.
    got_gradient: bool = False
    loss_ops: list[str] = field(default_factory=list)
    feeds_parameters: bool = False
    # How the loss joins its samples, where its last reduction says.
    loss_reduction: Literal["mean", "sum"] | None = None
    # Of a classification loss: the target that it leaves out, and whether it weighs the classes.
    ignored_target: int | None = None
    weighs_classes: bool = False
    # The ids of the calls of wrappers that were given this very tensor.
    passed_to: list[int] = field(default_factory=list)


@dataclass
class Call:
    """One forward pass of a wrapper."""

    id: int
    step: int
    site: Site | None
    with_gradients: bool
    cudnn_benchmark: bool = False
    wrapper: int | None = None
    devices: list[int] = field(default_factory=list)
    inputs: list[Transfer] = field(default_factory=list)
    outputs: list[Transfer] = field(default_factory=list)
    # The module's mode, as set by `train()` and `eval()`.
    training: bool | None = None
    # The user's lines that led to it, from `site` outwards.
    stack: list[Site] = field(default_factory=list)


@dataclass
class DirectCall:
    """Every call, by one route, of a module that no wrapper was replicating. Its spans have its line."""

    # From -2 downwards, so that no `Call` has the same.
    id: int
    module_type: str
    training: bool
    parameter_bytes: int
    trainable_bytes: int
    # Of its largest input.
    shape: Shape | None = None
    device: int | None = None
    # The devices of a replicating wrapper that was built around this module, or around one that holds it.
    wrapped_for: list[int] = field(default_factory=list)
    holds_wrapper: bool = False
    # It has convolutions or RNNs, whose workspaces grow with the batch.
    uses_cudnn: bool = False
    calls: int = 0
    # How many of the calls built a graph, and how many of those a backward pass went through.
    graphs: int = 0
    graphs_used: int = 0
    output_bytes: int = 0
    # The user's lines that led to it, from the innermost out.
    stack: list[Site] = field(default_factory=list)


@dataclass
class Optimizer:
    type: str
    site: Site | None
    step_site: Site | None = None
    steps: int = 0
    # The first two of the script's steps in which it stepped.
    first_updates: list[int] = field(default_factory=list)
    # In bytes, one for each parameter.
    parameter_sizes: list[int] = field(default_factory=list)
    state_bytes: int = 0
    # It shares its parameter groups with an optimizer that steps for it, as SAM does. None in older files.
    delegates: bool | None = None
    # What its parameters, gradients and state take on the host while the script uses a GPU, and the pinned part.
    host_bytes: int = 0
    pinned_bytes: int = 0


@dataclass
class Loader:
    """A DataLoader that the script fetched from, known by the line that fetches."""

    site: Site | None
    built_at: Site | None
    workers: int
    pin_memory: bool
    # None where the loader cannot tell, as with an iterable data set or a custom batch sampler.
    batch_size: int | None
    samples: int | None
    drop_last: bool


@dataclass
class Gpu:
    """A device that the process saw, and its allocator's counters."""

    index: int
    uuid: str | None
    name: str
    total_bytes: int
    capability: tuple[int, ...]
    peak_allocated_bytes: int = 0
    peak_reserved_bytes: int = 0
    reserved_bytes: int = 0
    # The first moment at which the blocks add up to the most.
    peak_tick: int | None = None
    # What the allocator was allowed, where that is known.
    limit_bytes: int | None = None
    # The peak with cudnn.benchmark's trial workspaces, which shrink when memory is short.
    benchmark_peak_bytes: int | None = None
    # Of a run that went on past its first steps by skipping.
    first_steps_peak_bytes: int | None = None
    # The peak came in a light step. `peak_tick` is then that of the highest peak that was recorded.
    peaked_in_light_step: bool = False
    # The predicted reserved peak if the host runs as far ahead of the GPU as it can, where that is higher.
    late_reserved_bytes: int | None = None
    # In a simulation, `benchmark_peak_bytes` is the bottom of a range, and this is its top.
    benchmark_top_bytes: int | None = None


@dataclass(frozen=True)
class Suspect:
    """Something of dpdoctor's that made the script raise an error, or may have."""

    # For programs: `Problem.cause`.
    cause: str
    # It stands in "The run ended at train.py:3, and NAME may be the cause."
    name: str
    # The evidence, and what to do.
    advice: str
    is_certain: bool = False


@dataclass
class ScriptError(InCell):
    type: str
    message: str
    file: str | None = None
    line: int | None = None
    traceback: str | None = None
    # The lines of the `assert`, or of the `if` around the `raise`, and whether a variable there held a float.
    deciding_lines: list[int] = field(default_factory=list)
    decided_by_a_float: bool = False
    # The line of dpdoctor's own that raised it by accident.
    own_fault: str | None = None
    suspect: Suspect | None = None


@dataclass
class OutOfMemory:
    device: int
    requested_bytes: int
    site: Site | None


GuessKind = Literal["shape", "branch", "number", "compile", "plan", "break", "kernel", "skipped"]
# The detail of one "kernel" guess, which has a sentence of its own in the report.
PLAIN_LAYERS = "Transformers' own layers ran in place of kernels from the Hub"


@dataclass
class Guess:
    """A place where the simulation went on without knowing."""

    kind: GuessKind
    detail: str
    site: Site | None
    count: int = 1
    # For a shape: the lengths that were guessed.
    lengths: list[int] = field(default_factory=list)
    # For a skipped kernel: it would have written counts, indices or a mask.
    wrote_integers: bool = False
    # For a selection: the rows that all its calls chose, those that they chose among, and the most that one call had.
    chosen: int = 0
    candidates: int = 0
    most_candidates: int = 0
    # By the bytes of a workspace that the shape decided: the least and the most that other shapes take.
    workspaces: dict[int, tuple[int, int]] = field(default_factory=dict)


@dataclass
class Context:
    """The first use of a GPU by a process, which gave it a CUDA context there."""

    device: int
    # Such as "synchronize()" or "a tensor".
    cause: str
    site: Site | None


@dataclass
class Trace:
    host: str
    pid: int
    python: str
    torch: str | None = None
    rank: int | None = None
    # "running" means that the process died between two saves.
    ending: Literal["running", "finished", "stopped"] = "running"
    saved_at: float = 0.0
    steps: int = 0
    error: ScriptError | None = None
    # The error ended the thread that was training, which leaves the exit status at 0.
    error_in_thread: bool = False
    out_of_memory: OutOfMemory | None = None
    # Why dpdoctor itself could not go on, such as an op that cannot be simulated.
    obstacle: ScriptError | None = None
    notes: list[str] = field(default_factory=list)
    # Under --fake-missing: folders that the script listed, and that were missing or held no data.
    empty_folders: list[str] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)
    observations: Observations = field(default_factory=Observations)
    gpus: list[Gpu] = field(default_factory=list)
    wrappers: list[Wrapper] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    direct_calls: list[DirectCall] = field(default_factory=list)
    # Of every module that was alive, on a GPU or not.
    parameter_bytes: int = 0
    trainable_bytes: int = 0
    # A model has an RNN or attention without `batch_first`, so its input's first dimension may be time.
    has_time_first_layers: bool = False
    # The packages, other than torch, that stood between the script and its training.
    frameworks: list[str] = field(default_factory=list)
    # The devices on which a rank had a CUDA context.
    contexts: list[int] = field(default_factory=list)
    # What opened them, where the backend sees that.
    context_causes: list[Context] = field(default_factory=list)
    loaders: list[Loader] = field(default_factory=list)
    # None in a process that started no process group, and in older files.
    collectives: CollectiveLog | None = None
    # None unless some of the job's ranks did not run.
    world: World | None = None
    # For `compare`: the samples that went through the model in each of the first steps.
    samples_by_step: dict[int, int] = field(default_factory=dict)
    # And the rows that all calls of wrapped models took together.
    wrapped_rows_by_step: dict[int, int] = field(default_factory=dict)
    # Where a rank could not really be given its GPU: each of `shifted_gpus` stands for the one that many places on
    # among them. With none listed, that is all of its devices.
    gpu_shift: int = 0
    shifted_gpus: list[int] = field(default_factory=list)
    # They have no calls, spans or blocks. None in a simulation, and in older files.
    light: LightSteps | None = None
    # A long run keeps its first steps, its last, and those in which a GPU peaked.
    calls: list[Call] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    blocks: BlockList = field(default_factory=BlockList)

    @property
    def hooked_steps(self) -> int:
        """Return the number of steps in which the tracker counted calls."""
        return self.steps - (len(self.light.steps) if self.light else 0)

    @property
    def all_calls(self) -> list[Call | DirectCall]:
        return [*self.calls, *self.direct_calls]
