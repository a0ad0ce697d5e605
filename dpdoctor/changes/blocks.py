"""Chooses the repeated blocks of a model whose checkpointing saves the most."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from dpdoctor.codemod.syntax.source import NoPatch
from dpdoctor.record.basics import Site
from dpdoctor.record.proof import ModuleCall

SEQUENTIAL = "torch.nn.modules.container:Sequential"
# Of all that the forward pass keeps. A block that saves less is not worth its lines, or its second forward pass.
_LEAST_SAVING = 0.1
# These matter only where the block itself is called. The others matter anywhere beneath it.
_OF_THE_CALL = ("changes its input", "is given", "has a forward")


@dataclass
class RepeatedBlock:
    """The calls of one class, or of the `nn.Sequential`s that one line builds."""

    calls: list[ModuleCall] = field(default_factory=list)
    # The calls' own ids, and those of all calls beneath them.
    covered: set[int] = field(default_factory=set)
    obstacle: str | None = None
    has_batch_norm: bool = False

    @property
    def name(self) -> str:
        return self.calls[0].kind.partition(":")[2]

    @property
    def freed_bytes(self) -> int:
        return sum(call.kept_bytes - call.output_bytes for call in self.calls)

    @property
    def largest_bytes(self) -> int:
        """Return what the backward pass holds while it computes one block again."""
        return max(call.kept_bytes - call.output_bytes for call in self.calls)

    @property
    def saving(self) -> int:
        return self.freed_bytes - self.largest_bytes


def kept_bytes(passes: Sequence[Sequence[ModuleCall]]) -> int:
    return sum(calls[0].kept_bytes for calls in passes)


def chosen_blocks(passes: Sequence[Sequence[ModuleCall]]) -> list[RepeatedBlock]:
    """Return blocks of which none lies within another. Raise NoPatch if none is worth it."""
    chosen: list[RepeatedBlock] = []
    least = max(1, _LEAST_SAVING * kept_bytes(passes))
    worthy = [block for block in sorted(_blocks(passes), key=lambda block: -block.saving) if block.saving >= least]
    for block in worthy:
        if block.obstacle is None and all(block.covered.isdisjoint(other.covered) for other in chosen):
            chosen.append(block)
    if not chosen and worthy:
        raise NoPatch(f"The repeated block {worthy[0].name} cannot be computed twice: {worthy[0].obstacle}.")
    if not chosen:
        raise NoPatch("The model has no repeated block that keeps much for the backward pass.")
    return chosen


def _blocks(passes: Sequence[Sequence[ModuleCall]]) -> Iterator[RepeatedBlock]:
    blocks: dict[str | Site | None, RepeatedBlock] = defaultdict(RepeatedBlock)
    for calls in passes:
        for call in calls:
            own = blocks[_key(call)]
            own.calls.append(call)
            for outer in _outwards(calls, call):
                block = blocks[_key(outer)]
                block.covered.add(id(call))
                block.has_batch_norm |= call.is_batch_norm
                if call.obstacle and (outer is call or not call.obstacle.startswith(_OF_THE_CALL)):
                    block.obstacle = block.obstacle or f"{own.name} {call.obstacle}"
                elif block is own and outer is not call:
                    block.obstacle = f"{own.name} holds another of its kind"
    for key, block in blocks.items():
        first = block.calls[0]
        # A class that a library makes as it runs cannot be imported.
        can_be_named = first.code_at or not any(part in first.kind for part in ("<locals>", "transformers_modules"))
        if key is not None and len(block.calls) > 1 and first.has_children and can_be_named:
            yield block


def _key(call: ModuleCall) -> str | Site | None:
    return call.built_at if call.kind == SEQUENTIAL else call.kind


def _outwards(calls: Sequence[ModuleCall], call: ModuleCall) -> Iterator[ModuleCall]:
    yield call
    while call.parent is not None:
        yield (call := calls[call.parent])
