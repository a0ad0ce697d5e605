"""Tensors from earlier steps stay on the GPU, so memory grows with every step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from dpdoctor.analysis.devices import room_on
from dpdoctor.analysis.fix_text import at, comment
from dpdoctor.analysis.memory.growth import Leak, leaks, without_leaks
from dpdoctor.analysis.timeline import Blocks
from dpdoctor.analysis.usage import under_trainer
from dpdoctor.record.run import Run
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.units import MIB, format_size

_MIN_GROWTH = MIB // 2
# A script that was stopped early is taken to run for at least this long.
_STEPS_FORESEEN = 100

EXAMPLE = "kept.append(outputs.detach().cpu())"


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    run = evidence.run
    every = [
        leak for place, trace in enumerate(run.processes) for leak in leaks(evidence.timeline.blocks, place, trace)
    ]
    for evaluating in (False, True):
        found = [leak for leak in every if leak.evaluating == evaluating]
        if found:
            yield from _diagnose(evidence, found)


def _diagnose(evidence: Evidence, found: list[Leak]) -> Iterator[Diagnosis]:
    def what_if(blocks: Blocks) -> Blocks:
        return without_leaks(blocks, found)

    run, rates = evidence.run, Counter[tuple[int, int]]()
    for leak in found:
        rates[leak.process, leak.device] += round(leak.bytes_a_round)
    place, rate = rates.most_common(1)[0]
    if rate < _MIN_GROWTH:
        return
    leak = max((leak for leak in found if (leak.process, leak.device) == place), key=lambda leak: leak.bytes_a_round)
    is_open_ended = run.script.ending != "finished" and not leak.evaluating
    cost = max(evidence.timeline.saving(what_if), rate * _STEPS_FORESEEN if is_open_ended else 0)
    severity = evidence.memory_severity(cost) or (None if leak.evaluating else "note")
    if severity is None:
        return
    device = evidence.device(*place)
    unit, units = ("batch", "batches") if leak.evaluating else ("step", "steps")
    last = leak.rounds + max(0, room_on(device) - device.peak_allocated_bytes) // rate + 1
    message = (
        f"What this line makes is kept: {leak.rounds} {units}' worth was alive at once, and GPU {device.index} grows "
        f"by {format_size(rate)} a {unit}. If nothing limits it, that GPU's {format_size(room_on(device))} run out at "
        f"about {unit} {last:,}."
    )
    yield Diagnosis(severity, leak.site, message, _fix(run, leak), what_if)


def _fix(run: Run, leak: Leak) -> str:
    if leak.evaluating and under_trainer(run.processes[leak.process]):
        return comment("Set eval_accumulation_steps=1 in TrainingArguments.")
    prose = (
        f"Find where the script stores what is made{at(leak.site)}: a list, a running total or a hook. A stored loss "
        "or output keeps its graph. Unless a later backward pass needs it, store loss.item(), or a copy on the host:"
    )
    return f"{comment(prose)}\n{EXAMPLE}"


RULE = Rule("tensors-kept-across-steps", "memory", check)
