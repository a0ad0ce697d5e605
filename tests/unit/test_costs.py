import json
from dataclasses import replace

import pytest

from dpdoctor.backends.simulated.clock import Clock
from dpdoctor.errors import BadInput
from dpdoctor.hardware import costs
from dpdoctor.hardware.gpus import MODELS
from dpdoctor.record.basics import Shape
from dpdoctor.record.trace import Call, Layer, Transfer
from dpdoctor.strategies.dp.speed.estimate import FAST_HOST, Speed
from dpdoctor.strategies.dp.speed.workload import Ops, Pass, Workload
from tests.support import MIB, ROOT

H200 = costs.CostModel(MODELS["h200"], costs.LINKS["pcie5"])


def recorded(section, file="one_gpu"):
    lines = (ROOT / "tools" / "step_times" / "data" / f"{file}.jsonl").read_text().splitlines()
    rows = [row for row in map(json.loads, lines) if row["section"] == section]
    assert rows
    return rows


def within(factor, estimate, measured):
    return 1 / factor <= estimate / measured <= factor


def speed(layers, replicas=2, ops=1, backward_ops=2, model=H200):
    output = Transfer("", Shape((8,), "float32"), 32, 0, 0, {}, got_gradient=True)
    call = Call(0, 2, None, True, devices=list(range(replicas)), inputs=[output], outputs=[output])
    one = Pass(None, call, layers, Ops(ops), 1 / replicas, 0, 0, tunes=False)
    return Speed(model, Workload([one], 8, 0, False, Ops(backward_ops), Ops(), Ops(), [], 0, 0))


def linear(flops, size=MIB, **facts):
    return Layer("fc", "Linear", None, size // 4, size, calls=1, flops=int(flops), tensors=2, **facts)


def test_links_are_found_whatever_their_case():
    assert costs.find_link("NVLink").name == "nvlink"
    with pytest.raises(BadInput, match="pcie9"):
        costs.find_link("pcie9")


def test_nvlink_does_not_speed_up_the_host():
    nvlink = replace(H200, link=costs.LINKS["nvlink"])
    assert nvlink.peer_seconds(100 * MIB) < H200.peer_seconds(100 * MIB) / 4
    assert nvlink.host_copy_seconds(100 * MIB, True) == H200.host_copy_seconds(100 * MIB, True)


def test_a_gpu_without_tf32_runs_it_as_float32():
    t4 = replace(H200, gpu=MODELS["t4"])
    assert t4.kernel_seconds(1e12, 0, "tf32") == t4.kernel_seconds(1e12, 0, "float32")


def test_float32_products_match_the_recording():
    for row in recorded("products"):
        rows, width = row["rows"], row["width"]
        if row["precision"] == "float32":
            estimate = H200.kernel_seconds(2 * rows * width**2, 4 * width * (width + 2 * rows), "float32")
            assert within(1.5, estimate, row["seconds"]), row


def test_large_uploads_match_the_recording():
    row = recorded("copies")[-1]
    assert within(1.2, H200.host_copy_seconds(row["bytes"], False), row["pageable"])
    assert within(1.2, H200.host_copy_seconds(row["bytes"], True), row["pinned"])


def test_pythons_part_of_a_wrapped_step_matches_the_recording():
    for row in recorded("wrapper_phases", "splitgpu"):
        depth = row["depth"]
        estimate = speed([linear(0, 4096)] * depth, row["replicas"], 2 * depth, 4 * depth).data_parallel()
        measured = sum(row[phase] for phase in ("scatter", "replicate", "apply", "gather", "backward_and_reduce"))
        assert within(1.5, estimate, measured), row


def test_heavy_work_gains_nearly_every_gpu_and_never_more():
    low, high = speed([linear(1e13)], replicas=4).gain_range()
    assert 3 < low < high <= 4


def test_a_slower_link_lowers_the_gain():
    layers = [linear(2e11, 400 * MIB)]
    gains = [speed(layers, model=replace(H200, link=link)).gain() for link in costs.LINKS.values()]
    assert gains == sorted(gains) and gains[0] < 1 < gains[-1]


def test_an_rnns_cells_are_not_shortened_by_splitting():
    recurrent = speed([linear(1e10, cells=2000)]).under(FAST_HOST)
    assert recurrent.saved_by_splitting() == 0
    assert recurrent.gain() < 1 < replace(recurrent, scale=1000).gain()


def test_frozen_layers_at_the_start_have_no_backward_pass():
    frozen, learning = linear(1e13, frozen_bytes=MIB), linear(0)
    first, last = ([replace(x, order=n) for n, x in enumerate(xs)] for xs in ([frozen, learning], [learning, frozen]))
    assert speed(last).one_gpu() == pytest.approx(2 * speed(first).one_gpu(), rel=0.01)


def test_the_host_runs_ahead_of_a_busy_gpu_until_it_synchronises():
    clock = Clock()
    for _ in range(10):
        clock.launch(0, 1.0, False)
    assert clock.host == pytest.approx(10 * costs.FORWARD_OP_SECONDS)
    clock.synchronise(0)
    assert clock.host == pytest.approx(10 + costs.FORWARD_OP_SECONDS)


def test_backward_threads_run_side_by_side_and_the_host_waits_for_them():
    clock = Clock()
    for _ in range(100):
        clock.launch(0, 0.0, True)
        clock.launch(1, 0.0, True)
    backward = costs.BACKWARD_START_SECONDS + 100 * costs.BACKWARD_OP_SECONDS
    assert [clock.reached(0), clock.reached(1)] == pytest.approx([backward] * 2)
    clock.launch(0, 0.0, False)
    assert clock.host == pytest.approx(backward + costs.FORWARD_OP_SECONDS)


def test_a_transfer_waits_for_both_ends():
    clock = Clock()
    clock.launch(1, 2.0, False)
    clock.transfer([0, 1], 1.0)
    assert clock.reached(0) == clock.reached(1) == pytest.approx(3.0, abs=1e-3)
