"""The one-GPU arm of `compare`."""

from __future__ import annotations

from dpdoctor.record.run import Run
from dpdoctor.strategies.arms import StrategyArm
from dpdoctor.strategies.single.conversion import OnOneGpu


class Arm(StrategyArm):
    def run(self) -> Run:
        run = self.run_converted(OnOneGpu(), False)
        while len(run.processes) == 1 and len(run.devices) > 1 and not run.devices[-1].peak_reserved_bytes:
            del run.devices[-1], run.processes[0].gpus[-1]
        return run

    def estimated_speed_up(self, centre: float | None) -> list[float]:
        return [1.0, 1.0]
