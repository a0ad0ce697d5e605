"""Completes the trace of a process that was killed on a real GPU, as a rank is in a hang."""

from __future__ import annotations

from collections.abc import Iterable

from dpdoctor.backends.simulated.cublas_workspaces import Workspaces
from dpdoctor.record.exchange import release_of
from dpdoctor.record.trace import Trace


def name_cublas_workspaces(traces: Iterable[Trace]) -> None:
    """Know cuBLAS's workspaces by their sizes. A process finds them for certain only as it ends, by freeing them."""
    for trace in traces:
        if trace.ending != "running" or trace.torch is None:
            continue
        last_step = max((span.step for span in trace.spans), default=0)
        for gpu in trace.gpus:
            known = Workspaces.of(release_of(trace.torch), (gpu.capability[0], gpu.capability[1]), {})
            sizes = known.taken(by_lt=True).values() if known.are_kept else ()
            for block in trace.blocks:
                # A step's own results are alive at its end too, and the next step replaces them.
                has_lasted = block.died is None and 0 < block.step < max(last_step, 2)
                if has_lasted and block.device == gpu.index and block.role is None and block.requested in sizes:
                    block.role = "workspace"
