"""Collectives run on their own stream, and the report says how much of them is exposed."""

import json
from pathlib import Path

import pytest

from dpdoctor.reports import tables
from dpdoctor.reports.caveats import caveats
from tests.support import MIB, profile_file

SCRIPT = Path(__file__).with_name("scripts") / "overlap.py"
LAYER_BYTES = 64 * MIB
# Each of two ranks sends a layer's gradient once, at 10 GB/s.
BUCKET_MS = LAYER_BYTES / 10e6


@pytest.fixture(scope="module")
def ddp(tmp_path_factory):
    results = tmp_path_factory.mktemp("overlap") / "times.json"
    run = profile_file(SCRIPT, results, gpus=2, gpu_model="v100-32-pcie", allow_writes=True)
    assert run.script.error is None
    return run, json.loads(results.read_text())


def test_an_asynchronous_collective_is_waited_for_where_the_script_waits(ddp):
    _, times = ddp
    product, all_reduce = times["product"], times["all_reduce"]
    assert product > all_reduce == pytest.approx(4 * BUCKET_MS, rel=0.02)
    assert times["beside"] == pytest.approx(product, abs=0.5)
    assert times["waits_first"] == pytest.approx(product + all_reduce, abs=0.5)
    assert times["never_waits"] == pytest.approx(all_reduce, abs=0.5)


def test_through_the_host_a_collective_is_slower_and_is_not_hidden(ddp):
    _, times = ddp
    assert times["host_all_reduce"] > 2 * times["all_reduce"]
    assert times["host_beside"] == pytest.approx(times["product"] + times["host_all_reduce"], abs=0.5)


@pytest.mark.parametrize("name", ["plain", "hooked", "recomputed"])
def test_the_backward_pass_hides_all_buckets_but_the_last(ddp, name):
    _, times = ddp
    # DDP's own copies to and from its buckets come on top.
    assert 0.9 * BUCKET_MS < times[name] - times[f"{name}_alone"] < 3 * BUCKET_MS


def test_ddps_communication_is_reported(ddp):
    run, _ = ddp
    found = run.communication
    assert (found.collectives, found.bytes, found.link, found.network_gbits) == (6, 6 * LAYER_BYTES, "pcie3", None)
    assert 1000 * found.seconds == pytest.approx(6 * BUCKET_MS, rel=0.02)
    assert 0.4 * BUCKET_MS < 1000 * found.exposed_seconds <= 1.01 * BUCKET_MS
    assert "in 6 collectives on 384 MiB. Of that, " in tables.phases(run).notes[0]


def test_fsdp_prefetches_over_the_network():
    run = profile_file(SCRIPT, gpus=2, ranks=8, gpu_model="v100-32-pcie")
    found = run.communication
    # Each layer is gathered twice and reduced once. A ring of eight sends seven parts.
    assert (found.collectives, found.network_gbits) == (18, 100)
    assert found.seconds == pytest.approx(18 * LAYER_BYTES * 7 / 8 / 10e9, rel=0.02)
    # The first all-gather and the last reduce-scatter have nothing beside them.
    assert found.seconds / 18 < found.exposed_seconds < found.seconds / 4
    assert "over pcie3 and a network of 100 Gb/s a node" in tables.phases(run).notes[0]
    assert "Times assume a network of 100 Gb/s a node. --network sets it." in caveats(run)
