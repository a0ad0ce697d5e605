"""Python's work for the replicas fills the step, and the GPUs wait for it."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.fix_text import comment
from dpdoctor.analysis.usage import is_trained
from dpdoctor.record.run import Severity
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.python_bound_replicas import loops
from dpdoctor.strategies.ddp.port import port_code
from dpdoctor.strategies.dp.speed.one_gpu import WORTHWHILE, one_gpu_would_do
from dpdoctor.strategies.dp.speed.step import FAST_HOST, FAVOURABLE, WEIGHT_PHASES, Step
from dpdoctor.units import counted, format_seconds

# Below this it is the wrapper's fixed overhead, which `too-small-to-split` covers.
_MIN_SECONDS = 4e-3
_HEALTHY_SPEED_UP = 1.5


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    step = evidence.step
    if step is None or not step.is_complete or not is_trained(step.lead[1]):
        return
    # Tuning has a rule of its own, and would dwarf every other cost.
    untuned, ddp = step.untuned(), step.under_ddp()
    fast, at_best = untuned.under(FAST_HOST), untuned.under(FAVOURABLE).gain()
    usage, loop = loops.main_loop(step) or (step.lead[0], None)
    # DDP pays for a backward pass's ops too, but one call in place of a loop does not.
    python = fast.total("apply", *WEIGHT_PHASES, *["backward"] * bool(loop)).host
    if python < max(fast.busy_seconds / 2, step.pace * _MIN_SECONDS) or at_best >= _HEALTHY_SPEED_UP:
        return
    if not loop and ddp.under(FAST_HOST).busy_seconds > 0.7 * fast.busy_seconds:
        return
    severity: Severity = "warning" if at_best < 1 else "note"
    needs_one_gpu_only = one_gpu_would_do(evidence.run, untuned)
    if needs_one_gpu_only and severity == "note":
        # `too-small-to-split` gives way to a warning, but not to a note.
        return
    fix, saving = port_code(evidence.run, usage), step.saving(ddp)
    if needs_one_gpu_only and step.gain(ddp) < WORTHWHILE:
        fix += "\n" + comment(
            "At this batch one GPU is about as fast as DDP. For that, give the wrapper only that GPU "
            f"or, if the script names no GPUs, run it with CUDA_VISIBLE_DEVICES={usage.source_device}."
        )
    site, message = usage.wrapper.site, _message(step)
    if loop:
        site, message, fix = loop.loop, f"{loops.about(loop)} {message}", f"{comment(loops.advice(loop))}\n{fix}"
    yield Diagnosis(severity, site, message, fix, saves_seconds=saving, basis="estimated", usage=usage)


def _message(step: Step) -> str:
    weights, threads = step.total(*WEIGHT_PHASES), step.total("apply")
    tensors = sum(layer.tensors for usage, _ in step.calls for layer in usage.wrapper.layers)
    text = (
        f"Python takes about {format_seconds(weights.host + threads.host)} of a {format_seconds(step.seconds)} step: "
        f"{format_seconds(weights.host)} to replicate and reduce {counted(tensors, 'tensor')} for each of "
        f"{step.replicas} GPUs, and {format_seconds(threads.host)} while their threads take turns at the GIL for some "
        f"{counted(threads.ops, 'op')} each."
    )
    if threads.planning > step.seconds / 10:
        text += f" The new threads also plan each convolution again ({format_seconds(threads.planning)})."
    ddp, alone = (format_seconds(changed.seconds) for changed in (step.under_ddp(), step.on_one_gpu()))
    return f"{text} DDP would take about {ddp}, and one GPU {alone}."


RULE = Rule("python-bound-replicas", "speed", check, ports_to="DDP")
