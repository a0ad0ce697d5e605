"""The cuda back end with no GPU."""

import pytest
import torch

from dpdoctor.backends.base import Allocation, Recognition
from dpdoctor.backends.cuda.backend import CudaBackend
from dpdoctor.errors import DpdoctorError
from dpdoctor.record.exchange import Settings
from dpdoctor.record.trace import Trace
from tests.fake_cuda import FakeCuda
from tests.support import MIB


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda(monkeypatch)


def started(cuda, **settings):
    backend = CudaBackend(Settings("cuda", "h200", "pcie5", None, **settings))
    assert not backend.started and not cuda.contexts, "nothing may touch CUDA before the script does"
    cuda.queued.pop()()
    return backend


def test_events_and_peaks_come_through_a_reset(cuda):
    backend, trace = started(cuda), Trace("host", 1, "3")
    for device in range(2):
        torch._C._cuda_resetPeakMemoryStats(device)
        cuda.was_reset = device == 1
    events = backend.drain(last=True)
    backend.describe(trace)
    expected = [gpu["peak_allocated_bytes"] for gpu in cuda.recorded["devices"]]
    assert [gpu.peak_allocated_bytes for gpu in trace.gpus] == [*expected, 0]
    assert trace.gpus[0].uuid == "GPU-abc"
    assert {event.device for event in events if isinstance(event, Allocation)} == {0, 1}
    assert [(event.address, event.role) for event in events if isinstance(event, Recognition)] == [(7, "workspace")]


def test_timed_steps_take_no_stacks_never_wait_and_spare_unused_gpus(cuda):
    backend = started(cuda)
    backend.resume(with_stacks=False)
    cuda.waits, first = 0, backend.stamp()
    cuda.now_ms = 5.0
    second = backend.stamp()
    assert (cuda.contexts, cuda.waits) == (["alloc", None], 0)
    before, after = backend.read([first, second])
    assert {gpu: after.devices[gpu] - before.devices[gpu] for gpu in after.devices} == pytest.approx(
        {0: 0.005, 1: 0.01}
    )


def test_limits_become_memory_fractions(cuda):
    started(cuda, limits=[100 * MIB, 500 * MIB, 2000 * MIB])
    assert cuda.fractions == {0: 0.1, 1: 0.5, 2: 1.0}


def test_a_torch_without_the_history_is_refused(cuda, monkeypatch):
    monkeypatch.delattr(torch._C, "_cuda_memorySnapshot")
    with pytest.raises(DpdoctorError, match="cannot be measured"):
        started(cuda)
