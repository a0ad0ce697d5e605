"""What the probe noticed about how a script uses its wrappers. The correctness rules read this."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from dpdoctor.record.basics import Shape, Site
from dpdoctor.strategies.dp.record import Pass


@dataclass
class LostState:
    """An attribute that replicas rebound, and whose old value was then used."""

    wrapper: int | None
    # From the wrapped module, such as `encoder.penalty`.
    path: str
    site: Site | None
    # None where it is the next forward pass that reads it.
    read_at: Site | None
    is_buffer: bool
    # In words, such as "0.0" or "a tensor of 8 × 64".
    old: str
    new: str


@dataclass
class DirectUse:
    """Training that ran a wrapped module, or parts of it, without its wrapper."""

    wrapper: int
    site: Site | None
    steps: int = 0
    # Of the first input, where it is a tensor.
    shape: Shape | None = None
    # The script took the module out of its wrapper, as opposed to keeping its own name for it.
    through_wrapper: bool = False


@dataclass
class HiddenAttribute:
    """An attribute of a wrapped module that the script looked for, or set, on the wrapper."""

    wrapper_type: str
    module_type: str
    name: str
    site: Site | None
    is_method: bool = False
    assigned: bool = False


@dataclass
class KeyMismatch:
    """A state dict whose keys differ from the module's by `module.`."""

    site: Site | None
    keys: int
    mismatched: int
    given: str
    wanted: str
    raised: bool


@dataclass
class DroppedMove:
    """The copy that `tensor.cuda()` made was thrown away, and the tensor took part in the script's error."""

    site: Site | None
    shape: Shape


@dataclass
class LateVisibility:
    site: Site | None
    started_at: Site | None
    # CUDA_VISIBLE_DEVICES when CUDA started, and as the script left it.
    before: str | None
    after: str


@dataclass
class Feed:
    """The batches of one loader that a DistributedDataParallel rank trained on."""

    # A place in `Trace.loaders`.
    loader: int
    sampler: str
    # Checksums of the first few, by their place among the rank's training passes.
    checksums: dict[int, int] = field(default_factory=dict)
    # Epochs that a shuffling DistributedSampler began with the seed of the epoch before.
    repeated_epochs: int = 0


@dataclass
class Observations:
    # A forward pass in eval mode or without gradients that was no part of a training step.
    validation_seen: bool = False
    # The first passes of each kind, and the last that failed.
    passes: list[Pass] = field(default_factory=list)
    lost_state: list[LostState] = field(default_factory=list)
    direct_uses: list[DirectUse] = field(default_factory=list)
    hidden_attributes: list[HiddenAttribute] = field(default_factory=list)
    key_mismatches: list[KeyMismatch] = field(default_factory=list)
    dropped_move: DroppedMove | None = None
    # The shape of the tensor whose `backward()` ended the script.
    backward_root: Shape | None = None
    late_visibility: LateVisibility | None = None
    feeds: list[Feed] = field(default_factory=list)
    # The loaders that gave their last batch, by their places in `Trace.loaders`.
    finished_loaders: list[int] = field(default_factory=list)
    # What --shorten changed: only what `len` gave for a loader, or also where an epoch ended.
    shortened: Literal["length", "epoch"] | None = None
    # An out-of-memory error reached Python. Those that cuDNN catches do not.
    out_of_memory_raised: bool = False
