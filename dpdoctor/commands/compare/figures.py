"""Sets the runs of one job under different strategies side by side."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Mapping

from dpdoctor.analysis.layers import trainable_bytes
from dpdoctor.analysis.memory.optimizers import is_optimizers, largest_shard, with_most_state
from dpdoctor.analysis.phases import steady_steps
from dpdoctor.analysis.problems import is_whole
from dpdoctor.analysis.timeline import Blocks, Timeline, scaled
from dpdoctor.analysis.usage import usages
from dpdoctor.record.results import Arm, Comparison
from dpdoctor.record.run import Run
from dpdoctor.strategies.ddp.memory import moved_into_buckets
from dpdoctor.strategies.dp.speed.estimate import WORST_TO_BEST, misses_work, speed_of, speed_up

BUCKET_VIEW = "gradient_as_bucket_view"
ZERO = "ZeroRedundancyOptimizer"


def samples_per_step(run: Run) -> int | None:
    return _usual([trace.samples_by_step for trace in run.processes])


def wrapped_rows_per_step(run: Run) -> int | None:
    return _usual([trace.wrapped_rows_by_step for trace in run.processes])


def _usual(counts: list[dict[int, int]]) -> int | None:
    """The commonest total of a step over all processes, and the largest of equally common ones."""
    steps: Counter[int] = Counter()
    for by_step in counts:
        steps.update(by_step)
    return max(statistics.multimode(steps.values()), default=None)


def add_figures(comparison: Comparison, dp: Run) -> None:
    """`dp` is the script as written, which the cost model reads even if it is not among the arms."""
    comparison.arms = {name: _arm(run) for name, run in comparison.runs.items() if is_whole(run)}
    arms = comparison.arms
    if comparison.speed_is_measured:
        if "single" in arms and (alone := arms["single"].step_seconds):
            for arm in arms.values():
                arm.speed_up = [alone / arm.step_seconds] * 2 if arm.step_seconds else []
    elif is_whole(dp):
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
        gradients = sum(trainable_bytes(wrapper.layers) for wrapper in wrappers)
        # A ring sends every part round twice: once to sum it, and once to share the sum.
        return 2 * (len(ranks) - 1) * gradients
    trace = run.processes[0]
    spans = next(iter(steady_steps(trace)), [])
    calls = {span.call for span in spans}
    uploads = sum(t.bytes for call in trace.calls if call.id in calls for t in call.inputs if t.device is None)
    return max(0, sum(sum(span.moved_bytes.values()) for span in spans) - uploads)


def _estimated_speed_ups(dp: Run) -> Mapping[str, list[float]]:
    speed = speed_of(dp, list(usages(dp)))
    if speed is None:
        return {}
    gains = [speed.under(each).one_gpu() / speed.under(each).ddp() for each in WORST_TO_BEST]
    most = float(speed.work.lead.replicas)
    high = most if misses_work(dp, speed) else min(max(gains), most)
    return {"single": [1.0, 1.0], "dp": list(speed_up(dp, speed)), "ddp": [min(*gains, high), high]}


def _ddp_options(run: Run) -> dict[str, int]:
    timeline = Timeline(run)
    shard = largest_shard(with_most_state(run.processes[0]), len(run.processes))

    def bucket_view(blocks: Blocks) -> Blocks:
        return moved_into_buckets(blocks, (blocks["category"] == "gradient") & (blocks["phase"] == "backward"))

    def zero(blocks: Blocks) -> Blocks:
        return scaled(blocks, is_optimizers(blocks), shard)

    options = {BUCKET_VIEW: [bucket_view], ZERO: [zero], "both": [zero, bucket_view]}
    return {option: max(timeline.peaks(*changes)) for option, changes in options.items()}
