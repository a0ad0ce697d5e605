"""Sets the runs of one job under different strategies side by side."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from dpdoctor.analysis import speed
from dpdoctor.analysis.cures import largest_shard
from dpdoctor.analysis.phases import steady_steps
from dpdoctor.analysis.timeline import Blocks, Timeline, freed_by, scaled
from dpdoctor.analysis.usage import usages
from dpdoctor.record.results import Arm, Comparison
from dpdoctor.record.run import Run

BUCKET_VIEW = "gradient_as_bucket_view"
ZERO = "ZeroRedundancyOptimizer"


def ran(run: Run) -> bool:
    return run.script.ending in ("finished", "stopped") and run.highest_peak > 0


def samples_per_step(run: Run) -> int | None:
    return _usual([trace.samples_by_step for trace in run.processes])


def wrapped_rows_per_step(run: Run) -> int | None:
    return _usual([trace.wrapped_rows_by_step for trace in run.processes])


def _usual(counts: list[dict[int, int]]) -> int | None:
    """The commonest total of a step over all processes, and the largest of equally common ones."""
    steps: Counter[int] = Counter()
    for by_step in counts:
        steps.update(by_step)
    return max(Counter(steps.values()).items(), key=lambda pair: pair[::-1])[0] if steps else None


def add_figures(comparison: Comparison, dp: Run) -> None:
    """`dp` is the script as written, which the cost model reads even if it is not among the arms."""
    comparison.arms = {name: _arm(run) for name, run in comparison.runs.items() if ran(run)}
    arms = comparison.arms
    if comparison.speed_is_measured:
        if "single" in arms and (alone := arms["single"].step_seconds):
            for arm in arms.values():
                arm.speed_up = [alone / arm.step_seconds] * 2 if arm.step_seconds else []
    elif ran(dp):
        for name, estimate in _estimated_speed_ups(dp).items():
            if name in arms:
                arms[name].speed_up = estimate
    if "ddp" in arms:
        comparison.ddp_options = _ddp_options(comparison.runs["ddp"])


def _arm(run: Run) -> Arm:
    lead = max(run.processes, key=lambda trace: trace.steps)
    # A simulation's wait for data is real time on a host that is busy simulating.
    left_out = ("data",) if run.backend == "simulated" else ()
    steps = [sum(span.seconds for span in spans if span.phase not in left_out) for spans in steady_steps(lead)]
    seconds = sum(phase.seconds for phase in run.phases if phase.name not in left_out)
    spread = [min(*steps, seconds), max(*steps, seconds)] if steps else []
    return Arm(samples_per_step(run), _moved_bytes(run), seconds or None, spread)


def _moved_bytes(run: Run) -> int:
    """Between GPUs, in a step."""
    ranks = [trace for trace in run.processes if trace.rank is not None]
    if ranks:
        wrappers = [wrapper for wrapper in ranks[0].wrappers if wrapper.kind == "DistributedDataParallel"]
        gradients = sum(layer.parameter_bytes - layer.frozen_bytes for w in wrappers for layer in w.layers)
        # A ring sends every part round twice: once to sum it, and once to share the sum.
        return 2 * (len(ranks) - 1) * gradients
    trace = run.processes[0]
    spans = next(iter(steady_steps(trace)), [])
    calls = {span.call for span in spans}
    uploads = sum(t.bytes for call in trace.calls if call.id in calls for t in call.inputs if t.device is None)
    return max(0, sum(sum(span.moved_bytes.values()) for span in spans) - uploads)


def _estimated_speed_ups(dp: Run) -> Mapping[str, list[float]]:
    model, as_written = speed.speed_of(dp, list(usages(dp))), speed.speed_up(dp)
    if model is None or as_written is None:
        return {}
    conditions = (speed.UNFAVOURABLE, speed.AS_MEASURED, speed.FAVOURABLE)
    gains = [model.under(each).one_gpu() / model.under(each).ddp() for each in conditions]
    most = float(model.work.lead.replicas)
    high = most if speed.misses_work(dp, model) else min(max(gains), most)
    return {"single": [1.0, 1.0], "dp": list(as_written), "ddp": [min(*gains, high), high]}


def _ddp_options(run: Run) -> dict[str, int]:
    timeline = Timeline(run)

    def bucket_view(blocks: Blocks) -> Blocks:
        # A gradient is copied into its bucket as soon as it is made.
        return freed_by(
            blocks, (blocks["category"] == "gradient") & (blocks["phase"] == "backward"), blocks["born"] + 1.5
        )

    options = {BUCKET_VIEW: max(timeline.peaks(bucket_view))}
    stateful = [optimizer for optimizer in run.processes[0].optimizers if optimizer.state_bytes]
    largest = max(stateful, key=lambda optimizer: optimizer.state_bytes, default=None)
    shard = largest_shard(largest.parameter_sizes, len(run.processes)) if largest else 1.0

    def zero(blocks: Blocks) -> Blocks:
        return scaled(blocks, blocks["category"].isin(["optimizer-state", "optimizer-temporary"]), shard)

    return options | {ZERO: max(timeline.peaks(zero)), "both": max(timeline.peaks(zero, bucket_view))}
