"""Allocator histories from a real H200, replayed through the cuda back end's reader and the allocator model."""

import gzip
import json

import pytest

from dpdoctor.backends.allocator_settings import AllocatorSettings
from dpdoctor.backends.base import Allocation, Release
from dpdoctor.backends.cuda.history import History
from dpdoctor.backends.simulated.allocator import Allocator
from tests.support import DATA, MIB


@pytest.fixture(scope="module", params=sorted((DATA / "histories").iterdir()), ids=lambda path: path.name)
def recording(request):
    with gzip.open(request.param, "rt") as file:
        recorded = json.load(file)
    for device in recorded["devices"]:
        device["entries"] = [dict(zip(recorded["fields"], entry, strict=True)) for entry in device["entries"]]
    return recorded


def test_block_sizes_worked_out_from_addresses_give_the_allocators_own_peak(recording):
    for device in recording["devices"]:
        history = History(0, AllocatorSettings().updated(recording["allocator"]))
        history.read(device["entries"], benchmarking=False)
        assert history.peak == device["peak_allocated_bytes"]


def test_the_model_gives_each_request_the_block_that_cuda_gave(recording):
    options = AllocatorSettings().updated(recording["allocator"])
    for device in recording["devices"]:
        model, blocks = Allocator(settings=options), {}
        segments = iter([entry for entry in device["entries"] if entry["action"] == "segment_alloc"])
        if not options.expandable_segments:
            model.place_segment = lambda size, segments=segments: next(segments)["addr"]
        for entry in device["entries"]:
            if entry["action"] == "alloc":
                block = blocks[entry["addr"]] = model.allocate(entry["size"], entry["stream"])
                assert options.expandable_segments or block.address == entry["addr"]
            elif entry["action"] == "free_completed":
                model.free(blocks.pop(entry["addr"]))
        assert model.reserved.highest == device["peak_reserved_bytes"]
        assert model.allocated.highest == pytest.approx(device["peak_allocated_bytes"], rel=0.005)


def entries(*rows):
    return [{"action": action, "addr": address, "size": size, "time_us": 1} for action, address, size in rows]


def test_benchmark_trials_are_kept_out_of_the_peak():
    trial = entries(
        ("segment_alloc", 0, 2 * MIB),
        ("alloc", 0, 1000),
        ("segment_alloc", 64 * MIB, 500 * MIB),
        ("alloc", 64 * MIB, 500 * MIB),
        # Another device's thread empties every cache after a trial of its own.
        ("segment_free", 32 * MIB, 2 * MIB),
        ("free_requested", 64 * MIB, 500 * MIB),
        ("free_completed", 64 * MIB, 500 * MIB),
        ("segment_free", 64 * MIB, 500 * MIB),
    )
    tuning, plain = History(0), History(0)
    tuning.read(trial, benchmarking=True)
    plain.read(trial, benchmarking=False)
    assert (tuning.peak, tuning.saw_trials) == (1024, True)
    assert (plain.peak, plain.saw_trials) == (500 * MIB + 1024, False)


def test_lost_entries_are_made_up_from_the_allocators_state():
    history = History(3)
    history.read(entries(("segment_alloc", 0, 2 * MIB), ("alloc", 0, 512)), benchmarking=False)
    blocks = [
        {"size": 512, "requested_size": 512, "state": "inactive"},
        {"size": 1024, "requested_size": 1000, "state": "active_allocated"},
    ]
    events = history.reconcile([{"address": 0, "total_size": 2 * MIB, "blocks": blocks}])
    assert events == [Release(1, 3, 0), Allocation(1, 3, 512, 1024, 1000)]
