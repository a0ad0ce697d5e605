"""NVML, through a double whose cards are in another order than CUDA's."""

import time
import types

import pynvml
import pytest

from dpdoctor.analysis.devices import merge_devices
from dpdoctor.analysis.nvml_usage import add_nvml_usage
from dpdoctor.launch.nvml import Nvml, Sampler
from dpdoctor.record.run import Run, Script, Setup
from dpdoctor.record.trace import Gpu, Trace
from tests.support import MIB

OURS, STRANGER = 100, 200


@pytest.fixture
def cards(monkeypatch):
    """MiB held by each process on each card, in NVML's order."""
    held = {"GPU-c": {}, "GPU-a": {STRANGER: 700}, "GPU-b": {}}

    def memory(uuid, version=None):
        used = sum(held[uuid].values()) * MIB
        return types.SimpleNamespace(total=16000 * MIB, used=used, free=16000 * MIB - used)

    def unsupported(*arguments):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    doubles = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: len(held),
        "nvmlDeviceGetHandleByIndex": lambda index: list(held)[index],
        "nvmlDeviceGetUUID": lambda uuid: uuid.encode(),
        "nvmlDeviceGetName": lambda uuid: "Tesla T4",
        "nvmlDeviceGetCudaComputeCapability": unsupported,
        "nvmlDeviceGetMaxMigDeviceCount": unsupported,
        "nvmlDeviceGetP2PStatus": unsupported,
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetGraphicsRunningProcesses": unsupported,
        "nvmlDeviceGetComputeRunningProcesses": lambda uuid: [
            types.SimpleNamespace(pid=pid, usedGpuMemory=size * MIB) for pid, size in list(held[uuid].items())
        ],
    }
    for name, double in doubles.items():
        monkeypatch.setattr(pynvml, name, double)
    return held


def run_on(uuids, reserved_mib, usage):
    gpus = [
        Gpu(index, uuid, "Tesla T4", 16000 * MIB, (7, 5), size * MIB, size * MIB, size * MIB)
        for index, (uuid, size) in enumerate(zip(uuids, reserved_mib, strict=True))
    ]
    trace = Trace("host", OURS, "3", saved_at=time.time(), gpus=gpus)
    run = Run(1, "cuda", Script([]), Setup("0", "t4", "pcie3"), processes=[trace], devices=merge_devices([trace]))
    add_nvml_usage(run, usage)
    return run


def sampled(cards, pid, changes):
    with Sampler(Nvml(), {OURS}) as sampler:
        for uuid, size in changes.items():
            cards[uuid][pid] = size
        expected = {uuid: sum(held.values()) * MIB for uuid, held in cards.items()}
        deadline = time.monotonic() + 30
        while {uuid: usage.peak.used_bytes for uuid, usage in sampler.usage.items()} != expected:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    return sampler.usage


@pytest.mark.parametrize("pid", [OURS, 31337], ids=["own process ids", "a container's host's ids"])
def test_figures_land_on_the_gpu_with_the_same_uuid(cards, pid):
    usage = sampled(cards, pid, {"GPU-a": 4300, "GPU-b": 1310, "GPU-c": 2320})
    run = run_on(["GPU-a", "GPU-b", "GPU-c"], [4000, 1000, 2000], usage)
    figures = [(d.nvml_peak_bytes / MIB, d.context_bytes / MIB, d.other_programs_bytes / MIB) for d in run.devices]
    assert figures == [(5000, 300, 700), (1310, 310, 0), (2320, 320, 0)]


def test_devices_that_share_a_uuid_get_no_figure(cards):
    run = run_on(["GPU-b", "GPU-b"], [10, 20], sampled(cards, OURS, {"GPU-b": 500}))
    assert [device.nvml_peak_bytes for device in run.devices] == [None, None]
    assert "one physical GPU shown as several" in run.notes[0]


def test_a_query_that_fails_is_unknown_and_not_zero(cards):
    assert [(card.capability, card.jobs) for card in Nvml().physical_gpus()] == [(None, 0), (None, 1), (None, 0)]


def test_without_the_library_there_is_a_reason_and_no_cards(monkeypatch):
    def missing():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", missing)
    nvml = Nvml()
    assert "Not Found" in nvml.problem
    assert (nvml.physical_gpus(), nvml.sample(())) == ([], {})
