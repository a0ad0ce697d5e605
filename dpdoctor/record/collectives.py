"""Describes the collectives that one rank issued, and where it was when the run was ended."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Annotated, Literal

from dpdoctor.record.basics import Shape, Site
from dpdoctor.record.constraints import within

CollectiveKind = Literal[
    "all_reduce", "reduce", "broadcast", "all_gather", "gather", "scatter", "reduce_scatter", "all_to_all",
    "barrier", "send", "recv", "new_group",
]  # fmt: skip
# After "script" come DDP's own: its constructor, its broadcast of buffers, the order of its buckets, the reduction of
# gradients, and the collectives of `Join`. The last two are FSDP's: it gathers parameters and reduces gradients.
Purpose = Literal["script", "setup", "buffers", "bucket-order", "gradients", "join", "unshard", "shard-gradients"]
# Code that issues collectives where the script shows none. "self.log" is Lightning's.
Issuer = Literal["SyncBatchNorm", "torchmetrics", "self.log"]
# "left" is by `destroy_process_group` or by exiting without an error. "stopped" is by dpdoctor.
RankState = Literal["running", "left", "stopped", "failed"]

POINT_TO_POINT = ("send", "recv")
OF_FSDP = ("unshard", "shard-gradients")
_REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter")


@dataclass
class NcclEnvironment:
    """What a process's environment says of the paths that its collectives take."""

    # LOCAL_WORLD_SIZE, which torchrun sets.
    ranks_per_node: Annotated[int, within(ge=1)] | None = None
    p2p_disabled: bool = False

    @classmethod
    def read(cls) -> NcclEnvironment:
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
        return cls((ranks.isdecimal() and int(ranks)) or None, os.environ.get("NCCL_P2P_DISABLE") == "1")


@dataclass
class Group:
    """A process group. The sends from one rank to another are matched by themselves, and so count as a group."""

    name: str
    # Global ranks.
    ranks: list[int]
    # How many collectives this rank has issued in it.
    issued: int = 0


@dataclass(slots=True)
class Collective:
    """One collective, or one send or receive."""

    # Among all that this rank issued, from 0.
    index: int
    # A place in `CollectiveLog.groups`.
    group: int
    # Within the group, from 1; `new_group` is 0. The ranks' collectives with one group and order meet each other.
    order: int
    kind: CollectiveKind
    # What the ranks must agree on. None where they need not, as in `all_to_all` or with sparse tensors.
    bytes: int | None = None
    # Of this rank's first tensor.
    shape: Shape | None = None
    # The global rank that is the root, or the other end of a send or a receive.
    peer: int | None = None
    # The reduction, such as "SUM".
    op: str | None = None
    # The function of torch.distributed that was called, such as "all_gather_object". None for a call from C++.
    function: str | None = None
    purpose: Purpose = "script"
    # The rank's later work waits for it. False with `async_op=True`, for `isend` and `irecv`, and in another thread.
    blocks: bool = True
    step: int = 0
    site: Site | None = None
    # The rank's latest call of a DDP wrapper was in eval mode or without gradients.
    evaluating: bool = False
    # How many the rank had begun.
    backward_passes: int = 0
    # The test of an `if` around the script's call that names the rank, such as "rank == 0".
    condition: str | None = None
    issuer: Issuer | None = None

    @property
    def signature(self) -> tuple[object, ...]:
        """Return what must be equal in the collectives that meet."""
        if self.kind in POINT_TO_POINT:
            return (self.bytes,)
        return self.kind, self.bytes, self.peer, self.shape.dtype if self.shape and self.kind in _REDUCTIONS else None


@dataclass
class Loop:
    """One pass over a loader, or over a range in a loop that trains."""

    site: Site | None
    # Among the rank's loops at this line, from 1.
    number: int
    # The loader's length, or less where the loop's source sets a limit. None for a stream.
    batches: int | None
    fetched: int = 0
    ran_out: bool = False
    # It is a `for` statement of the user's with no other way out.
    runs_to_its_end: bool = False
    # For each of the first batches, whether a collective was issued before the next was fetched.
    communicated: list[bool] = field(default_factory=list)
    # Of the latest of those collectives, as a place in `CollectiveLog.groups`.
    group: int | None = None
    # It makes backward passes, and it is inside `Join`.
    trains: bool = False
    joins: bool = False


@dataclass
class OwnExit:
    """A way out of a loop around a backward pass, which each rank decides by itself."""

    cause: Literal["clock", "rank"]
    # The test that decides it, and its line.
    test: str
    site: Site
    backward: Site
    # No other loop lies between it and the backward pass.
    is_innermost: bool


@dataclass
class Frame:
    function: str
    # The user's line; or else a library's, as "torch/_tensor.py:631".
    site: Site | None = None
    library_line: str | None = None


@dataclass
class CollectiveLog:
    pid: int
    # None until `init_process_group` has met the other ranks.
    rank: int | None = None
    # Equal in the ranks of one world. A script may start several, one after another.
    job: str | None = None
    state: RankState = "running"
    left_at: Site | None = None
    groups: list[Group] = field(default_factory=list)
    # A long run keeps its first and its last.
    collectives: list[Collective] = field(default_factory=list)
    # The first and the last.
    loops: list[Loop] = field(default_factory=list)
    own_exits: list[OwnExit] = field(default_factory=list)
    # It has called `recv` with no source, which gloo allows.
    receives_from_any: bool = False
    # The index of the one that the host is blocked in. Only a simulation knows.
    waiting_for: int | None = None
    # The training thread's stack, the innermost frame first, if the run hung or ran out of time.
    stack: list[Frame] = field(default_factory=list)

    @property
    def issued(self) -> int:
        return self.collectives[-1].index + 1 if self.collectives else 0
