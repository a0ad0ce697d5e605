"""The set-ups that could be tried, before any is written."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from dpdoctor.analysis.batch import rows_on_a_gpu
from dpdoctor.changes.base import SourceChange
from dpdoctor.changes.catalog import Accumulation, Checkpointing, Compile, precision_for
from dpdoctor.record.run import Run
from dpdoctor.rules.engine import find_rule

PORTS = ("ddp", "zero", "fsdp2")
# What --without takes.
NAMES = ("patches", *PORTS, "bf16", "fp16", "accumulate", "checkpointing", "compile")
# These patch what only DataParallel does.
_GONE_AFTER_A_PORT = ("loss-on-output-device", "unused-gathered-output", "input-on-gpu0")
_MAX_MICRO_BATCHES = 256


@dataclass(frozen=True)
class Recipe:
    # The rules whose patches come first.
    fixes: tuple[str, ...] = ()
    port: str | None = None
    changes: tuple[SourceChange, ...] = ()

    @property
    def base(self) -> Recipe:
        """Return what the changes are made on."""
        return dataclasses.replace(self, changes=())

    @property
    def names(self) -> list[str]:
        port = ["ddp", "zero"] if self.port == "zero" else filter(None, [self.port])
        return [*self.fixes, *port, *(change.name for change in self.changes)]

    @property
    def title(self) -> str:
        return " + ".join(self.names) or "as it stands"

    @property
    def size(self) -> int:
        """Return a measure of how much it asks of the user. A port changes many lines, and the command."""
        return len(self.fixes) + len(self.changes) + (2 + PORTS.index(self.port) if self.port else 0)

    @property
    def micro_batches(self) -> int:
        return next((change.count for change in self.changes if isinstance(change, Accumulation)), 1)

    def with_micro_batches(self, count: int) -> Recipe:
        others = tuple(change for change in self.changes if not isinstance(change, Accumulation))
        return dataclasses.replace(self, changes=others + (Accumulation(count),) * (count > 1))

    @property
    def kinds(self) -> frozenset[str]:
        """Return the changes' names, without the number of micro-batches."""
        return frozenset(map(kind_of, self.changes))


def kind_of(change: SourceChange) -> str:
    return change.name.partition("-")[0]


def splits_with_data_parallel(run: Run) -> bool:
    return all(trace.rank is None for trace in run.processes) and any(
        len(call.devices) > 1 for trace in run.processes for call in trace.calls
    )


def recipes_for(run: Run, without: Collection[str]) -> Iterator[Recipe]:
    """Yield every combination that could apply to the run, which must have had no limit on its memory."""
    findings = (found for found in run.findings if found.kind == "memory" and found.severity != "note")
    patched = tuple(dict.fromkeys(found.rule for found in findings if find_rule(found.rule).has_codemod))
    ports = [port for port in PORTS if port not in without and not (port == "zero" and "ddp" in without)]
    has_state = any(optimizer.state_bytes for trace in run.processes for optimizer in trace.optimizers)
    ports = [port for port in ports if splits_with_data_parallel(run) and (has_state or port != "zero")]
    groups: list[list[SourceChange]] = [[precision_for(run)], _accumulations(run), [Checkpointing()], [Compile()]]
    choices = [[None, *(change for change in group if kind_of(change) not in without)] for group in groups]
    for port in (None, *ports):
        fixes = tuple(rule for rule in patched if not (port and rule in _GONE_AFTER_A_PORT))
        for chosen in itertools.product(*choices):
            changes = tuple(filter(None, chosen))
            is_compiled = Compile() in changes
            if not (is_compiled and (port == "fsdp2" or (port is None and splits_with_data_parallel(run)))):
                yield Recipe((), port, changes)
                yield from [Recipe(fixes, port, changes)] if fixes and "patches" not in without else []


def _accumulations(run: Run) -> list[SourceChange]:
    most = min(rows_on_a_gpu(run), _MAX_MICRO_BATCHES)
    counts = {2**power for power in range(1, most.bit_length())} | {most}
    return [Accumulation(count) for count in sorted(counts) if count > 1]
