"""Times each collective on its process group's own stream, and makes the script's streams wait for it where it does."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from dpdoctor.backends.collectives import CollectiveCall
from dpdoctor.backends.simulated.machine import in_backward, machine
from dpdoctor.backends.simulated.world.membership import membership
from dpdoctor.backends.tensors import size_of
from dpdoctor.hardware.links import Links
from dpdoctor.record.collectives import OF_FSDP, NcclEnvironment
from dpdoctor.record.work import Work

Wait = Callable[[], None]

# Below zero, so that none is a stream of the script's.
_stream_numbers = itertools.count(-1, -1)
# For the gradients that are being all-reduced during this backward pass.
_gradient_waits: list[Wait] = []


def nccl_links() -> Links:
    """Return the links as NCCL would find them now."""
    environment, world = NcclEnvironment.read(), membership.world
    return dataclasses.replace(
        machine.costs.links,
        ranks_per_node=world.ranks_per_node if world else environment.ranks_per_node,
        network_gbits=machine.settings.network,
        nccl_p2p_disabled=environment.p2p_disabled,
    )


class GroupStream:
    def __init__(self) -> None:
        self._number = next(_stream_numbers)
        self._nodes: int | None = None

    def run(self, call: CollectiveCall, device: int, is_held: bool) -> Wait | None:
        """Time a collective. Return what its `wait` must call, or None if the current stream has waited already."""
        links, clock, ranks = nccl_links(), machine.clock, call.group.size()
        size = max(sum(map(size_of, call.inputs)), sum(map(size_of, call.outputs)))
        if call.kind in ("gather", "scatter"):
            # Only the root has all the parts.
            size = ranks * size_of((call.inputs if call.kind == "gather" else call.outputs)[0])
        nodes = self._nodes_of(call.group, links)
        work = links.collective(call.kind, size, ranks, nodes)
        clock.launch(device, Work(ops=1), in_backward())
        end = clock.collective(device, self._number, work, links.overlaps(ranks, nodes))
        wait, entry = functools.partial(clock.follow, device, end), call.logged
        if entry and is_held and entry.purpose == "gradients":
            _gradient_waits.append(wait)
            return wait if entry.function else None
        # Join hands its work to DDP's reducer, whose wait in C++ would never return from one of ours.
        if entry and entry.function and not entry.blocks and entry.purpose in ("script", *OF_FSDP):
            return wait
        # This includes the functional collectives behind DTensor, whose wait is in C++ and nearly always comes at once.
        wait()
        return None

    def _nodes_of(self, group: Any, links: Links) -> int:
        if self._nodes is None:
            members = dist.distributed_c10d._world.pg_group_ranks.get(group) or range(group.size())
            self._nodes = len({rank // links.ranks_per_node for rank in members}) if links.ranks_per_node else 1
        return self._nodes


class AwaitedWork(dist.Work):
    """A collective with `async_op=True`. The stream that is current when the script waits for it is held back."""

    def __init__(self, work: Any, wait: Wait) -> None:
        super().__init__()
        self._work, self._wait = work, wait

    def wait(self, timeout: Any = None) -> bool:
        self._wait()
        return bool(self._work.wait())

    def is_completed(self) -> bool:
        # A script that polls goes on only once the collective is over.
        return self._work.is_completed() and self.wait()

    def result(self) -> Any:
        self._wait()
        return self._work.result()

    def get_future(self) -> Any:
        # The future's own wait is in C++. One that is made in a backward pass is for a communication hook.
        if in_backward():
            _gradient_waits.append(self._wait)
        else:
            self._wait()
        return self._work.get_future()


def then_wait_for_gradients(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    finally:
        # Reentrant checkpointing runs passes inside the pass.
        while _gradient_waits and not in_backward():
            _gradient_waits.pop()()
