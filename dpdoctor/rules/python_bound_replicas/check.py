"""Python's work for the replicas fills the step, and the GPUs wait for it."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.record.run import Severity
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.strategies.ddp.port import ddp_code
from dpdoctor.strategies.dp.speed.estimate import FAST_HOST, FAVOURABLE, Speed, misses_work
from dpdoctor.strategies.dp.speed.one_gpu import WORTHWHILE, one_gpu_would_do
from dpdoctor.units import counted, format_seconds

# Below this it is the wrapper's fixed overhead, which `too-small-to-split` covers.
_LEAST_SECONDS = 4e-3
_HEALTHY_SPEED_UP = 1.5


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    speed = evidence.speed
    if speed is None or not speed.work.lead.trained or misses_work(evidence.run, speed):
        return
    speed = speed.untuned()
    fast = speed.under(FAST_HOST)
    python, step = fast.python(), fast.data_parallel()
    at_best = speed.under(FAVOURABLE).gain()
    if python < max(step / 2, _LEAST_SECONDS) or fast.ddp() > 0.7 * step or at_best >= _HEALTHY_SPEED_UP:
        return
    usage = speed.work.lead.usage
    severity: Severity = "warning" if at_best < 1 else "note"
    needs_one_gpu_only = one_gpu_would_do(evidence.run, speed)
    if needs_one_gpu_only and severity == "note":
        # `too-small-to-split` gives way to a warning, but not to a note.
        return
    fix, saving = ddp_code(evidence.run, usage), speed.data_parallel() - speed.ddp()
    if needs_one_gpu_only and speed.one_gpu() / speed.ddp() < WORTHWHILE:
        fix += f"\n# Or run it with CUDA_VISIBLE_DEVICES={usage.home}: at this batch, one GPU is about as fast as DDP."
    yield Diagnosis(severity, usage.wrapper.site, _message(speed), fix, saves_seconds=saving, basis="estimated")


def _message(speed: Speed) -> str:
    passes, replicas = speed.work.passes, speed.work.lead.replicas
    text = (
        f"Python takes about {format_seconds(speed.python())} of a {format_seconds(speed.data_parallel())} step: "
        f"{format_seconds(sum(speed.replicating(one) + speed.reducing(one) for one in passes))} to replicate and "
        f"reduce {counted(sum(one.tensors for one in passes), 'tensor')} for each of {replicas} GPUs, and "
        f"{format_seconds(sum(map(speed.taking_turns, passes)))} while their threads take turns at the GIL for some "
        f"{counted(sum(one.ops.count for one in passes), 'op')} each."
    )
    planning = sum(map(speed.planning, passes))
    if planning > speed.data_parallel() / 10:
        text += f" The new threads also plan each convolution again ({format_seconds(planning)})."
    return f"{text} DDP would take about {format_seconds(speed.ddp())}, and one GPU {format_seconds(speed.one_gpu())}."


RULE = Rule("python-bound-replicas", "speed", check)
