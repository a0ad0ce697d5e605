"""Estimates a set-up's peak and step from the script's one run. They only decide which set-ups are run."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from functools import cache, cached_property

from dpdoctor.analysis.devices import room_on
from dpdoctor.analysis.headroom import top_of
from dpdoctor.analysis.phases import lead_process, steady_steps
from dpdoctor.analysis.timeline import Blocks
from dpdoctor.changes.estimates import with_fewer_rows
from dpdoctor.codemod.base import Case
from dpdoctor.commands.plan.recipes import Recipe
from dpdoctor.record.run import Run
from dpdoctor.record.work import Work
from dpdoctor.rules.engine import evidence_of, find_rule
from dpdoctor.strategies.ddp.memory import port_of
from dpdoctor.strategies.fsdp.estimate import as_fsdp
from dpdoctor.strategies.registry import MODEL_PHASES, phases_of

# What a change does to the kernels' time and to the host's in the passes. These are judged, and never reported.
_KERNELS = {"bf16": 0.45, "fp16": 0.45, "checkpointing": 1.3, "compile": 0.8}
_HOST = {"bf16": 1.3, "fp16": 1.3, "checkpointing": 1.4, "compile": 0.7}
_KERNELS_OF_A_MICRO_BATCH = 0.01
_SECONDS_TO_START, _SECONDS_AN_OP, _SECONDS_TO_COMPILE = 9.0, 5e-4, 45.0
_PASSES = (*MODEL_PHASES, "forward", "loss", "backward")
# The traffic beside DataParallel's. DDP hides most of its own behind the backward pass.
_TRAFFIC = {None: 1.0, "ddp": 0.3, "zero": 0.6, "fsdp2": 1.0}


class Estimator:
    def __init__(self, case: Case, seconds_a_run: float = 0.0) -> None:
        """`seconds_a_run` is what the script's own run took to simulate, which is long where its data loads slowly."""
        self._seconds_to_start = max(_SECONDS_TO_START, seconds_a_run)
        self._case, self._run, self._evidence = case, case.run, evidence_of(case.run)
        self._port = port_of(self._evidence.usages)
        self._base = cache(self._base_blocks)
        self._change = cache(lambda change: change.estimate(case))
        self.peaks = cache(self._peaks)

    def fill(self, recipe: Recipe) -> float:
        """Return the fullest GPU's peak as a share of its room."""
        return max(peak / room_on(device) for device, peak in zip(self._run.devices, self.peaks(recipe), strict=True))

    def _peaks(self, recipe: Recipe, times: int = 1) -> list[int]:
        """Return each GPU's peak. `times` shares the same batch among that many times as many GPUs."""
        blocks = self._base(recipe.base, times)
        for change in recipe.changes:
            blocks = self._change(change)(blocks)
        if times > 1:
            blocks = with_fewer_rows(times)(blocks)
        peaks = self._evidence.timeline.peaks(lambda _: blocks)
        if recipe.port and self._port:
            usage = self._port.usage
            ranks = {self._evidence.timeline.place_of(usage.process, device) for device in usage.typical.devices}
            # Under no_sync the gradients pile up beside DDP's buckets.
            extra = usage.trainable_bytes * (recipe.micro_batches > 1 and recipe.port != "fsdp2")
            peaks = [(max(peaks) + extra) * (place in ranks) for place in range(len(peaks))]
        widening = max(top_of(device) / max(device.peak_allocated_bytes, 1) for device in self._run.devices)
        return [round(peak * widening) for peak in peaks]

    def _base_blocks(self, base: Recipe, times: int) -> Blocks:
        blocks, port = self._evidence.timeline.blocks, self._port
        for rule in base.fixes:
            for diagnosis in find_rule(rule).check(self._evidence):
                blocks = diagnosis.what_if(blocks) if diagnosis.what_if else blocks
        if base.port is None or port is None:
            return blocks
        blocks = port.sharded(blocks, times) if base.port == "zero" else port.plain(blocks)
        # All ranks are alike, so one is replayed.
        blocks = blocks[port.usage.rows(blocks, port.usage.source_device)]
        if base.port == "fsdp2":
            return as_fsdp(port.usage.wrapper.layers, times * port.usage.replicas)(blocks)
        return blocks

    def seconds(self, recipe: Recipe) -> float:
        """Return a rough time for one batch, by which set-ups are put in order."""
        kernels = max((work.kernel_seconds for work in self._passes), default=0.0)
        kernels *= math.prod(_KERNELS.get(kind, 1.0) for kind in recipe.kinds)
        kernels *= 1 + _KERNELS_OF_A_MICRO_BATCH * (recipe.micro_batches - 1)
        host = self._in_one_process(recipe, [work.host for work in self._passes])
        traffic = self._seconds_in(*phases_of("inputs", "weights", "outputs", "gradients")) * _TRAFFIC[recipe.port]
        traffic *= 1 if recipe.port in ("ddp", "zero") else recipe.micro_batches
        return max(kernels, host) + traffic + self._seconds_in("optimizer", "other")

    def cost(self, recipe: Recipe) -> float:
        """Return about how many seconds it takes to simulate the set-up."""
        ops = self._in_one_process(recipe, [work.ops for work in self._passes]) * self._run.steps
        return self._seconds_to_start + _SECONDS_AN_OP * ops + _SECONDS_TO_COMPILE * ("compile" in recipe.kinds)

    def _in_one_process(self, recipe: Recipe, by_gpu: list[float]) -> float:
        """Return the host's work for a batch. DataParallel's replicas take turns in one interpreter."""
        work = max(by_gpu, default=0) if recipe.port else sum(by_gpu)
        return work * recipe.micro_batches * math.prod(_HOST.get(kind, 1.0) for kind in recipe.kinds)

    def _seconds_in(self, *phases: str) -> float:
        return sum(phase.seconds for phase in self._run.phases if phase.name in phases)

    @cached_property
    def _passes(self) -> list[Work]:
        """Return the work of a step's forward and backward passes, on each GPU of one process."""
        works: dict[int, Work] = defaultdict(Work)
        for spans in steady_steps(lead_process(self._run))[:1]:
            for span in (span for span in spans if span.phase in _PASSES):
                for device, work in (span.work or {}).items():
                    works[device] += work
        return list(works.values())


def batch_seconds(run: Run, original: Run, micro_batches: int) -> float | None:
    """Return the time for one of the original's batches. A framework's micro-batches each count as a step."""
    is_split_in_steps = _steps_to_an_update(run) > math.sqrt(micro_batches) * _steps_to_an_update(original)
    return run.busy_seconds * (micro_batches if is_split_in_steps else 1) or None


def _steps_to_an_update(run: Run) -> float:
    updates = max((optimizer.steps for trace in run.processes for optimizer in trace.optimizers), default=0)
    return run.steps / max(updates, 1)


def without_failure(run: Run) -> Run:
    """Return a run with no limit as it ended itself. Its diagnosis gave it the errors of the run that had one."""
    traces = [dataclasses.replace(trace, error=None, out_of_memory=None) for trace in run.processes]
    return dataclasses.replace(run, processes=traces)
