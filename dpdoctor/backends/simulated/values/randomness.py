"""Random generators for virtual GPUs. Each random op draws one seed, from which its values follow."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from dpdoctor.backends.simulated.tensors import CPU

_CUDA_STATE_BYTES = 16
_DEFAULT_SEED = 67280421310721

_CpuGenerator = torch._C.Generator
_empty = torch.empty
# A kernel is handed a new Python object for the same generator, so they are known by address.
_on_gpus: weakref.WeakValueDictionary[int, Generator] = weakref.WeakValueDictionary()


def _address(generator: Any) -> int:
    return int(generator._cdata)


class Generator(_CpuGenerator):
    """A CPU generator that says it is on a GPU."""

    _device = torch.device("cuda")

    def __new__(cls, device: torch.device) -> Generator:
        generator = super().__new__(cls)
        generator._device = device
        _on_gpus[_address(generator)] = generator
        generator.manual_seed(_DEFAULT_SEED)
        return generator

    def __init__(self, device: torch.device) -> None:
        pass

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    def set_state(self, state: torch.Tensor) -> Any:
        if state.numel() == _CUDA_STATE_BYTES:
            # From a checkpoint that a real GPU wrote.
            return self.manual_seed(int.from_bytes(bytes(state[:7].tolist()), "little"))
        return super().set_state(state)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._device,), super().__reduce__()[2]


def draw_seed(device: int, generator: torch.Generator | None = None) -> int:
    if generator is not None and _address(generator) not in _on_gpus:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    generator = generator or torch.cuda.default_generators[device]
    with torch._C.DisableTorchFunction():
        return int(_empty((), dtype=torch.int64, device=CPU).random_(generator=generator))
