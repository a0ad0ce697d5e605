"""Records a digest of every loss, gradient and output, and of each value that the script reads from a GPU."""

from __future__ import annotations

import builtins
import contextlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from dpdoctor.backends.tensors import shape_of, tensors_in, wrap_tensor_method
from dpdoctor.compat import frames
from dpdoctor.compat.patch import wrap
from dpdoctor.notebook.code import is_notebook
from dpdoctor.record.proof import WITNESS, Digest, Values

_SKETCH_SIZE = 64
_MAX_DIGESTS = 2000
_MAX_BACKWARD_PASSES = 32
_MAX_OUTPUTS_OF_A_CALL = 8
_READS = ("item", "tolist", "cpu", "__float__", "__int__", "__format__", "__repr__")


def digest(label: str, tensor: torch.Tensor) -> Digest:
    """Return the values in rows of 64, added up with signs that are random but the same in every run."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        # A DTensor is gathered, which every rank does at the same point.
        flat = getattr(tensor.detach(), "full_tensor", tensor.detach)().cpu()
        flat = flat.to_dense() if flat.layout != torch.strided else flat
        flat = (torch.view_as_real(flat) if flat.is_complex() else flat).reshape(-1).float()
        not_finite = flat.numel() - int(flat.isfinite().sum())
        flat = flat.nan_to_num(0.0, 0.0, 0.0) if not_finite else flat
        if flat.numel() > _SKETCH_SIZE:
            rows = nn.functional.pad(flat, (0, -flat.numel() % _SKETCH_SIZE)).view(-1, _SKETCH_SIZE)
            signs = torch.randint(2, (len(rows),), generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
            flat = (signs.float() @ rows).nan_to_num()
        return Digest(label, shape_of(tensor), flat.tolist(), not_finite)


class _Recorder:
    def __init__(self, values: Values, by_step: bool = False, reads_on_host: bool = False) -> None:
        self.values, self._by_step, self._reads_on_host = values, by_step, reads_on_host
        # The latest backward pass's gradients, until an optimizer steps on them.
        self._pending: list[dict[int, Digest]] = []
        # In the order met, which a patch leaves alone.
        self._parameters: dict[int, nn.Parameter] = {}
        self._names: dict[int, str] = {}
        # Shared by all threads, since replicas and backward passes run in others, in no fixed order.
        self.is_busy = False

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        self.is_busy = True
        try:
            yield
        finally:
            self.is_busy = False

    def meet(self, parameters: Iterable[nn.Parameter]) -> None:
        self._parameters.update({id(parameter): parameter for parameter in parameters})

    def called(self, module: nn.Module, output: Any) -> None:
        named = dict(module.named_parameters())
        self.meet(named.values())
        self._names = {id(parameter): name for name, parameter in named.items()} | self._names
        for path, tensor in itertools.islice(tensors_in(output), _MAX_OUTPUTS_OF_A_CALL):
            self.add(self.values.outputs, f"the output{path} at {_here()}", tensor)

    def add(self, digests: list[Digest], label: str, tensor: torch.Tensor, is_term: bool = False) -> None:
        counts = tensor.is_cuda or (self._reads_on_host and digests is self.values.reads)
        if counts and not tensor.is_nested and len(digests) < _MAX_DIGESTS:
            digests.append(digest(label, tensor))
            digests[-1].is_term = is_term

    def trained(self, roots: Any) -> None:
        self.values.backward_passes += 1
        if len(self.values.gradients) == _MAX_BACKWARD_PASSES:
            return
        for _, root in tensors_in(() if self._by_step else roots):
            self.add(self.values.losses, "the loss", root)
        self._pending = [{
            place: digest(f"the gradient of {self._names.get(key, 'a parameter')}", parameter.grad)
            for place, (key, parameter) in enumerate(self._parameters.items())
            if parameter.grad is not None
        }]  # fmt: skip
        if not self._by_step:
            self.keep_gradients()

    def keep_gradients(self) -> None:
        self.values.gradients += self._pending
        self._pending = []

    def note_precision(self, output: Any) -> None:
        dtype = output.dtype if isinstance(output, torch.Tensor) else None
        if dtype == torch.bfloat16:
            self.values.precision = "bfloat16"
        elif self.values.precision == "float32" and (dtype == torch.float16 or _uses_tf32()):
            self.values.precision = "float16"


def _uses_tf32() -> bool:
    """Return whether TF32 is on.

    It keeps as many digits as float16. Torch refuses to say once its two ways of setting it were mixed.
    """
    try:
        return torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32
    except RuntimeError:
        return True


def _here() -> str:
    site = frames.user_site()
    if site is None:
        return "an unknown line"
    return f"{os.path.relpath(site.file)}:{site.line}" if is_notebook(site.file) else f"line {site.line}"


def record(values: Values, by_step: bool, reads_on_host: bool) -> None:
    recorder = _Recorder(values, by_step, reads_on_host)
    register_optimizer_step_post_hook(lambda *_: recorder.keep_gradients())

    # For the outputs of the modules that the script itself calls, also as `model.forward(...)`.
    @wrap(nn.DataParallel, "forward")
    @wrap(nn.Module, "__call__")
    def call(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(module, *args, **kwargs)
        outermost = not recorder.is_busy
        with recorder.busy() if outermost else contextlib.nullcontext():
            output = original(module, *args, **kwargs)
            recorder.note_precision(output)
            if outermost:
                recorder.called(module, output)
            return output

    # For the gradients of parameters that belong to no module.
    @wrap(Optimizer, "add_param_group")
    def add_group(original: Any, optimizer: Optimizer, group: Any) -> None:
        original(optimizer, group)
        recorder.meet(optimizer.param_groups[-1]["params"])

    # For the loss, and the gradients before anything clips or clears them.
    @wrap(torch.autograd, "backward")
    def backward(original: Any, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if recorder.is_busy:
            return original(tensors, *args, **kwargs)
        with recorder.busy():
            original(tensors, *args, **kwargs)
            return recorder.trained(tensors)

    def read(original: Any, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(2).f_code.co_filename
        if not recorder.is_busy and frames.user_file(caller) and not torch.compiler.is_compiling():
            with recorder.busy():
                recorder.add(values.reads, f"the value read at {_here()}", tensor)
        return original(tensor, *args, **kwargs)

    def witness(value: Any) -> Any:
        for _, tensor in tensors_in(value):
            recorder.add(values.reads, f"the value at {_here()}", tensor, is_term=tensor.requires_grad)
        return value

    vars(builtins)[WITNESS] = witness
    # For what the script logs, or decides by.
    for name in {*_READS, "numpy"} - {"cpu"} if reads_on_host else _READS:
        wrap_tensor_method(name)(read)
