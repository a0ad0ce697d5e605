"""The record of one inspected forward pass: what each replica received, did and returned."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from dpdoctor.record.basics import Shape, Site


@dataclass
class SplitTensor:
    """A tensor among the wrapper's arguments."""

    # Such as `args[0]` or `kwargs['mask']`.
    path: str
    shape: Shape
    # The size of the chunk that each replica got. They add up to less than the whole where rows were dropped.
    chunks: list[int] = field(default_factory=list)
    # The previous pass from this line was given the very same tensor.
    reused: bool = False


@dataclass
class WholeArgument:
    """An argument that scatter does not divide: an object that holds arrays, or a list."""

    path: str
    type: str
    # Of a list or tuple.
    length: int | None = None
    item_type: str | None = None
    # The arrays inside an object, by what follows its name, such as `.image`.
    arrays: dict[str, Shape] = field(default_factory=dict)
    # Every replica read just the first entries, one for each of its rows.
    read_from_start: bool = False


@dataclass
class ReplicaOutput:
    """What the replicas returned at one place among their outputs. The lists have one entry a replica."""

    path: str
    types: list[str]
    shapes: list[Shape | None]
    on_host: bool = False
    # Of lists and dicts, where they differ.
    lengths: list[int] = field(default_factory=list)
    # Of a mean: how many values each replica averaged, where they differ.
    counts: list[int] = field(default_factory=list)
    # The target that a classification loss left out of its counts.
    ignored_target: int | None = None


@dataclass
class SequenceLayer:
    """A recurrent or attention layer, and the input that it got in the first replica."""

    path: str
    type: str
    batch_first: bool
    steps: int
    batch: int


@dataclass
class CrossDeviceRef:
    """A tensor, module or device of another GPU that a replica used."""

    kind: Literal["attribute", "variable", "method", "module", "device"]
    name: str
    site: Site | None
    shape: Shape | None = None
    # The name of the method that the attribute holds.
    method: str | None = None


@dataclass
class PassFailure:
    phase: str
    type: str
    message: str
    site: Site | None
    # The replicas that failed, by their place.
    replicas: list[int] = field(default_factory=list)
    stray: CrossDeviceRef | None = None
    # The code that failed asks for `parameters()`.
    asked_for_parameters: bool = False


@dataclass
class ForwardPass:
    call: int
    site: Site | None
    wrapper: int | None = None
    # The wrapper's GPUs, and how many of them got a replica.
    gpus: int = 0
    replicas: int = 0
    dim: int = 0
    # The loader fetched from last, by its place in `Trace.loaders`.
    loader: int | None = None
    tensors: list[SplitTensor] = field(default_factory=list)
    whole: list[WholeArgument] = field(default_factory=list)
    keywords: list[str] = field(default_factory=list)
    # What the module's `forward` calls its positional arguments.
    parameter_names: list[str] = field(default_factory=list)
    # Replicas that were started with none of the positional arguments.
    empty_replicas: int = 0
    results: list[ReplicaOutput] = field(default_factory=list)
    sequence_layers: list[SequenceLayer] = field(default_factory=list)
    # A layer that normalises over the batch and gets one value a channel from each sample.
    needs_two_samples: str | None = None
    # The caller's autocast type, and a layer that computed in another.
    autocast: str | None = None
    float16_layer: str | None = None
    # Where a replica looped over its own parameters.
    parameters_site: Site | None = None
    # A part of the original that ran in a replica's place.
    stray: CrossDeviceRef | None = None
    failure: PassFailure | None = None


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
class ReplicaObservations:
    # The first passes of each kind, and the last that failed.
    passes: list[ForwardPass] = field(default_factory=list)
    lost_state: list[LostState] = field(default_factory=list)
    # Under `compare`: the backward pass of a loss that compares the samples of the batch with each other.
    compares_samples_at: Site | None = None
