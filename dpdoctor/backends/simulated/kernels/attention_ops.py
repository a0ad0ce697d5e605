"""CUDA's fused attention ops. A traced graph calls these, where eager code calls `attention`."""

from __future__ import annotations

import functools
from typing import Any

import torch

from dpdoctor.backends.simulated.kernels import attention
from dpdoctor.backends.simulated.kernels.registry import find_op, kernel
from dpdoctor.backends.simulated.kernels.shapes import Layout, result_layouts
from dpdoctor.backends.simulated.kernels.signature import signature_of
from dpdoctor.backends.simulated.tensors import new_tensor
from dpdoctor.backends.simulated.values import lazy
from dpdoctor.backends.simulated.values.contents import constant, write
from dpdoctor.backends.simulated.values.randomness import draw_seed

# Where each backend's forward op returns the seed that its backward op is given.
_SEED_PLACES: dict[attention.Fused, int] = {"cudnn": 6, "flash": 6, "efficient": 2}


def _options(given: dict[str, Any]) -> dict[str, Any]:
    grouped = given["query"].shape[1] != given["key"].shape[1]
    return {"enable_gqa": grouped, **{name: given[name] for name in ("dropout_p", "is_causal", "scale")}}


def _forward(backend: attention.Fused, op: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    signature = signature_of(op)
    values = signature.bind(args, kwargs)
    given = signature.named(values)
    device = given["query"].get_device()
    results = [
        new_tensor(device, found.shape, found.dtype, found.strides) if isinstance(found, Layout) else found
        for found in result_layouts(signature, values)
    ]
    seed = draw_seed(device) % (1 << 62) if given["dropout_p"] else 0
    write(results[_SEED_PLACES[backend]], constant(torch.int64, seed))
    operands = [given["query"], given["key"], given["value"], given.get("attn_bias")]
    attention.compute_forward(backend, operands, results[0], functools.partial(attention.on_cpu, _options(given), seed))
    return tuple(results)


def _backward(backend: attention.Fused, op: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    signature = signature_of(op)
    given = signature.named(signature.bind(args, kwargs))
    seed = int(lazy.read(given["philox_seed"])[0].view(torch.int64).flatten()[0]) if given["dropout_p"] else 0
    operands = [given["query"], given["key"], given["value"], given.get("attn_bias")]
    compute = functools.partial(attention.on_cpu, _options(given), seed)
    mask_learns = backend == "efficient" and given["grad_input_mask"][3]
    found = attention.run_backward(backend, args[0], operands, given["out"], compute, mask_learns)
    return tuple(found[: len(signature.returns)])


for _backend, _name in attention.OPS.items():
    kernel(_name)(functools.partial(_forward, _backend, find_op(_name)))
    kernel(f"{_name}_backward")(functools.partial(_backward, _backend, find_op(f"{_name}_backward")))
