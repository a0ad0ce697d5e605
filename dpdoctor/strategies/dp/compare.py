"""The DataParallel arm of `compare`, which is the script as it is written."""

from __future__ import annotations

from dpdoctor.analysis.phases import steady_steps
from dpdoctor.analysis.usage import usages
from dpdoctor.record.run import Run
from dpdoctor.strategies.arms import StrategyArm
from dpdoctor.strategies.dp.speed.stages import step_of


class Arm(StrategyArm):
    def run(self) -> Run:
        return self.original

    def estimated_speed_up(self, centre: float | None) -> list[float]:
        step = step_of(self.original, list(usages(self.original)))
        return step.gain_range(step, centre) if step else []

    def moved_bytes(self, run: Run) -> int:
        trace = run.processes[0]
        spans = next(iter(steady_steps(trace)), [])
        calls = {span.call for span in spans}
        uploads = sum(t.bytes for call in trace.calls if call.id in calls for t in call.inputs if t.device is None)
        return max(0, sum(sum(span.moved_bytes.values()) for span in spans) - uploads)
