"""Logs each collective that a rank issues: the script's own, and those of DDP's C++ reducer."""

from __future__ import annotations

import ast
import dataclasses
import os
import re
import secrets
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from dpdoctor.backends.collectives import CollectiveCall
from dpdoctor.compat import frames
from dpdoctor.compat.patch import wrap
from dpdoctor.record.basics import Site
from dpdoctor.record.collectives import (
    OF_FSDP,
    POINT_TO_POINT,
    Collective,
    CollectiveLog,
    Group,
    Issuer,
    NcclEnvironment,
    Purpose,
    RankState,
)
from dpdoctor.tracker.log_publisher import LogPublisher
from dpdoctor.tracker.rank_agreement import agree_on_last_step
from dpdoctor.tracker.session import Session
from dpdoctor.tracker.stack import source
from dpdoctor.tracker.watchers.backward import BackwardListeners
from dpdoctor.tracker.watchers.base import Watcher

# The log keeps this many of the first and of the last. A real GPU's queue holds about a thousand kernels, so a host
# cannot run further ahead of a collective that is stuck.
_FIRST, _LAST = 400, 1100
_DROPPED_AT_ONCE = 100
# Messages with different tags may pass each other. A script that takes its step as the tag must not grow the log.
_TAGS = 64

_ASYNCHRONOUS = ("isend", "irecv", "batch_isend_irecv")
_C10D = "torch.distributed.distributed_c10d"
_DDP = "torch.nn.parallel.distributed"
_JOIN = "torch.distributed.algorithms.join"
# As in `rank == 0`, `is_main_process` and `trainer.is_global_zero`.
_NAMES_A_RANK = re.compile(r"(\b|_)(rank|master|main_process|is_main|process_index|process_zero|global_zero)\b", re.I)
_FOR_ONE_RANK = re.compile(r"(rank_zero_only|on_(local_)?main_process|master_only)$")
# By the innermost of DDP's methods on the stack that is listed here.
_PURPOSES: dict[str, Purpose] = {
    "__init__": "setup",
    "_sync_module_buffers": "buffers",
    "_check_global_requires_backward_grad_sync": "join",
    "_find_common_rank": "join",
    "_pre_forward": "bucket-order",
}
_FSDP = "torch.distributed.fsdp."
_FSDP_PURPOSES: dict[str, Purpose] = {
    "unshard": "unshard",
    # FSDP1 compares the ranks' orders just before it gathers.
    "_check_order": "unshard",
    "_post_backward_hook": "shard-gradients",
    "post_backward": "shard-gradients",
}
# By the end of a module's name. The innermost on the stack counts.
_ISSUERS: dict[str, Issuer] = {
    "torch.nn.modules._functions": "SyncBatchNorm",
    "torchmetrics.metric": "torchmetrics",
    ".logger_connector.result": "self.log",
}


class Collectives(Watcher):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        # Told of each collective once its call has returned, in the thread that issued it. They must keep no tensor.
        self.listeners: list[Callable[[Collective, CollectiveCall], None]] = []
        # DDP's hooks set it in each forward pass.
        self.evaluating = False
        self._log = CollectiveLog(os.getpid())
        self._places: dict[str, int] = {}
        self._count = self._worlds = self._backward_passes = 0
        # How many of the first collectives the log keeps, once light steps have begun.
        self._first: int | None = None
        self._conditions: dict[tuple[Site, ...], str | None] = {}
        self._lock = threading.Lock()
        self._publisher: LogPublisher | None = None

    def initializing(self) -> None:
        """Begin a new log, since a new world numbers its groups anew."""
        self._log = self._session.trace.collectives = CollectiveLog(os.getpid())
        self._places, self._count, self._first = {}, 0, None
        self._worlds += 1
        if self._worlds == 1:
            self._session.backend.watch_collectives(self)
            self._session.agree_on_last_step = agree_on_last_step
            self._session.exit_handler.before_finishing.append(self.finishing)
            os.register_at_fork(after_in_child=self._after_fork)
        if self._publisher is None:
            self._publisher = LogPublisher(self._session, self._snapshot, self._progress)
            self._publisher.start()
        self._session.exit_handler.announce()

    def making_group(self, rank: int, ranks: list[int], store: Any, name: str) -> None:
        if not dist.is_initialized():
            # The first rank to ask names the job.
            job = store.compare_set("dpdoctor/job", "", secrets.token_hex(8)).decode()
            self._log.rank, self._log.job = rank, f"{job}-{self._worlds}"
        elif self._log.rank in ranks:
            entry = Collective(0, self._place_of(name, ranks), 0, "new_group", function="new_group")
            self._append(entry)

    def leaving(self) -> None:
        # While an error unwinds the script, that error is the cause of what follows.
        if sys.exc_info()[1] is None:
            self._log.left_at = frames.user_site()
            self._end_as("left")

    def finishing(self) -> None:
        trace = self._session.trace
        self._end_as("stopped" if trace.ending == "stopped" else "failed" if trace.error else "left")

    def read_environment(self) -> None:
        self._session.trace.observations.nccl = NcclEnvironment.read()

    def backward_began(self, roots: Any) -> None:
        self._backward_passes += 1

    def issuing(self, call: CollectiveCall) -> None:
        members = dist.distributed_c10d._world.pg_group_ranks.get(call.group)
        if members is None or self._log.rank is None:
            return
        entry, name, ranks = call.describe(), call.group.group_name, list(members)
        entry.peer = None if call.peer is None else ranks[call.peer]
        entry.op = None if call.op is None else getattr(call.op, "op", call.op).name
        if call.kind in POINT_TO_POINT:
            ends = [self._log.rank, entry.peer] if call.kind == "send" else [entry.peer, self._log.rank]
            name = f"{name}: {ends[0]} to {ends[1]}, tag {call.tag % _TAGS}"
            ranks = [rank for rank in ends if rank is not None]
            self._log.receives_from_any |= entry.peer is None
        _note_caller(entry, sys._getframe())
        entry.blocks &= self._is_training_thread()
        entry.group = self._place_of(name, ranks)
        call.logged = self._append(entry)

    def issued(self, call: CollectiveCall) -> None:
        if call.logged is not None:
            for listen in self.listeners:
                listen(call.logged, call)

    def waiting(self, call: CollectiveCall | None) -> None:
        if self._is_training_thread():
            self._log.waiting_for = call.logged.index if call and call.logged else None

    def lost_peer(self) -> None:
        self._session.save_now()

    def _after_fork(self) -> None:
        """Forget the parent's log. A loader's worker is no rank, and its exit must not pass for the rank's."""
        self._log, self._lock = CollectiveLog(os.getpid()), threading.Lock()
        self._publisher = self._session.trace.collectives = None

    def _is_training_thread(self) -> bool:
        # On real GPUs the backward pass has threads of its own.
        return threading.get_ident() == self._session.driver_thread or torch._C._current_graph_task_id() != -1

    def _place_of(self, name: str, ranks: list[int]) -> int:
        with self._lock:
            if name not in self._places:
                self._places[name] = len(self._log.groups)
                self._log.groups.append(Group(name, list(ranks)))
            return self._places[name]

    def _append(self, entry: Collective) -> Collective:
        session, log = self._session, self._log
        entry.step, entry.evaluating = session.step, self.evaluating
        entry.site, entry.backward_passes = frames.user_site() or session.current.site, self._backward_passes
        if entry.purpose in ("script", "unshard"):
            if (stack := tuple(frames.user_stack())) not in self._conditions:
                self._conditions[stack] = _rank_condition()
            entry.condition = self._conditions[stack]
        with self._lock:
            if entry.kind != "new_group":
                entry.order = log.groups[entry.group].issued = log.groups[entry.group].issued + 1
            entry.index, self._count = self._count, self._count + 1
            log.collectives.append(entry)
            if session.light and self._first is None:
                # The light steps' collectives must not push out those of the recorded steps.
                self._first = max(_FIRST, len(log.collectives))
            if len(log.collectives) > (first := self._first or _FIRST) + _LAST:
                del log.collectives[first : first + _DROPPED_AT_ONCE]
        if self._is_training_thread():
            session.note_collective(entry.index)
        return entry

    def _end_as(self, state: RankState) -> None:
        # Once the launcher is ending the run, the log keeps the state that the rank was found in.
        if self._publisher is not None and self._log.state == "running" and not self._publisher.stack:
            self._log.state = state
            self._publisher.publish()

    def _progress(self) -> object:
        return self._log.job, self._count, self._log.waiting_for

    def _snapshot(self) -> CollectiveLog:
        with self._lock:
            groups = [dataclasses.replace(group) for group in self._log.groups]
            collectives, loops = list(self._log.collectives), list(self._log.loops)
            return dataclasses.replace(self._log, groups=groups, collectives=collectives, loops=loops)


def _note_caller(entry: Collective, frame: FrameType | None) -> None:
    """Fill in who issued the collective and why, from the frames between it and the user's code."""
    purpose: Purpose | None = None
    while frame is not None and frames.user_file(frame.f_code.co_filename) is None:
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if module == _C10D:
            is_asynchronous = "async_op" in frame.f_code.co_varnames and frame.f_locals.get("async_op")
            entry.function, entry.blocks = function, not (is_asynchronous or function in _ASYNCHRONOUS)
        elif module == _DDP:
            purpose = purpose or _PURPOSES.get(function)
        elif module == _JOIN:
            purpose = "join"
        elif str(module).startswith(_FSDP):
            purpose = purpose or _FSDP_PURPOSES.get(function)
        elif entry.issuer is None and isinstance(module, str) and module.endswith(tuple(_ISSUERS)):
            entry.issuer = next(issuer for end, issuer in _ISSUERS.items() if module.endswith(end))
        frame = frame.f_back
    if torch._C._current_graph_task_id() != -1 and purpose not in OF_FSDP:
        # The reducer works in the parameters' hooks, and after the last node. Other nodes are such as SyncBatchNorm.
        node = torch._C._current_autograd_node()
        if node is None or node.name().endswith("AccumulateGrad"):
            # The backward pass waits for it at its end.
            purpose, entry.blocks = "gradients", True
    entry.purpose = purpose or "script"


def _rank_condition() -> str | None:
    """Return the innermost test that names the rank, among the `if` statements and decorators that the script is in."""
    for frame in source.loop_frames():
        for statement in reversed(source.statements_around(frame)):
            # A call in the test itself is made by every rank.
            if not isinstance(statement, ast.If) or frame.f_lineno < statement.body[0].lineno:
                continue
            if _NAMES_A_RANK.search(test := ast.unparse(statement.test)):
                return test
        for node in ast.walk(source.tree_of(frame.f_code.co_filename)):
            if isinstance(node, ast.FunctionDef) and source.holds(node, frame.f_lineno):
                for decorator in filter(_FOR_ONE_RANK.search, map(ast.unparse, node.decorator_list)):
                    return f"@{decorator}"
    return None


def watch(session: Session, backward: BackwardListeners) -> Collectives:
    collectives = Collectives(session)
    backward.before.append(collectives.backward_began)
    session.before_drain.append(collectives.read_environment)
    # Without a launcher nothing could end a hang, and the kernels that see collectives would outlive `watch()`.
    if not dist.is_available() or session.exit_handler.exchange is None:
        return collectives
    c10d: Any = dist.distributed_c10d

    # It blocks until all ranks have come, so the stack may be wanted from here on.
    @wrap(c10d, "init_process_group", dist, dist.device_mesh)
    def initialize(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not dist.is_initialized():
            collectives.initializing()
        return original(*args, **kwargs)

    # Every group is made here, the default one too.
    @wrap(c10d, "_new_process_group_helper")
    def make_group(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        _, rank, ranks, _, store, *name = args
        collectives.making_group(rank, ranks, store, name[0] if name else kwargs.get("group_name", ""))
        return original(*args, **kwargs)

    # With NCCL it blocks if another rank is stuck, and the process then never exits.
    @wrap(c10d, "destroy_process_group", dist)
    def destroy(original: Any, /, group: Any = None, **kwargs: Any) -> Any:
        if group is None or group is dist.group.WORLD:
            collectives.leaving()
        return original(group, **kwargs)

    return collectives
