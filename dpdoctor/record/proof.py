"""Describes what the codemods ask of a run, and what it answers. None of it is saved."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from dpdoctor.record.basics import Shape, Site
from dpdoctor.record.porting import PortConditions, PortFacts

# The builtin that a surveyed script passes its expressions through.
SURVEYOR = "_dpdoctor_saw"
# The builtin that both versions of a script pass a value through, to have it compared.
WITNESS = "_dpdoctor_witness"
# The builtin that a script calls at each statement and each side of a condition, to show what ran.
REACHED = "_dpdoctor_reached"


@dataclass(frozen=True)
class SmallerBatch:
    """A batch of `samples` in place of the script's, on the first `replicas` GPUs of each wrapper."""

    samples: int
    instead_of: int
    # What the script's batch is when a wrapper gets it.
    instead_of_rows: int
    replicas: int
    # The loaders' batches are cut. Otherwise the script's own option is lowered.
    has_loader: bool


@dataclass(frozen=True)
class ProofConditions:
    """How both versions of a script are run, so that their values can be compared."""

    # Give the first GPU some of the last one's rows, which shows any wrong weighting of the chunks.
    uneven: bool = False
    # No dropout, and BatchNorm on its running statistics: both depend on how the batch is split.
    alike_on_one_gpu: bool = False
    smaller: SmallerBatch | None = None
    # Keep only the gradients of the last backward pass before each optimizer step, and no losses.
    by_step: bool = False
    # Record what the script reads from tensors on the host too, and not the copies that bring them there.
    reads_on_host: bool = False


@dataclass
class Experiment:
    """A run of other text than is on disk."""

    # By real path.
    sources: dict[str, str] = field(default_factory=dict)
    # The same, with expressions passed through one of the builtins above. It runs in the source's place.
    marked: dict[str, str] = field(default_factory=dict)
    # If given, the run's values are recorded.
    conditions: ProofConditions | None = None
    # For a port to DDP: record what it depends on; or, with `conditions`, the values on these batches.
    watches_for_port: bool = False
    port: PortConditions | None = None


@dataclass
class Reduction:
    """One of the terms that a loss is the sum of."""

    # "targets" is a classification loss's mean, over the targets that it does not ignore.
    # "scaled-sum" is a sum divided by a Python number. "other" is whatever cannot be put together from chunks.
    kind: Literal["mean", "sum", "scaled-sum", "targets", "other"]
    ignored_target: int | None = None


@dataclass
class ValueInfo:
    """An expression's value, the first time that it was evaluated."""

    kind: Literal["tensor", "wrapper", "module", "callable", "library", "plain", "other"]
    # In full, of the value's class; of a function, its own.
    name: str
    shape: Shape | None = None
    # Of a tensor, or a wrapper's first. None is the host.
    device: int | None = None
    requires_grad: bool = False
    # Of each small tensor with a graph in the value, by its path.
    reductions: dict[str, list[Reduction]] = field(default_factory=dict)
    # Of a loss: its graph multiplies the model's results with each other.
    compares_samples: bool = False
    # A later value was of another kind or class.
    varies: bool = False
    # Of a torch criterion.
    reduction: str | None = None
    # Of a module: it has dropout or BatchNorm, whose results depend on how the batch is split.
    depends_on_split: bool = False
    # The user's code that a call runs; for a wrapper, its module's `forward`.
    code_at: Site | None = None
    # That code stores or reports something. Of a wrapper: it has hooks, or its own way to split or join.
    does_more: bool = False
    # Of a wrapper: the names of its attributes, of its modules', and of the objects that those hold.
    attributes: list[str] = field(default_factory=list)
    # Of None, a number or a short string: how it is written.
    literal: str = ""
    # Of a module: the same for each of its attributes, and "" for those that are something else.
    settings: dict[str, str] = field(default_factory=dict)
    # Of a module: those of its children that are torch's own criteria, by name.
    criteria: dict[str, ValueInfo] = field(default_factory=dict)

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]


@dataclass
class Digest:
    """Enough of a tensor to tell how far it lies from another."""

    label: str
    shape: Shape
    # The distance between two sketches estimates that between their tensors.
    sketch: list[float]
    not_finite: int = 0
    # It is a term of a loss that a patch asked to have compared.
    is_term: bool = False


@dataclass
class Values:
    losses: list[Digest] = field(default_factory=list)
    # After each backward pass, by the parameter's place.
    gradients: list[dict[int, Digest]] = field(default_factory=list)
    # Of the modules that the script itself calls.
    outputs: list[Digest] = field(default_factory=list)
    # What the script fetched from a GPU, to print it or to decide something; and what was witnessed.
    reads: list[Digest] = field(default_factory=list)
    # The coarsest floating type that a layer computed in.
    precision: Literal["float32", "float16", "bfloat16"] = "float32"
    backward_passes: int = 0
    met_dropout: bool = False
    met_batch_norm: bool = False
    met_uneven_chunks: bool = False


@dataclass
class Caller:
    """A line of the user's that was on some thread's stack when a function began."""

    site: Site
    # A wrapper's call was under way.
    in_wrapper: bool


@dataclass
class ModuleCall:
    """One call of a module, in a forward pass that built a graph."""

    # The class that defines its `forward`, as "module:name".
    kind: str
    # The place, in the same list, of the call that made this one.
    parent: int | None
    # Where that `forward` begins, if it is the user's.
    code_at: Site | None = None
    built_at: Site | None = None
    has_children: bool = False
    is_batch_norm: bool = False
    # It is a model of Transformers that has `gradient_checkpointing_enable`.
    checkpoints_itself: bool = False
    # It runs beneath a checkpoint already.
    is_recomputed: bool = False
    # How much more was allocated after the call than before it, and how much of that it returned.
    kept_bytes: int = 0
    output_bytes: int = 0
    # Why a second call would not do the same, in words that follow the class's name.
    obstacle: str | None = None


@dataclass
class Answers:
    """What one process found."""

    rank: int | None = None
    value_infos: dict[int, ValueInfo] = field(default_factory=dict)
    # Every file of the user's that was imported.
    files: list[str] = field(default_factory=list)
    read_stdin: bool = False
    # For each outermost module: its latest call, and then the calls beneath that.
    module_calls: dict[int, list[ModuleCall]] = field(default_factory=dict)
    values: Values = field(default_factory=Values)
    port_facts: PortFacts = field(default_factory=PortFacts)
    # The marks that ran, by number. The first of a function has that function's callers.
    reached: dict[int, list[Caller]] = field(default_factory=dict)
