"""The cuda back end with no GPU."""

import pytest
import torch

from dpdoctor.backends.base import Allocation, Release, RoleTag
from dpdoctor.backends.cuda.backend import CudaBackend
from dpdoctor.backends.cuda.history import History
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
    assert [(event.address, event.role) for event in events if isinstance(event, RoleTag)] == [(7, "workspace")]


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


def entry(action, address, size):
    return {"action": action, "addr": address, "size": size}


def segment(*states):
    """Of blocks of 512 bytes from address 0, all of which were asked for as 500."""
    blocks = [{"state": state, "size": 512, "requested_size": 500} for state in states]
    return {"address": 0, "total_size": 512 * len(blocks), "blocks": blocks}


def test_after_skipped_steps_a_block_is_found_where_its_successor_lies():
    history = History(0)
    history.read([entry("alloc", 0, 500), entry("alloc", 512, 500)], benchmarking=False)
    # The weights stayed at 0. The output went from 512 to 1024 unseen, and this step replaces it once more.
    step = [entry("alloc", 512, 500), entry("free_requested", 1024, 500), entry("free_completed", 1024, 500)]
    segments = [segment("active_allocated", "active_allocated", "inactive")]
    assert history.catch_up(step, segments) == {512: 1024}
    events = history.read(step, benchmarking=False)
    assert [(type(event), event.address) for event in events] == [(Allocation, 512), (Release, 1024)]
    assert (history.peak, history.reconcile(segments)) == (3 * 512, [])


def test_a_step_that_reaches_a_new_peak_is_like_no_other(cuda):
    backend = started(cuda)
    backend.resume(with_stacks=True)
    assert backend.usage_since_resuming() == backend.usage_since_resuming()
    cuda.recorded["devices"][1]["peak_allocated_bytes"] += 512
    assert backend.usage_since_resuming() != backend.usage_since_resuming()
