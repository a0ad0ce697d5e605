"""Which workspaces a matrix product takes from the allocator. That differs between releases of torch."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from dpdoctor.units import KIB, MIB

Library = Literal["cublas", "lt"]


@dataclass(frozen=True)
class Workspaces:
    size: int
    lt_size: int
    # Each thread and stream keeps its own. Otherwise a product frees its workspace when it returns.
    are_kept: bool
    # cuBLASLt uses cuBLAS's.
    are_shared: bool

    @classmethod
    def of(cls, release: tuple[int, ...], capability: tuple[int, int], sizes_set: Mapping[Library, int]) -> Workspaces:
        """Return this release's workspaces. `sizes_set`, from `torch.backends.cuda`, win over the environment's."""
        is_large = capability[0] in ((9, 10, 12) if release >= (2, 12) else (9,))
        pairs = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
        pairs = pairs or ([(4096, 8)] if is_large else [(4096, 2), (16, 8)])
        size = sizes_set.get("cublas", sum(int(kib) * KIB * int(count) for kib, count in pairs))
        lt_kib = os.environ.get("CUBLASLT_WORKSPACE_SIZE", "")
        lt_size = sizes_set.get("lt", int(lt_kib) * KIB if lt_kib.isdecimal() else MIB)
        are_kept = release < (2, 15) or _switch("TORCH_CUBLAS_WORKSPACE_CACHE", False)
        are_shared = are_kept and _switch("TORCH_CUBLASLT_UNIFIED_WORKSPACE", release >= (2, 12))
        return cls(size, min(lt_size, size) if are_shared else lt_size, are_kept, are_shared)

    def taken(self, by_lt: bool) -> dict[Library, int]:
        """Return the sizes that a product needs, in the order in which it takes them."""
        if not by_lt or self.are_shared:
            return {"cublas": self.size}
        # Torch 2.11 takes both. Later releases that are told not to share may take only cuBLASLt's.
        return {"cublas": self.size, "lt": self.lt_size} if self.are_kept else {"lt": self.lt_size}


def _switch(variable: str, default: bool) -> bool:
    return {"0": False, "1": True}.get(os.environ.get(variable, ""), default)
