"""Gives a script and its port to DDP the same batches, and records their gradients and validation outputs."""

from __future__ import annotations

import contextlib
import itertools
import random
import sys
import zlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils import fetch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from dpdoctor.backends.tensors import tensors_in, wrap_tensor_method
from dpdoctor.codemod.experiment.values import digest
from dpdoctor.compat import frames
from dpdoctor.compat.imports import when_imported
from dpdoctor.compat.patch import wrap
from dpdoctor.record.porting import PROOF_RANKS, PortConditions
from dpdoctor.record.proof import Digest, Values

_MAX_OUTPUTS = 64
_NUMPY_DRAWS = "beta normal permutation rand randint randn random uniform".split()
# Low enough that the first steps do not overflow, which would skip them.
_LOSS_SCALE = 256.0


def _seed_host(seed: int) -> None:
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(seed)


class _Draws:
    """Whether random numbers are being made the same for every sample."""

    are_alike = False


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    numpy = sys.modules.get("numpy.random")
    before = random.getstate(), torch.get_rng_state(), numpy and numpy.get_state(), _Draws.are_alike
    _seed_host(seed)
    _Draws.are_alike = False
    try:
        yield
    finally:
        random.setstate(before[0])
        torch.set_rng_state(before[1])
        if numpy:
            numpy.set_state(before[2])
        _Draws.are_alike = before[3]


class _FixedBatches:
    """A batch sampler's first batches, which are the same in every run and epoch."""

    def __init__(self, batches: Any, conditions: PortConditions) -> None:
        self._batches, self._conditions = batches, conditions
        self._first: list[Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_batches"), name)

    def __len__(self) -> int:
        return min(len(self._batches), self._conditions.batches)

    def __iter__(self) -> Iterator[Any]:
        if self._first is None:
            with _seeded(0):
                first = list(itertools.islice(self._batches, self._conditions.batches))
            sizes = itertools.cycle(self._conditions.sizes or [None])
            self._first = [batch[:size] for batch, size in zip(first, sizes, strict=False)]
        return iter(self._first)


def _fix_batches(conditions: PortConditions) -> None:
    # For the order and the sizes of the batches.
    @wrap(DataLoader, "__init__")
    def build(original: Any, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        if loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset):
            vars(loader)["batch_sampler"] = _FixedBatches(loader.batch_sampler, conditions)

    # A sample's augmentation must not depend on the rank or the worker that loads it.
    @wrap(fetch._MapDatasetFetcher, "fetch")
    def load(original: Any, fetcher: Any, indices: Any) -> Any:
        if not fetcher.auto_collation:
            return original(fetcher, indices)
        if not vars(fetcher).get("has_loaded"):
            fetcher.has_loaded = True
            # A data set may seed its worker at the first sample, which is another one on each rank.
            with _seeded(0):
                fetcher.dataset[indices[0]]
        samples = []
        for index in indices:
            with _seeded(zlib.crc32(repr(index).encode())):
                samples.append(fetcher.dataset[index])
        with _seeded(0):
            return fetcher.collate_fn(samples)


def _draw_alike() -> None:
    """Give every sample the same noise and no partner but itself, since each rank draws only for its own samples."""

    def like_one_row(draw: Any) -> Any:
        def fill(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not _Draws.are_alike or torch.compiler.is_compiling():
                return original(*args, **kwargs)
            with _seeded(0), torch.no_grad():
                drawn = original(*args, **kwargs)
                _seed_host(0)
                return drawn.copy_(draw(drawn, args, kwargs)) if drawn.numel() else drawn

        return fill

    def last_integer(drawn: Any, args: Any, kwargs: Any) -> Any:
        return torch.tensor(kwargs.get("high", 0) or [arg for arg in args if isinstance(arg, int)][-1]) - 1

    normal = like_one_row(lambda drawn, *_: torch.randn(drawn.shape[1:], device="cpu"))
    uniform = like_one_row(lambda drawn, *_: torch.rand(drawn.shape[1:], device="cpu"))
    ones = like_one_row(lambda *_: torch.ones((), device="cpu"))
    functions = {"randn": normal, "randn_like": normal, "rand": uniform, "rand_like": uniform, "bernoulli": ones}
    functions |= {"randint": like_one_row(last_integer), "randperm": like_one_row(lambda d, *_: torch.arange(len(d)))}
    # Each of these draws for all samples at once.
    for name, function in functions.items():
        wrap(torch, name)(function)
    for name, function in {"normal_": normal, "uniform_": uniform, "bernoulli_": ones}.items():
        wrap_tensor_method(name)(function)

    def cover_numpy(numpy: ModuleType) -> None:
        def repeat_first(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not _Draws.are_alike:
                return original(*args, **kwargs)
            with _seeded(random.getrandbits(32)):
                drawn = original(*args, **kwargs)
            if getattr(drawn, "ndim", 0):
                drawn[:] = sorted(drawn) if original.__name__ == "permutation" and drawn.ndim == 1 else drawn[:1]
            return drawn

        # And so do these.
        for name in _NUMPY_DRAWS:
            wrap(numpy, name)(repeat_first)

    when_imported("numpy.random", cover_numpy)


def _normalize_samples_apart(values: Values) -> None:
    """Make BatchNorm normalize each sample by itself. Untrained running statistics let a deep model overflow."""

    @wrap(nn.functional, "batch_norm")
    def normalize(
        original: Any, /, input: Any, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        values.met_batch_norm = True
        scale, shift = (None if part is None else part.float() for part in (weight, bias))
        return torch.group_norm(input.float(), 1, scale, shift).to(input.dtype)


class _Recorder:
    def __init__(self, values: Values) -> None:
        self._values = values
        self._names: dict[int, str] = {}
        # The outputs for the latest batch. They count as validation unless a backward pass follows.
        self.pending: list[Digest] = []
        # ZeRO steps an optimizer of its own.
        self._stepping: Optimizer | None = None

    def returned(self, module: nn.Module, output: Any) -> None:
        self._names |= {id(parameter): name for name, parameter in module.named_parameters()}
        if not module.training and any(parameter.requires_grad for parameter in module.parameters()):
            # Where the replicas return a number each, a rank has nothing to set beside them.
            tensors = [tensor for _, tensor in tensors_in(output) if tensor.numel() > PROOF_RANKS]
            self.pending += [digest("the model's output in validation", tensor) for tensor in tensors[:4]]

    def fetching(self) -> None:
        self._values.outputs += self.pending[: _MAX_OUTPUTS - len(self._values.outputs)]
        self.pending = []

    def before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._stepping is None:
            self._stepping = optimizer
            parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
            self._values.gradients.append({
                place: digest(f"the gradient of {self._names.get(id(parameter), 'a parameter')}", parameter.grad)
                for place, parameter in enumerate(parameters)
                if parameter.grad is not None
            })  # fmt: skip

    def after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._stepping = None if optimizer is self._stepping else self._stepping

    def note_precision(self, module: nn.Module, args: Any, output: Any) -> None:
        dtype = getattr(output, "dtype", None)
        if dtype == torch.bfloat16:
            self._values.precision = "bfloat16"
        elif dtype == torch.float16 and self._values.precision == "float32":
            self._values.precision = "float16"


def record(conditions: PortConditions, values: Values) -> None:
    _fix_batches(conditions)
    _draw_alike()
    _normalize_samples_apart(values)
    recorder = _Recorder(values)
    register_optimizer_step_pre_hook(recorder.before_step)
    register_optimizer_step_post_hook(recorder.after_step)
    register_module_forward_hook(recorder.note_precision)

    def forward(original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder.returned(wrapper.module, output := original(wrapper, *args, **kwargs))
        return output

    # For the outputs in validation.
    wrap(nn.DataParallel, "forward")(forward)
    wrap(nn.parallel.DistributedDataParallel, "forward")(forward)

    def after_fsdp(wrapper: nn.Module, args: Any, output: Any) -> None:
        # The port to FSDP has a wrapper of its own around the sharded module.
        if hasattr(inner := dict(wrapper.named_children()).get("module"), "reshard") and inner is not None:
            recorder.returned(inner, output)

    register_module_forward_hook(after_fsdp)

    # The script gets as many GPUs as its port has ranks.
    @wrap(nn.DataParallel, "__init__")
    def on_few_gpus(original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        wrapper.device_ids = wrapper.device_ids[:PROOF_RANKS]

    # What the loop draws for a whole batch, such as whether to mix it, is then the same in all processes.
    @wrap(_BaseDataLoaderIter, "__next__")
    def next_batch(original: Any, iterator: Any) -> Any:
        recorder.fetching()
        batch = original(iterator)
        _seed_host(len(values.gradients))
        _Draws.are_alike = frames.user_site() is not None
        return batch

    # Outputs that a backward pass follows are not validation's.
    @wrap(torch.autograd, "backward")
    def backward(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder.pending = []
        return original(*args, **kwargs)

    # For gradients in float32.
    @wrap(torch.autocast, "__init__")
    def autocast(original: Any, context: Any, /, *args: Any, **kwargs: Any) -> None:
        original(context, *args, **kwargs)
        context._enabled = context._enabled and conditions.keeps_autocast

    # An overflow would skip the steps that are to be compared.
    @wrap(torch.amp.GradScaler, "__init__")
    def low_scale(original: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        scaler._init_scale = _LOSS_SCALE
