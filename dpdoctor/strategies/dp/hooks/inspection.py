"""Records a wrapper's forward passes in detail, and chooses which passes to inspect and keep."""

from __future__ import annotations

import inspect
import itertools
import re
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from dpdoctor.backends.tensors import dtype_name, shape_of
from dpdoctor.record.basics import Site
from dpdoctor.record.trace import Call
from dpdoctor.strategies.dp.hooks import cross_device_refs
from dpdoctor.strategies.dp.hooks.arguments import (
    Arguments,
    ListReads,
    by_path,
    checks_exact_types,
    whole_arguments,
    with_watched_lists,
)
from dpdoctor.strategies.dp.hooks.replica_layers import ReplicaLayers
from dpdoctor.strategies.dp.hooks.replica_state import ReplicaState
from dpdoctor.strategies.dp.hooks.results import describe_results
from dpdoctor.strategies.dp.record import ForwardPass, PassFailure, ReplicaObservations, SplitTensor
from dpdoctor.tracker.exit_handler import describe_error
from dpdoctor.tracker.session import Session
from dpdoctor.tracker.watchers.base import Watcher
from dpdoctor.tracker.watchers.loaders import Loaders

_MAX_PASSES_PER_KIND = 2
_MAX_PASSES_PER_LINE = 12
_MAX_PASSES = 48
_MAX_MESSAGE_LENGTH = 1000


class Inspector(Watcher):
    """Fills in a `ForwardPass` for the first few passes of each kind, and for any that fails."""

    def __init__(self, session: Session, loaders: Loaders) -> None:
        super().__init__(session)
        self._loaders = loaders
        self._state = ReplicaState(session)
        self._lock = threading.Lock()
        self._kept: Counter[Any] = Counter()
        self._last_tensors: dict[Site | None, dict[str, weakref.ref[torch.Tensor]]] = {}
        self.begin(Call(-1, 0, None, False))

    def begin(self, call: Call) -> None:
        self._state.unhook()
        self._call, self._pass = call, ForwardPass(call.id, call.site, loader=self._loaders.latest)
        self._original: Callable[[], nn.Module | None] = lambda: None
        self._reused: set[str] = set()
        self._layers: ReplicaLayers | None = None
        self._reads: list[dict[str, ListReads]] = []
        self._is_kept = self._is_described = False

    def scattering(self, arguments: Arguments, gpus: Sequence[Any], dim: int) -> None:
        found = self._pass
        found.gpus, found.dim, found.keywords = len(gpus), dim, [str(name) for name in arguments[1] or ()]
        tensors = {path: value for path, value in by_path(arguments).items() if isinstance(value, torch.Tensor)}
        before = self._last_tensors.get(found.site, {})
        self._reused = {path for path, tensor in tensors.items() if path in before and before[path]() is tensor}
        self._last_tensors[found.site] = {path: weakref.ref(tensor) for path, tensor in tensors.items()}
        # Scatter is about to fail on these.
        found.tensors = [SplitTensor(path, shape_of(tensor)) for path, tensor in tensors.items() if not tensor.dim()]

    def replicating(self, original: nn.Module) -> None:
        self._original = weakref.ref(original)

    def applying(
        self, replicas: Sequence[Any], inputs: Sequence[Any], keywords: Sequence[Any] | None
    ) -> Arguments | None:
        """Start inspecting the pass. If there are lists to watch, return the inputs and keywords to use instead."""
        found, call = self._pass, self._call
        found.wrapper, found.replicas = call.wrapper, len(replicas)
        if torch.is_autocast_enabled("cuda"):
            found.autocast = dtype_name(torch.get_autocast_dtype("cuda"))
        chunks = tuple(call.inputs[0].chunks.values())[: len(replicas)] if call.inputs else ()
        self._keep_if_new((found.site, call.wrapper, call.with_gradients, found.autocast, chunks))
        if not self._is_kept:
            return None
        arguments, original = _paired(inputs, keywords), self._original()
        self._describe(arguments)
        if self._session.timed or original is None or _is_compiled(original):
            return None
        self._layers = ReplicaLayers(self._session, found, original, replicas[0])
        self._state.begin(found, original, replicas[0])
        lists = [whole.path for whole in found.whole if whole.length == sum(chunks)]
        if not lists or len(inputs) != len(keywords or ()) or checks_exact_types(original):
            return None
        self._reads = [{path: ListReads(self._session) for path in lists} for _ in arguments]
        pairs = list(zip(arguments, self._reads, strict=True))
        return (
            [with_watched_lists(each[0], "args", reads) for each, reads in pairs],
            tuple(with_watched_lists(each[1], "kwargs", reads) for each, reads in pairs),
        )

    def _describe(self, arguments: list[Arguments]) -> None:
        """Record the arguments of a pass that is kept."""
        if self._is_described:
            return
        self._is_described = True
        found, original = self._pass, self._original()
        if original is not None:
            code = getattr(inspect.unwrap(inspect.getattr_static(type(original), "forward")), "__code__", None)
            found.parameter_names = list(code.co_varnames[1 : code.co_argcount]) if code else []
        if arguments and _count(arguments[0][0]):
            found.empty_replicas = sum(not _count(positional) for positional, _ in arguments)
        given = [by_path(each) for each in arguments[: found.replicas]]
        for moved in self._call.inputs:
            receivers = sum(moved.path in each for each in given) or found.replicas
            chunks = list(moved.chunks.values())[:receivers]
            found.tensors.append(SplitTensor(moved.path, moved.shape, chunks, moved.path in self._reused))
            found.dim = moved.dim
        if len(given) > 1:
            found.whole = whole_arguments(given)

    def _keep_if_new(self, kind: tuple[Any, ...]) -> None:
        passes, site = self._session.trace.observations.of(ReplicaObservations).passes, self._pass.site
        # A pass of a timed step is only described, so it does not stand in for an inspected one.
        kind, untimed = (*kind, self._session.timed), (*kind, False)
        is_wanted = self._kept[kind] < _MAX_PASSES_PER_KIND and not (self._session.timed and self._kept[untimed])
        if is_wanted and self._kept[site] < _MAX_PASSES_PER_LINE and len(passes) < _MAX_PASSES:
            self._kept.update([kind, site])
            passes.append(self._pass)
            self._is_kept = True

    def applied(self) -> None:
        """Stop watching the replicas, whether or not they failed."""
        if self._layers is not None:
            self._layers.close()
            self._layers = None
        self._state.end()
        self._state.watch_reads()
        chunks = self._pass.tensors[0].chunks if self._pass.tensors else []
        for whole in self._pass.whole if self._reads else ():
            if whole.length and whole.path in self._reads[0]:
                reads = [each[whole.path] for each in self._reads]
                # With one row each, reading entry 0 is what any use of the list looks like.
                is_conclusive = chunks[0] > 1 or all(each.runs for each in reads)
                pairs = zip(reads, chunks, strict=False)
                whole.read_from_start = is_conclusive and all(
                    each.paired_with(rows, whole.length) for each, rows in pairs
                )

    def apply_failed(self, inputs: Sequence[Any], keywords: Sequence[Any] | None) -> None:
        self._describe(_paired(inputs, keywords))

    def gathering(self, outputs: Sequence[Any]) -> None:
        if self._is_kept and outputs:
            self._pass.results = describe_results(outputs, may_read_values=not self._session.timed)

    def gather_failed(self, outputs: Sequence[Any]) -> None:
        self._describe([])
        self._pass.results = describe_results(outputs, may_read_values=False)

    def failed(self, phase: str, error: BaseException) -> None:
        if self._pass.failure is None:
            self._pass.failure = _failure(phase, error)
        passes = self._session.trace.observations.of(ReplicaObservations).passes
        if not self._is_kept:
            # A script may catch errors for ever, and only the last can be the one that ends it.
            del passes[_MAX_PASSES:]
            passes.append(self._pass)
            self._is_kept = True

    def replica_failed(self, error: BaseException, where: str) -> None:
        """Record a replica's error, from its thread. Torch raises the lowest replica's, so that one is kept."""
        named = re.match(r"in replica (\d+) on device (\d+)", where)
        if named is None:
            return
        replica, original = int(named[1]), self._original()
        with self._lock:
            others = self._pass.failure.replicas if self._pass.failure else []
            if self._pass.failure is None or replica < min(others):
                failure = self._pass.failure = _failure("apply", error)
                failure.asked_for_parameters = cross_device_refs.asks_for_parameters(error)
                if original is not None and "device" in failure.message:
                    failure.stray = cross_device_refs.find_cross_device_ref(error, original, int(named[2]))
            self._pass.failure.replicas = sorted([*others, replica])


def _paired(inputs: Sequence[Any], keywords: Sequence[Any] | None) -> list[Arguments]:
    return list(itertools.zip_longest(inputs, keywords or (), fillvalue={}))


def _count(positional: Any) -> int:
    return len(positional) if isinstance(positional, tuple | list | dict) else 1


def _is_compiled(root: nn.Module) -> bool:
    """Return whether any part is compiled or scripted. Hooks would change the code that the compiler builds."""
    return any(
        isinstance(part, torch.jit.ScriptModule) or "_orig_mod" in part._modules or part._compiled_call_impl
        for part in root.modules()
    )


def _failure(phase: str, error: BaseException) -> PassFailure:
    described = describe_error(error)
    site = Site(described.file, described.line) if described.file and described.line else None
    return PassFailure(phase, described.type, described.message[:_MAX_MESSAGE_LENGTH], site)
