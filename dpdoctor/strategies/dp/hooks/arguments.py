"""Records the arguments that the replicas of one forward pass receive."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from dpdoctor.backends.tensors import shape_of
from dpdoctor.record.basics import Shape
from dpdoctor.strategies.dp.record import WholeArgument
from dpdoctor.tracker.session import Session
from dpdoctor.tracker.watchers.base import Watcher

_MAX_ITEMS = 64
_MAX_ARRAYS = 8
_TYPES_WITHOUT_ARRAYS = (
    str,
    bytes,
    int,
    float,
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    nn.Module,
)

# A replica's positional and keyword arguments.
Arguments = tuple[Any, Any]


def _parts(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield `value` and everything that scatter reaches inside it, each with its path."""
    yield path, value
    if isinstance(value, tuple | list | dict):
        for key, item in itertools.islice(value.items() if isinstance(value, dict) else enumerate(value), _MAX_ITEMS):
            yield from _parts(item, f"{path}[{key!r}]")


def by_path(arguments: Arguments) -> dict[str, Any]:
    """Return the arguments and their items, keyed by paths such as `args[0]['image']`."""
    positional, keywords = arguments
    found = itertools.chain(_parts(positional, "args"), _parts(keywords, "kwargs"))
    return {path: value for path, value in itertools.islice(found, 8 * _MAX_ITEMS) if "[" in path}


def whole_arguments(replicas: Sequence[dict[str, Any]]) -> list[WholeArgument]:
    """Return the lists and objects that scatter did not split, given each replica's arguments by path."""
    found = []
    for path, value in replicas[0].items():
        other = replicas[1].get(path)
        if type(value) in (list, tuple):
            if len(value) > 1 and isinstance(other, list | tuple) and len(other) == len(value):
                found.append(WholeArgument(path, type(value).__name__, len(value), type(value[0]).__name__))
        elif value is other and not isinstance(value, torch.Tensor | dict):
            arrays = dict(itertools.islice(_arrays_in(value, "", 3), _MAX_ARRAYS))
            if arrays:
                found.append(WholeArgument(path, type(value).__name__, arrays=arrays))
    return found[:_MAX_ARRAYS]


def _arrays_in(value: Any, path: str, depth: int) -> Iterator[tuple[str, Shape]]:
    if isinstance(value, torch.Tensor):
        if not value.is_nested and value.dim():
            yield path, shape_of(value)
    elif isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ())):
        array: Any = value
        if array.ndim:
            yield path, Shape(array.shape, str(array.dtype))
    elif depth and value is not None and not isinstance(value, _TYPES_WITHOUT_ARRAYS):
        for suffix, item in itertools.islice(_members(value), _MAX_ITEMS):
            yield from _arrays_in(item, path + suffix, depth - 1)


def _members(value: Any) -> Iterable[tuple[str, Any]]:
    """Return an object's items or attributes, without running any of its own code."""
    if isinstance(value, list | tuple):
        return ((f"[{index}]", item) for index, item in enumerate(value))
    if isinstance(value, dict):
        return ((f"[{key!r}]", item) for key, item in dict.items(value))
    try:
        members = dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        members = {}
    if isinstance(value, Mapping) and isinstance(members.get("data"), dict):
        return _members(members["data"])
    for name, slot in vars(type(value)).items():
        if isinstance(slot, types.MemberDescriptorType) and not name.startswith("__"):
            try:
                members[name] = slot.__get__(value)
            except AttributeError:
                continue
    return ((f".{name}", item) for name, item in members.items())


class ListReads(Watcher):
    """Records which entries of a list one replica reads."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.indices: set[int] = set()
        # How far each loop or slice got.
        self.runs: list[int] = []

    def follow(self, entries: Iterator[Any]) -> Iterator[Any]:
        run = len(self.runs)
        self.runs.append(0)
        for entry in entries:
            self.runs[run] += 1
            yield entry

    def note(self, index: Any, length: int) -> None:
        if isinstance(index, int):
            self.indices.add(index)
        elif isinstance(index, slice) and index.start in (None, 0) and isinstance(index.stop, int):
            self.runs.append(min(index.stop, length))

    def paired_with(self, rows: int, length: int) -> bool:
        """Return whether the replica read only the first entries, one for each of its rows."""
        # `zip` takes one entry too many from the list if that comes first.
        return any(run in (rows, rows + 1) and run < length for run in self.runs) or self.indices == set(range(rows))


def _watched(kind: Any) -> Any:
    class Watched(kind):  # type: ignore[misc]
        reads: ListReads | None = None

        def __iter__(self) -> Any:
            entries = super().__iter__()
            return (self.reads and self.reads.follow(entries)) or entries

        def __getitem__(self, index: Any) -> Any:
            if self.reads:
                self.reads.note(index, len(self))
            return super().__getitem__(index)

        def __reduce__(self) -> Any:
            return kind, (kind(super().__iter__()),)

    Watched.__name__ = Watched.__qualname__ = kind.__name__
    return Watched


_WATCHED_LIST, _WATCHED_TUPLE = _watched(list), _watched(tuple)


def with_watched_lists(value: Any, path: str, reads: dict[str, ListReads]) -> Any:
    """Return one replica's arguments, with each list in `reads` replaced by a subclass that records reads."""
    if path in reads and type(value) in (list, tuple):
        watched = (_WATCHED_LIST if type(value) is list else _WATCHED_TUPLE)(value)
        watched.reads = reads[path]
        return watched
    if not any(wanted.startswith(f"{path}[") for wanted in reads):
        return value
    if type(value) is dict:
        return {key: with_watched_lists(item, f"{path}[{key!r}]", reads) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(with_watched_lists(item, f"{path}[{n}]", reads) for n, item in enumerate(value))
    return value


def checks_exact_types(root: nn.Module) -> bool:
    """Return whether the model's code may call `type()` on a list, and so could notice a watched one."""
    names = {kind.__module__ for module in root.modules() for kind in type(module).__mro__[:-1]}
    return any(_module_checks_types(name) for name in names if not name.startswith("torch."))


@functools.cache
def _module_checks_types(module_name: str) -> bool:
    members = list(getattr(sys.modules.get(module_name), "__dict__", {}).values())
    own_classes = [found for found in members if isinstance(found, type) and found.__module__ == module_name]
    members += [member for kind in own_classes for member in vars(kind).values()]
    codes = [member.__code__ for member in members if type(member) is types.FunctionType]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
        if any(name.startswith("tree_") for name in code.co_names):
            return True
        if "type" in code.co_names and any(
            (op.opname, op.argval) == ("LOAD_GLOBAL", "type") for op in dis.get_instructions(code)
        ):
            return True
    return False
