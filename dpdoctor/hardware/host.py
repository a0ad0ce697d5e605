"""Lists what Python and the launching of kernels cost the host. docs/cost-model.md says how each was measured."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files

from dpdoctor.record.work import Work

_FIXED = ("replicated_tensor", "reduced_tensor", "split_tensor", "replica_thread", "older_cudnn_call")
# What the convolutions of `dpdoctor calibrate` took to plan on this host.
_PROBE_PLAN_SECONDS = 3e-3


@dataclass(frozen=True)
class HostCosts:
    """Times are seconds."""

    # For an op of each family, with the Python and the views around it. `listed` is for each tensor in an op's lists,
    # `cell` for each time step of a layer of cuDNN's RNN, and `start` for a backward pass.
    forward: Mapping[str, float]
    backward: Mapping[str, float]
    # DataParallel pays these four for each replica.
    replicated_tensor: float = 30e-6
    reduced_tensor: float = 29e-6
    split_tensor: float = 150e-6
    replica_thread: float = 550e-6
    # cuDNN keeps its plans for each thread. A new thread makes one for each shape, or under `benchmark` tunes one.
    plan: float = 2.3e-3
    tuning: float = 70e-3
    # Under TORCH_CUDNN_V8_API_DISABLED no thread plans, but every convolution takes this much longer to launch.
    older_cudnn_call: float = 140e-6

    def thread(self, in_backward: bool) -> Mapping[str, float]:
        return self.backward if in_backward else self.forward

    def planning(self, shapes: int, tunes: bool) -> Work:
        """Return the cost of convolutions that are new to their thread. `tunes` is `cudnn.benchmark`."""
        return Work(plans=shapes, planning=shapes * (self.tuning if tunes else self.plan))

    def scaled(self, forward: float, backward: float, probe_plan: float | None = None) -> HostCosts:
        """Return the costs on a host whose main thread, and whose autograd threads, take this many times as long."""
        return replace(
            self,
            forward={name: seconds * forward for name, seconds in self.forward.items()},
            backward={name: seconds * backward for name, seconds in self.backward.items()},
            plan=self.plan * (probe_plan / _PROBE_PLAN_SECONDS if probe_plan else forward),
            **{name: getattr(self, name) * forward for name in _FIXED},
        )


@cache
def fitted(part: str) -> dict[str, float]:
    """Return the `forward` or `backward` costs of the host that was measured, or its times for the `probe`."""
    microseconds = json.loads((files(__package__) / "host.json").read_text())[part]
    return {name: value / 1e6 for name, value in microseconds.items()}


def measured_host() -> HostCosts:
    return HostCosts(fitted("forward"), fitted("backward"))
