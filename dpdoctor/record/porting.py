"""Describes what a run shows of a script that is to be ported to DDP. None of it is saved."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from dpdoctor.record.basics import Site

# The user's lines that led to an event, from the innermost out.
Stack = list[Site]
# The proof runs this many ranks, and the script on as many GPUs.
PROOF_RANKS = 2


@dataclass
class LoaderUse:
    """A line that iterates over a DataLoader."""

    stack: Stack
    # For each line of the stack: how its function can refer to the loader, such as `self.loaders['train']`.
    names: list[list[str]]
    # It has a batch sampler with a length, over a data set with indices.
    has_batches: bool
    batch_size: int | None
    fetches: int = 0
    # The fetches that a backward pass followed.
    trained_on: int = 0

    @property
    def trains(self) -> bool:
        return self.trained_on > 1 and 2 * self.trained_on >= self.fetches


@dataclass
class BackwardPass:
    """A line that starts a backward pass, as it first ran."""

    stack: Stack
    # Of its terms: "mean", "sum", "scaled-sum", "targets" or "other".
    reductions: list[str]
    # The loss is made of the numbers that the replicas returned.
    in_replicas: bool
    compares_samples: bool
    # A cross entropy weighs its classes, or has a target to ignore.
    counts_targets: bool
    # The shape of each tensor that the line's function can refer to, and which of them have a graph.
    tensors: dict[str, list[int]]
    with_graph: list[str]
    modules: list[str]
    classification_losses: list[str]
    # The samples in the loader's batch, or else the rows that the wrapper took.
    samples: int
    # The variables and settings that hold the batch size of the loader.
    batch_sizes: list[str]
    # The modules and parameters that hold what it trains outside the wrappers. None if some of that has no name.
    unwrapped: list[str] | None


@dataclass
class WrapperUse:
    stack: Stack
    devices: list[int]
    # The lines that called it with gradients.
    calls: list[Stack] = field(default_factory=list)
    has_unused_parameters: bool = False
    # It has buffers, and was called several times before one backward pass.
    reuses_buffers: bool = False
    # Its trained parameters or their types changed after it was built.
    changes: bool = False
    trained_in_eval_mode: bool = False
    # The sizes of an input, other than the batch's, changed between calls.
    shapes_vary: bool = False


@dataclass
class FileUse:
    stack: Stack
    kind: Literal["write", "folder", "read-back"]
    before_training: bool


@dataclass
class PortFacts:
    # The first use of CUDA, after which CUDA_VISIBLE_DEVICES has no effect, and the lines that set it before that.
    cuda_start: Stack = field(default_factory=list)
    visibility: list[Stack] = field(default_factory=list)
    wrappers: list[WrapperUse] = field(default_factory=list)
    loaders: list[LoaderUse] = field(default_factory=list)
    backward_passes: list[BackwardPass] = field(default_factory=list)
    optimizer_steps: list[Stack] = field(default_factory=list)
    # The most backward passes that came before one step.
    accumulation: int = 1
    optimizer_on_host: bool = False
    files: list[FileUse] = field(default_factory=list)
    # Lines that give `to` a GPU's number.
    numbered_moves: list[Site] = field(default_factory=list)


@dataclass(frozen=True)
class PortConditions:
    """The batches that a script and its port are compared on."""

    # In each epoch.
    batches: int
    # The samples that each batch is cut to, in turn. With none, they stay whole.
    sizes: tuple[int, ...]
    # Half precision rounds so coarsely that a small error would pass for rounding, or the other way round.
    keeps_autocast: bool = False
