"""Puts two versions of a script on an equal footing."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.parallel import comm
from torch.optim import Optimizer

from dpdoctor.codemod.experiment import smaller_batch
from dpdoctor.compat.patch import replace, wrap
from dpdoctor.record.proof import ProofConditions, Values

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d")


def impose(conditions: ProofConditions, values: Values) -> None:
    # The tracker's own seed reaches only the host's generator.
    torch.cuda.manual_seed_all(0)
    # TF32 rounds too coarsely for two versions to be compared.
    replace(torch.backends.cudnn, "allow_tf32", False)
    _hold_weights()
    _watch_chunks(conditions.uneven, values)
    _watch_dropout(conditions.alike_on_one_gpu, values)
    if conditions.alike_on_one_gpu:
        _use_running_statistics(values)
    if conditions.smaller is not None:
        smaller_batch.impose(conditions.smaller)


def _hold_weights() -> None:
    """Set the learning rate to zero, since training amplifies rounding until it hides a real difference."""

    @wrap(Optimizer, "profile_hook_step")
    def at_no_rate(original: Any, step: Any) -> Any:
        @functools.wraps(step)
        def take_step(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            rates = [(group, group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
            for group, rate in rates:
                group["lr"] = rate * 0
            try:
                return step(optimizer, *args, **kwargs)
            finally:
                for group, rate in rates:
                    group["lr"] = rate

        return original(take_step)


def uneven_chunks(rows: int, gpus: int) -> list[int] | None:
    """Return torch's chunks, with about half of the last given to the first. None if there are too few rows."""
    each = -(-rows // gpus)
    last = rows - each * (gpus - 1)
    if gpus < 2 or last < 2:
        return None
    # BatchNorm may need two rows, so the last chunk keeps them where it can still be the smallest.
    moved = last // 2 if last > 2 or each == 2 else 0
    return [each + moved, *[each] * (gpus - 2), last - moved]


def _watch_chunks(uneven: bool, values: Values) -> None:
    """Make the chunks unequal if asked to. Equal chunks hide a loss that weighs the replicas wrongly."""

    @wrap(comm, "scatter")
    def scatter(
        original: Any, /, tensor: Any, devices: Any = None, chunk_sizes: Any = None, dim: int = 0, *a: Any, **k: Any
    ) -> Any:
        if uneven and chunk_sizes is None and devices and tensor.dim() > dim:
            chunk_sizes = uneven_chunks(tensor.size(dim), len(devices))
        chunks = original(tensor, devices, chunk_sizes, dim, *a, **k)
        values.met_uneven_chunks |= len({chunk.shape for chunk in chunks}) > 1
        return chunks


def _watch_dropout(turn_off: bool, values: Values) -> None:
    def drop(original: Any, /, input: Any, p: float = 0.5, training: Any = True, *args: Any, **kwargs: Any) -> Any:
        values.met_dropout |= bool(p and training)
        return original(input, p, training and not turn_off, *args, **kwargs)

    # Each GPU draws its own masks, so with dropout no split agrees with one GPU.
    for name in _DROPOUTS:
        wrap(functional, name)(drop)

    # Attention has dropout of its own, inside its kernel.
    @wrap(functional, "scaled_dot_product_attention")
    def attend(
        original: Any,
        /,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0,
        *a: Any,
        **k: Any,
    ) -> Any:
        values.met_dropout |= dropout_p > 0
        return original(query, key, value, attn_mask, 0.0 if turn_off else dropout_p, *a, **k)

    # So have RNNs.
    @wrap(nn.RNNBase, "__init__")
    def build(original: Any, layer: nn.RNNBase, /, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        values.met_dropout |= layer.dropout > 0
        layer.dropout = 0.0 if turn_off else layer.dropout


def _use_running_statistics(values: Values) -> None:
    """Make BatchNorm use its running statistics. A batch's statistics depend on how it is split."""

    @wrap(functional, "batch_norm")
    def normalise(
        original: Any, /, input: Any, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
        training: bool = False, *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        values.met_batch_norm |= training
        if running_mean is None:
            running_mean, running_var = (input.new_full(input.shape[1:2], fill).float() for fill in (0, 1))
        return original(input, running_mean, running_var, weight, bias, False, *args, **kwargs)
