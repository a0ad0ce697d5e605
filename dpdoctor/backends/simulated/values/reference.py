"""Real gradients for the fused kernels, from torch's own CPU forward passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

_AUTOGRAD = (torch._C.DispatchKey.AutogradFunctionality, torch._C.DispatchKey.ADInplaceOrView)


def gradients_of(
    forward: Callable[..., Sequence[torch.Tensor]], inputs: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor]
) -> Sequence[torch.Tensor]:
    # Kernels run with autograd shut out.
    included, excluded = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    for key in _AUTOGRAD:
        excluded = excluded.remove(key)
    with torch._C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
        leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(forward(*leaves), leaves, incoming, materialize_grads=True)
