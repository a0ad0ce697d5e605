"""The cuda back end with no GPU: a double of torch's CUDA calls plays a recorded history to it."""

import gzip
import json
import types

import pytest
import torch

from dpdoctor.backends.base import Allocation, Recognition
from dpdoctor.backends.cuda.backend import CudaBackend
from dpdoctor.errors import DpdoctorError
from dpdoctor.record.exchange import Settings
from dpdoctor.record.trace import Trace
from tests.support import DATA, MIB


class FakeCuda:
    def __init__(self, monkeypatch):
        with gzip.open(DATA / "histories" / "alexnet.json.gz", "rt") as file:
            self.recorded = json.load(file)
        fields = self.recorded["fields"]
        self.traces = [[dict(zip(fields, e, strict=True)) for e in gpu["entries"]] for gpu in self.recorded["devices"]]
        self.queued, self.contexts, self.fractions, self.waits, self.now_ms = [], [], {}, 0, 0.0
        self.was_reset = False
        fake = self

        class Event:
            def __init__(self, enable_timing):
                self.ms = None

            def record(self, stream):
                self.ms = fake.now_ms * (stream.device + 1)

            def synchronize(self):
                fake.waits += 1

            def elapsed_time(self, other):
                return other.ms - self.ms

        card = types.SimpleNamespace(uuid="abc", name="H200", total_memory=1000 * MIB, major=9, minor=0)
        replacements = {
            torch.cuda: {
                "_lazy_call": self.queued.append,
                "device_count": lambda: 3,
                "get_device_properties": lambda device: card,
                "set_per_process_memory_fraction": lambda share, device: self.fractions.update({device: share}),
                "is_current_stream_capturing": lambda: False,
                "current_stream": lambda device: types.SimpleNamespace(device=device, synchronize=lambda: None),
                "Event": Event,
            },
            torch.cuda.memory: {"_record_memory_history": self.record, "_snapshot": self.snapshot},
            torch._C: {
                "_cuda_memorySnapshot": None,
                "_cuda_record_memory_history": None,
                "_cuda_attach_out_of_memory_observer": lambda observer: None,
                "_cuda_memoryStats": self.statistics,
                "_cuda_resetPeakMemoryStats": lambda device: setattr(self, "was_reset", True),
                "_accelerator_resetPeakStats": lambda device: None,
                "_cuda_clearCublasWorkspaces": lambda: self.traces[0].append({"action": "free_requested", "addr": 7}),
            },
        }
        for owner, functions in replacements.items():
            for name, function in functions.items():
                monkeypatch.setattr(owner, name, function, raising=False)

    def record(self, enabled, context=None, *rest):
        if enabled is None:
            self.traces = [[], []]
        else:
            self.contexts.append(context)

    def snapshot(self):
        return {"device_traces": [list(entries) for entries in self.traces], "segments": []}

    def statistics(self, device):
        gpu = self.recorded["devices"][device] if device < 2 and not self.was_reset else {}
        return {
            name: {"all": {"peak": gpu.get(f"peak_{name}", 0), "current": 0}}
            for name in ("allocated_bytes", "reserved_bytes")
        }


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
