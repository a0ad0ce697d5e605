"""Gives a script a smaller batch than it asks for, so that real values cost less."""

from __future__ import annotations

import argparse
import re
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data.dataloader import _BaseDataLoaderIter

from dpdoctor.backends.tensors import tensors_in
from dpdoctor.compat.patch import wrap
from dpdoctor.record.proof import SmallerBatch

_BATCH_OPTION = re.compile(r"((train|training|global|total)_)?(batch(_?size)?|bsz?)", re.IGNORECASE)


def impose(smaller: SmallerBatch) -> None:
    if smaller.has_loader:
        _cut_batches(smaller)
    else:
        _lower_option(smaller)

    # BatchNorm has no statistics of a single value, as after pooling in a chunk of one row.
    @wrap(functional, "batch_norm")
    def normalise(
        original: Any, /, input: Any, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
        training: bool = False, *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        training = training and (input.numel() > input.size(1) or running_mean is None)
        return original(input, running_mean, running_var, weight, bias, training, *args, **kwargs)

    @wrap(nn.DataParallel, "__init__")
    def build(original: Any, wrapper: nn.DataParallel[nn.Module], /, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        wrapper.device_ids = wrapper.device_ids[: max(smaller.replicas, 2)]

    # The run must not take the time and memory of a batch that came by another way.
    @wrap(nn.DataParallel, "forward")
    def forward(original: Any, wrapper: nn.DataParallel[nn.Module], /, *args: Any, **kwargs: Any) -> Any:
        rows = [t.size(wrapper.dim) for _, t in tensors_in((args, kwargs)) if t.dim() > wrapper.dim]
        if torch.is_grad_enabled() and rows and min(rows) >= smaller.instead_of_rows:
            raise RuntimeError("The batch cannot be made smaller.")
        return original(wrapper, *args, **kwargs)


def _cut_batches(smaller: SmallerBatch) -> None:
    """Keep the first samples of each batch. Loaders keep their lengths, and larger batches their proportions."""

    @wrap(_BaseDataLoaderIter, "_next_index")
    def next_index(original: Any, iterator: Any) -> Any:
        indices = original(iterator)
        if not (iterator._auto_collation and isinstance(indices, list)):
            return indices
        return indices[: max(smaller.samples, len(indices) * smaller.samples // smaller.instead_of)]


def _lower_option(smaller: SmallerBatch) -> None:
    @wrap(argparse.ArgumentParser, "parse_known_args")
    def parse(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        options, rest = original(*args, **kwargs)
        for name, value in list(getattr(options, "__dict__", {}).items()):
            if _BATCH_OPTION.fullmatch(name) and type(value) is int and value == smaller.instead_of:
                setattr(options, name, smaller.samples)
        return options, rest
