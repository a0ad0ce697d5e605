"""Stands in for bitsandbytes' CUDA library. Its Python code allocates every tensor, and passes their addresses."""

from __future__ import annotations

import ctypes
import math
import mmap
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from dpdoctor.backends.simulated.machine import Storage, in_backward, machine
from dpdoctor.backends.simulated.tensors import storage_at
from dpdoctor.backends.simulated.values import lazy, noise
from dpdoctor.backends.simulated.values.contents import write_bytes
from dpdoctor.compat.imports import when_imported
from dpdoctor.compat.patch import replace
from dpdoctor.hardware.kernels import Precision
from dpdoctor.units import format_size

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# The size of a trained model's weights.
_WEIGHT_SCALE = 0.02


class _Function(NamedTuple):
    """Some of the library's functions. Numbers are the places of arguments."""

    pattern: str
    # With each one's dtype. None is the one in the function's name.
    outputs: dict[int, torch.dtype | None]
    # The three sizes of a matrix product.
    product: tuple[int, ...] = ()
    updated: tuple[int, ...] = ()
    scale: float = 1.0


_FUNCTIONS = (
    _Function("cquantize_blockwise_", {2: torch.float32, 3: torch.uint8}),
    _Function("cdequantize_blockwise_", {3: None}, scale=_WEIGHT_SCALE),
    _Function("cgemm_4bit_inference_naive_", {7: None}, product=(0, 1, 2)),
    _Function("cgemm_4bit_(bf16|fp16|fp32)$", {6: None}, product=(8, 9, 10)),
    _Function("cint8_vector_quant", {1: torch.int8, 2: torch.float32}),
    _Function("cigemmlt_32", {6: torch.int32}, product=(1, 2, 3)),
    _Function("cdequant_mm_int32_fp16", {3: None}),
    _Function(r"c\w+(32bit|8bit_blockwise|static_8bit).grad", {}, updated=(0, 1, 2, 3)),
    _Function("cpercentile_clipping_", {}, updated=(1,)),
)
# These make a cuBLAS handle, and fill or move managed memory.
_WITHOUT_EFFECT = re.compile("get_context|get_cusparse|cprefetch|cfill_")

_managed: list[mmap.mmap] = []


def install() -> None:
    # With no specification it loads its CPU library. The CUDA one cannot be loaded beside a CPU build of torch.
    when_imported("bitsandbytes.cuda_specs", lambda module: replace(module, "get_cuda_specs", lambda: None))
    when_imported("bitsandbytes.cextension", lambda module: replace(module, "lib", _Library(module.lib)))


def notes() -> Iterator[str]:
    if _managed:
        yield (
            f"bitsandbytes' paged optimizer keeps {format_size(sum(map(len, _managed)))} of state in CUDA's managed "
            "memory, which the peaks leave out. It is on the GPU while there is room, and otherwise on the host."
        )


class _Library:
    compiled_with_cuda = True

    def __init__(self, on_cpu: Any) -> None:
        self._on_cpu = on_cpu

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if "cpu" in name or "avx" in name:
            return getattr(self._on_cpu, name)

        def call(*args: Any) -> int:
            return _call(name, [getattr(argument, "value", argument) for argument in args])

        call.__name__ = name
        setattr(self, name, call)
        return call


def _call(name: str, args: list[Any]) -> int:
    if name == "cget_managed_ptr":
        # Torch takes managed memory for the host's. Pages that are never written cost nothing.
        _managed.append(mmap.mmap(-1, args[0], flags=mmap.MAP_PRIVATE))
        return ctypes.addressof(ctypes.c_char.from_buffer(_managed[-1]))
    if not _WITHOUT_EFFECT.match(name):
        function = next((found for found in _FUNCTIONS if re.match(found.pattern, name)), None)
        if function is None:
            machine.refuse(f"bitsandbytes' kernel {name}", "it has no model")
        _skip(name, function, args)
    return 0


def _skip(name: str, function: _Function, args: list[Any]) -> None:
    places: dict[int, tuple[Storage, int]] = {
        place: found for place, value in enumerate(args) if (found := storage_at(value))
    }
    if not places:
        return
    storages = [storage for storage, _ in places.values()]
    flops = 2 * math.prod(args[place] for place in function.product) if function.product else 0
    precision: Precision = "float32" if name.endswith("fp32") else "half"
    work = machine.costs.op(flops, sum(storage.size for storage in storages), precision)
    machine.clock.launch(storages[0].device, work, in_backward())
    machine.kernels_loaded.add(name)
    fingerprint = hash(tuple(piece.source.fingerprint for storage in storages for piece in storage.pieces))
    for place in places.keys() & function.outputs:
        dtype = function.outputs[place] or next(_DTYPES[word] for word in name.split("_") if word in _DTYPES)
        if not dtype.is_floating_point:
            values = noise.uniform(dtype, fingerprint, 0, 127)
        elif function.outputs[place]:
            # The largest magnitude in each block or row.
            values = noise.positive(dtype, fingerprint)
        else:
            values = noise.normal(dtype, fingerprint, function.scale)
        storage, start = places[place]
        write_bytes(storage, start, storage.size - start, values)
    for place in places.keys() & function.updated:
        lazy.mark_storage_inexact(places[place][0])
    machine.guess("skipped", "bitsandbytes' kernels")
