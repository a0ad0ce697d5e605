"""Watches a DataParallel script for what its port to DDP depends on."""

from __future__ import annotations

import itertools
import os
import re
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sized
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from dpdoctor.backends.tensors import tensors_in, wrap_tensor_method
from dpdoctor.codemod.experiment.reductions import reductions_of
from dpdoctor.compat import frames
from dpdoctor.compat.patch import wrap
from dpdoctor.record.exchange import FOLDER_VARIABLE
from dpdoctor.record.porting import BackwardPass, FileUse, LoaderUse, PortFacts, Stack, WrapperUse
from dpdoctor.strategies.ddp.hooks.file_writes import is_librarys_own
from dpdoctor.strategies.dp.hooks.sample_pairs import compares_samples, outside_wrappers
from dpdoctor.tracker.graph_nodes import sources_of
from dpdoctor.tracker.stack.variables import local_variables
from dpdoctor.tracker.watchers.loss_graph import ignored_target_of, is_gathered, op_of, saved_by

_MAX_ENTRIES = 200
_MAX_ITEMS = 16
_BATCH = re.compile(r"(batch_?size|\bbatch|\bbsz?)\W*$", re.IGNORECASE)
# The graphs that are read for each line. A layer that is dropped at random may be used in the first.
_GRAPHS_READ = 8
# By audit event: the place of the path that it changes.
_CHANGES = {"os.mkdir": 0, "os.remove": 0, "os.rename": 1, "os.symlink": 1, "shutil.rmtree": 0}
_NOT_THE_SCRIPTS = ("importlib", "dpdoctor.backends", "dpdoctor.record", "tempfile")


def _user_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frames.user_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def _references(frame: FrameType) -> dict[str, Any]:
    """Return the frame's variables with their attributes and items, each under the code that refers to it."""
    used = {name: value for name, value in frame.f_globals.items() if name in frame.f_code.co_names}
    with local_variables(frame) as variables:
        found = {name: value for name, value in {**used, **variables}.items() if not name.startswith(("__", "."))}
    level = dict(found)
    for _ in range(2):
        level = {name + suffix: part for name, value in level.items() for suffix, part in _parts(value)}
        found |= level
    return found


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict | list | tuple):
        items = dict.items(value) if issubclass(kind, dict) else enumerate(value)
        yield from (
            (f"[{key!r}]", part) for key, part in itertools.islice(items, _MAX_ITEMS) if type(key) in (str, int)
        )
    if not issubclass(kind, ModuleType | type | torch.Tensor | DataLoader | Optimizer) and kind.__dictoffset__:
        own = object.__getattribute__(value, "__dict__")
        parts = own | own.get("_modules", {}) if issubclass(kind, nn.Module) else own
        yield from ((f".{name}", part) for name, part in list(parts.items()) if str(name).isidentifier())
        # Transformers' BatchEncoding is one of these.
        if isinstance(own.get("data"), dict):
            yield from _parts(own["data"])


def _named(references: dict[str, Any], kind: Any) -> dict[str, Any]:
    return {name: value for name, value in references.items() if issubclass(type(value), kind)}


def _holders(references: dict[str, Any], parameters: set[int]) -> list[str] | None:
    """Return the shortest names of modules and parameters that together hold these parameters."""
    names = []
    for name, part in _named(references, nn.Module | nn.Parameter).items():
        if held := parameters.intersection(map(id, part.parameters() if isinstance(part, nn.Module) else [part])):
            names.append(name)
            parameters = parameters - held
    return None if parameters else names


def _trained(module: nn.Module) -> list[tuple[int, torch.dtype]]:
    return [(id(parameter), parameter.dtype) for parameter in module.parameters() if parameter.requires_grad]


def _add(entries: list[Any], entry: Any) -> None:
    if entry not in entries and len(entries) < _MAX_ENTRIES:
        entries.append(entry)


class _Training:
    """Follows the batches from their loaders, through the wrappers, to the backward passes."""

    def __init__(self, facts: PortFacts) -> None:
        self._facts = facts
        self._wrappers: weakref.WeakKeyDictionary[Any, tuple[WrapperUse, Any]] = weakref.WeakKeyDictionary()
        self._iterators: weakref.WeakKeyDictionary[Any, LoaderUse] = weakref.WeakKeyDictionary()
        self._loaders: dict[tuple[object, ...], LoaderUse] = {}
        # Since the last backward pass: the loaders that gave a batch, and the calls of each wrapper.
        self._fetched: dict[int, LoaderUse] = {}
        self._calls: Counter[int] = Counter()
        self._shapes: dict[tuple[object, ...], object] = {}
        self._graphs_read: Counter[object] = Counter()
        self._rows = self._passes = 0
        self._unscaled: Any = None
        # The parameters that some optimizer has.
        self.stepped: set[int] = set()

    def built(self, wrapper: Any) -> None:
        self._facts.wrappers.append(use := WrapperUse(frames.user_stack(), list(wrapper.device_ids)))
        self._wrappers[wrapper] = use, _trained(wrapper)

    def called(self, wrapper: Any, inputs: Any) -> None:
        if wrapper not in self._wrappers or not torch.is_grad_enabled():
            return
        use, trained = self._wrappers[wrapper]
        use.changes |= _trained(wrapper) != trained
        if wrapper.module.training:
            self._calls[id(use)] += 1
            _add(use.calls, stack := frames.user_stack())
            shapes = [tensor.shape for _, tensor in tensors_in(inputs) if tensor.dim()]
            self._rows = shapes[0][min(wrapper.dim, len(shapes[0]) - 1)] if shapes else 0
            rest = [shape[1:] for shape in shapes]
            use.shapes_vary |= self._shapes.setdefault(tuple(stack), rest) != rest

    def began(self, loader: DataLoader[Any], iterator: Any) -> None:
        stack = frames.user_stack()
        if (key := (id(loader.dataset), *stack)) not in self._loaders and len(self._loaders) < _MAX_ENTRIES:
            names = [[name for name, v in _references(frame).items() if v is loader] for frame in _user_frames()]
            has_batches = isinstance(loader.batch_sampler, Sized) and not isinstance(loader.dataset, IterableDataset)
            self._loaders[key] = LoaderUse(stack, names, has_batches, getattr(loader.batch_sampler, "batch_size", None))
            self._facts.loaders.append(self._loaders[key])
        if key in self._loaders:
            self._iterators[iterator] = self._loaders[key]

    def fetched(self, iterator: Any, has_batch: bool) -> None:
        if (use := self._iterators.get(iterator)) is None:
            return
        use.fetches += has_batch
        self._fetched.pop(id(use), None)
        if has_batch:
            self._fetched[id(use)] = use

    def scaled(self, loss: Any) -> None:
        self._unscaled = getattr(loss, "grad_fn", None)

    def going_back(self, roots: Any) -> None:
        root, self._unscaled = self._unscaled or next(tensor.grad_fn for _, tensor in tensors_in(roots)), None
        stack = frames.user_stack()
        self._passes += 1
        self._graphs_read[tuple(stack)] += 1
        for use in self._fetched.values():
            use.trained_on += 1
        if root is not None and stack and self._graphs_read[tuple(stack)] <= _GRAPHS_READ:
            self._read_wrappers(root)
            if self._graphs_read[tuple(stack)] == 1:
                self._facts.backward_passes.append(self._describe(root, stack))
        self._fetched.clear()
        self._calls.clear()

    def stepping(self, optimizer: Optimizer) -> None:
        _add(self._facts.optimizer_steps, frames.user_stack())
        self._facts.accumulation, self._passes = max(self._facts.accumulation, self._passes), 0

    def _read_wrappers(self, root: Any) -> None:
        nodes, seen, used = [root], {root}, set()
        for node in nodes:
            for source, place in node.next_functions:
                if op_of(source) == "Broadcast":
                    # It has an edge to every parameter, and an output for each of them on each GPU.
                    source = source.next_functions[place % source.num_inputs][0]
                if source is not None and source not in seen:
                    seen.add(source)
                    nodes.append(source)
            used.add(id(getattr(node, "variable", None)))
        # A reentrant checkpoint builds its graph later.
        is_whole = all(op_of(node) != "CheckpointFunction" for node in nodes)
        for wrapper, (use, _) in list(self._wrappers.items()):
            trained = {key for key, _ in _trained(wrapper)}
            if trained & used:
                use.has_unused_parameters |= is_whole and not trained <= used
                use.reuses_buffers |= self._calls[id(use)] > 1 and any(True for _ in wrapper.buffers())
                use.trained_in_eval_mode |= not wrapper.module.training

    def _describe(self, root: Any, stack: Stack) -> BackwardPass:
        nodes, references = outside_wrappers(root), _references(next(_user_frames()))
        gathers = [node for node in nodes if is_gathered(node)]
        wrapped = {id(parameter) for wrapper in list(self._wrappers) for parameter in wrapper.parameters()}
        leaves = [node.variable for node in nodes if not sources_of(node) and hasattr(node, "variable")]
        tensors = {name: tensor for name, tensor in _named(references, torch.Tensor).items() if not tensor.is_nested}
        entropies = [node for node in nodes if op_of(node).startswith("NllLoss")]
        sizes = [use.batch_size for use in self._fetched.values() if use.batch_size]
        return BackwardPass(
            stack,
            [reduction.kind for reduction in reductions_of(root)],
            in_replicas=bool(gathers) and all(set(node.input_sizes) == {1} for node in gathers)
            and (self._rows > len(gathers[0].input_sizes) or gathers[0].unsqueezed_scalar),
            compares_samples=compares_samples(root),
            counts_targets=any(saved_by(n, "weight") is not None or ignored_target_of(n) != -100 for n in entropies),
            tensors={name: list(t.shape) for name, t in tensors.items() if not isinstance(t, nn.Parameter)},
            with_graph=[name for name, tensor in tensors.items() if tensor.grad_fn is not None],
            modules=list(_named(references, nn.Module)),
            classification_losses=list(_named(references, nn.CrossEntropyLoss | nn.NLLLoss)),
            samples=sizes[-1] if sizes and self._rows % sizes[-1] == 0 else self._rows,
            batch_sizes=[name for name, n in _named(references, int).items() if n in sizes and _BATCH.search(name)],
            unwrapped=_holders(references, {id(leaf) for leaf in leaves if id(leaf) in self.stepped} - wrapped),
        )  # fmt: skip


def _watch_training(facts: PortFacts) -> None:
    training = _Training(facts)
    register_optimizer_step_pre_hook(lambda optimizer, args, kwargs: training.stepping(optimizer))

    # For the line that builds a wrapper, and the parameters that it has then.
    @wrap(nn.DataParallel, "__init__")
    def build(original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        training.built(wrapper)

    # Scripts also call `forward` directly.
    @wrap(nn.DataParallel, "forward")
    def forward(original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        training.called(wrapper, (args, kwargs))
        return original(wrapper, *args, **kwargs)

    # For the line that iterates, which is where a loader is shared out.
    @wrap(DataLoader, "__iter__")
    def begin(original: Any, loader: DataLoader[Any]) -> Any:
        training.began(loader, iterator := original(loader))
        return iterator

    # For which loaders' batches a backward pass follows.
    @wrap(_BaseDataLoaderIter, "__next__")
    def fetch(original: Any, iterator: Any) -> Any:
        training.fetched(iterator, False)
        batch = original(iterator)
        training.fetched(iterator, True)
        return batch

    # The scale would look like a factor that came from the data.
    @wrap(torch.amp.GradScaler, "scale")
    def scale(original: Any, scaler: Any, /, outputs: Any) -> Any:
        training.scaled(outputs)
        return original(scaler, outputs)

    # For the loss's graph, before it is freed. A reentrant checkpoint starts a pass inside another.
    @wrap(torch.autograd, "backward")
    def backward(original: Any, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if torch._C._current_graph_task_id() == -1:
            training.going_back(tensors)
        return original(tensors, *args, **kwargs)

    # ZeRO takes its device from the parameters as they are now.
    @wrap(Optimizer, "add_param_group")
    def add_group(original: Any, optimizer: Optimizer, group: Any) -> None:
        original(optimizer, group)
        training.stepped.update(map(id, optimizer.param_groups[-1]["params"]))
        facts.optimizer_on_host |= any(not parameter.is_cuda for parameter in optimizer.param_groups[-1]["params"])


def _watch_devices(facts: PortFacts) -> None:
    def start(original: Any) -> Any:
        facts.cuda_start = facts.cuda_start or frames.user_stack()
        return original()

    # Either of them makes CUDA read CUDA_VISIBLE_DEVICES.
    for name in ("_cuda_getDeviceCount", "_cuda_init"):
        wrap(torch._C, name)(start)

    def move(original: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_numbered = args and type(args[0]) is int and not torch.compiler.is_compiling()
        if is_numbered and frames.user_file(sys._getframe(2).f_code.co_filename):
            _add(facts.numbered_moves, frames.user_site())
        return original(owner, *args, **kwargs)

    # The source does not show that a variable holds a GPU's number.
    wrap(nn.Module, "to")(move)
    wrap_tensor_method("to")(move)


def _file_watcher(facts: PortFacts) -> Callable[[str, tuple[Any, ...]], None]:
    written: set[str] = set()
    own_folder, process = os.environ[FOLDER_VARIABLE], os.getpid()

    def hear(event: str, args: tuple[Any, ...]) -> None:
        if event == "os.putenv" and os.fsdecode(args[0]) == "CUDA_VISIBLE_DEVICES" and not facts.cuda_start:
            _add(facts.visibility, frames.user_stack())
        if (event != "open" and event not in _CHANGES) or os.getpid() != process:
            return
        file = args[_CHANGES.get(event, 0)]
        if not isinstance(file, str | bytes | os.PathLike) or threading.current_thread() is not threading.main_thread():
            return
        path, writes = os.path.abspath(os.fsdecode(file)), event != "open" or args[2] & (os.O_WRONLY | os.O_RDWR)
        if not (writes or path in written) or path.startswith(own_folder) or is_librarys_own(path):
            return
        is_the_scripts = not any(name.startswith(_NOT_THE_SCRIPTS) for name in frames.calling_libraries())
        if is_the_scripts and (stack := frames.user_stack()):
            written.add(path)
            kind: Any = "folder" if event == "os.mkdir" else "write" if writes else "read-back"
            _add(facts.files, FileUse(stack, kind, not facts.backward_passes))

    return hear


def watch(facts: PortFacts) -> None:
    sys.addaudithook(hear := _file_watcher(facts))

    # It writes from native code, which the audit hook does not hear.
    @wrap(torch.serialization, "save", torch)
    def save(original: Any, /, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        hear("open", (f, "wb", os.O_WRONLY))
        return original(obj, f, *args, **kwargs)

    # Of a rank, only the files are of interest.
    if "LOCAL_RANK" not in os.environ:
        _watch_devices(facts)
        _watch_training(facts)
