"""Describes what the tracker noticed about the script's behaviour. The correctness rules read this."""

from __future__ import annotations

from dataclasses import dataclass, field, make_dataclass
from typing import TYPE_CHECKING, Literal, TypeVar

from dpdoctor.record.basics import Shape, Site, Stage
from dpdoctor.record.collectives import NcclEnvironment
from dpdoctor.record.skipping import Skipped
from dpdoctor.strategies.registry import STRATEGIES

T = TypeVar("T")

# The most samples on one GPU whose statistics are worth a finding.
FEW_SAMPLES = 8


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
class Unpickling:
    """A line that unpickled tensors. They land on the GPU that they were pickled from."""

    site: Site | None
    # The function of torch.distributed that did it, such as `all_gather_object`.
    collective: str | None


@dataclass
class LateVisibility:
    site: Site | None
    started_at: Site | None
    # CUDA_VISIBLE_DEVICES when CUDA started, and as the script left it.
    before: str | None
    after: str


# The one that is likeliest to set a peak comes first.
GpuUse = Literal["runs a model", "calls backward", "saves", "moves a tensor to the GPU"]


@dataclass
class GpuLine:
    """A statement that uses the GPU, and that the job has reached or may yet reach."""

    site: Site
    use: GpuUse
    ran: bool
    # The call that leads to it from code that ran, where it is in another function.
    called_at: Site | None = None


@dataclass
class KeptGraph:
    """A line that made a tensor whose autograd graph holds blocks from earlier steps."""

    site: Site
    # The ticks at which those blocks were allocated.
    blocks: list[int]


@dataclass
class Clearing:
    """A line that calls `zero_grad`."""

    site: Site | None
    sets_to_none: bool
    calls: int = 0
    # Those that came after a forward pass, and before its backward pass.
    late_calls: int = 0

    @property
    def is_late(self) -> bool:
        return 2 * self.late_calls > self.calls


@dataclass
class BatchNorms:
    """The BatchNorm layers of a wrapped module that trained on the statistics of one replica's samples."""

    wrapper: int
    replicas: int
    # The most samples that each saw, by its path.
    samples: dict[str, int] = field(default_factory=dict)


@dataclass
class BatchStatistic:
    """A variance over one replica's samples, or a contrastive loss with only those as its negatives."""

    wrapper: int
    replicas: int
    kind: Literal["variance", "negatives"]
    samples: int


if TYPE_CHECKING:
    _OfStrategies = object
else:
    _OfStrategies = make_dataclass(
        "_OfStrategies", [], bases=tuple(filter(None, (strategy.observations for strategy in STRATEGIES.values())))
    )


@dataclass
class Observations(_OfStrategies):
    """The fields below, and those of each strategy's own observations."""

    # Some span belonged to that stage, even if the record has not kept it.
    validation_seen: bool = False
    direct_uses: list[DirectUse] = field(default_factory=list)
    hidden_attributes: list[HiddenAttribute] = field(default_factory=list)
    key_mismatches: list[KeyMismatch] = field(default_factory=list)
    unpicklings: list[Unpickling] = field(default_factory=list)
    batch_norms: list[BatchNorms] = field(default_factory=list)
    batch_statistics: list[BatchStatistic] = field(default_factory=list)
    dropped_move: DroppedMove | None = None
    gpu_lines: list[GpuLine] = field(default_factory=list)
    kept_graphs: list[KeptGraph] = field(default_factory=list)
    clearings: list[Clearing] = field(default_factory=list)
    # The shape of the tensor whose `backward()` ended the script.
    backward_root: Shape | None = None
    late_visibility: LateVisibility | None = None
    # CUDA_VISIBLE_DEVICES as CUDA read it.
    visible_devices: str | None = None
    # The loaders that gave their last batch, by their places in `Trace.loaders`.
    finished_loaders: list[int] = field(default_factory=list)
    # What --shorten changed: only what `len` gave for a loader, or also where an epoch ended.
    shortened: Literal["length", "epoch"] | None = None
    # An out-of-memory error reached Python. Those that cuDNN catches do not.
    out_of_memory_raised: bool = False
    # The stage in which the last of them was raised.
    out_of_memory_stage: Stage | None = None
    # None unless the run was one that skips the middle of loops.
    skipped: Skipped | None = None
    nccl: NcclEnvironment = field(default_factory=NcclEnvironment)

    def of(self, part: type[T]) -> T:
        """Return these observations, typed as one strategy's part of them."""
        assert isinstance(self, part)
        return self
