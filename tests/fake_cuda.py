"""A double of the CUDA calls that the cuda back end makes. It plays a history recorded on a real GPU."""

import contextlib
import gzip
import json
import types

import torch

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
                "get_allocator_backend": lambda: "native",
                "current_device": lambda: 0,
                "device": contextlib.nullcontext,
                "device_count": lambda: 3,
                "get_device_properties": lambda device: card,
                "set_per_process_memory_fraction": lambda share, device: self.fractions.update({device: share}),
                "is_current_stream_capturing": lambda: False,
                "current_stream": lambda device: types.SimpleNamespace(device=device, synchronize=lambda: None),
                "Event": Event,
            },
            torch.cuda.memory: {"_record_memory_history": self.record, "_snapshot": self.snapshot},
            torch._C: {
                "_cuda_getCurrentRawStream": lambda device: 0,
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
            name: {"all": {"peak": gpu.get(f"peak_{name}", 0), "current": 0, "allocated": 0}}
            for name in ("allocated_bytes", "reserved_bytes", "requested_bytes", "allocation", "segment")
        }
