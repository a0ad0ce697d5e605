"""Raises CUDA's errors for arguments that its kernels refuse and torch's meta kernels accept."""

from __future__ import annotations

from typing import Any

import torch

from dpdoctor.backends.simulated.kernels.signature import Signature
from dpdoctor.backends.simulated.tensors import CPU

_LABEL_TYPES = (torch.int64, torch.uint8)


def check(signature: Signature, values: list[Any]) -> None:
    if signature.name == "masked_fill_" and values[1].dtype != torch.bool:
        found = values[1].type().rpartition(".")[2].removesuffix("Tensor")
        raise RuntimeError(f"masked_fill only supports boolean masks, but got dtype {found}")
    if signature.name in ("fill_", "masked_fill_") and not isinstance(values[-1], torch.Tensor):
        # Raises if the type cannot hold the number, such as float16 and -1e9.
        torch.empty(2, dtype=values[0].dtype, device=CPU).fill_(values[-1])
    elif signature.name in ("nll_loss_forward", "nll_loss2d_forward") and values[1].dtype not in _LABEL_TYPES:
        found = values[1].type().removeprefix("torch.cuda.").removesuffix("Tensor")
        raise RuntimeError(f"expected scalar type Long but found {found}")
