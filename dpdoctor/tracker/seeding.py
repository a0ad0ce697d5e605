"""Seeds each process before the script starts, so that the same input gives the same figures."""

from __future__ import annotations

import itertools
import os
import random
import zlib
from types import ModuleType
from typing import Any

from dpdoctor.compat.imports import when_imported
from dpdoctor.compat.patch import wrap

_LINEAGE = "DPDOCTOR_LINEAGE"


def seed_process(copy: int, rank_0_as_alone: bool = False) -> None:
    """Seed each rank differently, as if unseeded. A seed that the script sets comes later, and wins."""
    lineage = os.environ.get(_LINEAGE, "")
    ranks = [os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK")]
    # The proof of a port sets rank 0 beside the script as one process.
    ranks = ["", ""] if rank_0_as_alone and ranks[0] == "0" else ranks
    seed = zlib.crc32(repr((copy, lineage, ranks)).encode())
    random.seed(seed)
    when_imported("numpy.random", lambda module: module.seed(seed))
    when_imported("torch", lambda torch: torch.default_generator.manual_seed(seed))

    def number_the_children(process: ModuleType) -> None:
        born = itertools.count()

        # Spawned ranks have no variable of their own to tell them apart.
        @wrap(process.BaseProcess, "start")
        def start(original: Any, child: Any) -> None:
            os.putenv(_LINEAGE, f"{lineage}.{next(born)}")
            try:
                original(child)
            finally:
                os.putenv(_LINEAGE, lineage)

    when_imported("multiprocessing.process", number_the_children)
