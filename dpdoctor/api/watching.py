"""Measures a few steps in the process that is already running them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from dpdoctor.api.result import Result
from dpdoctor.commands.assemble import assemble
from dpdoctor.commands.settings import Options, check_platform, make_plan
from dpdoctor.launch.nvml import Nvml, Sampler
from dpdoctor.launch.outcome import Outcome
from dpdoctor.launch.sandbox.changes import Writes
from dpdoctor.launch.target import Target
from dpdoctor.launch.visibility import visible_physical_gpus


@contextlib.contextmanager
def watch() -> Iterator[Result]:
    """Measure the block's training steps on real GPUs. The result fills in when the block ends, however it ends.

    The block is not stopped, and its writes are not guarded. The allocator's peak counters are reset.
    """
    check_platform()
    from dpdoctor.rules.engine import diagnose
    from dpdoctor.tracker import in_process
    from dpdoctor.tracker.exit_handler import new_trace

    in_process.check_can_watch()
    nvml, result, target = Nvml(), Result(None), Target(["dpdoctor.watch()"], [""])
    physical_gpus = visible_physical_gpus(nvml.physical_gpus(), in_process.device_uuids)
    plan = make_plan(Options("cuda", steps="all", allow_writes=True), target, physical_gpus, None)
    trace = new_trace()
    sampler = Sampler(nvml, {os.getpid()})
    try:
        with sampler, in_process.tracking(plan.settings, trace):
            yield result
    finally:
        for usage in sampler.usage.values():
            # What the GPU held before the block was mostly this process's own.
            usage.used_before_bytes = 0
        run = assemble(
            target, plan, Outcome("exited", trace.pid, int(bool(trace.error)), [trace], Writes(), sampler.usage, None)
        )
        diagnose(run)
        result._finished = run
