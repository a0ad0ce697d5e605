import json
from dataclasses import replace

import pytest

from dpdoctor.backends.simulated.clock import Clock
from dpdoctor.errors import BadInput
from dpdoctor.hardware import costs, links
from dpdoctor.hardware.gpus import MODELS
from dpdoctor.record.work import Work
from tests.support import MIB, ROOT, profile_file, write_script

H200 = costs.CostModel(MODELS["h200"], links.LINKS["pcie5"])
HOST = H200.host


def recorded(section):
    lines = (ROOT / "tools" / "step_times" / "data" / "parts.jsonl").read_text().splitlines()
    rows = [row for row in map(json.loads, lines) if row["section"] == section]
    assert rows
    return rows


def within(factor, estimate, measured):
    return 1 / factor <= estimate / measured <= factor


def test_links_are_found_whatever_their_case():
    assert links.find_link("NVLink").name == "nvlink"
    with pytest.raises(BadInput, match="pcie9"):
        links.find_link("pcie9")


def test_nvlink_does_not_speed_up_the_host():
    nvlink = replace(H200, link=links.LINKS["nvlink"])
    assert nvlink.links.peer_copy(100 * MIB).link < H200.links.peer_copy(100 * MIB).link / 4
    assert nvlink.links.host_copy(100 * MIB, True).gpu_seconds == H200.links.host_copy(100 * MIB, True).gpu_seconds


def test_a_gpu_without_tf32_runs_it_as_float32():
    t4 = replace(H200, gpu=MODELS["t4"])
    assert t4.op(1e12, 0, "tf32") == t4.op(1e12, 0, "float32")


def test_large_uploads_match_the_recording():
    for memory, speed in json.loads((ROOT / "tests/data/calibration-1.json").read_text())["uploads"].items():
        assert within(1.4, H200.links.host_copy(speed, memory == "pinned").gpu_seconds, 1)


def test_pythons_part_of_a_wrapped_step_matches_the_recording(tmp_path):
    source = """
        layers = [part for _ in range(100) for part in (nn.Linear(32, 32), nn.ReLU())]
        chain = nn.DataParallel(nn.Sequential(*layers)).cuda()
        for _ in range(2):
            chain.zero_grad()
            chain(torch.randn(8, 32)).sum().backward()
    """
    row = recorded("wrapper_phases")[-1]
    assert (row["depth"], row["replicas"]) == (100, 4)
    phases = {phase.name: phase.seconds for phase in profile_file(write_script(tmp_path, source)).phases}
    # The costs are those of real networks, whose ops take longer than a chain of two kinds of layer does.
    assert within(1.5, phases["replicate"], row["replicate"]) and within(1.5, phases["apply"], row["apply"])
    whole = row["replicate"] + row["apply"] + row["backward_and_reduce"]
    assert within(1.2, sum(phases[name] for name in ("replicate", "apply", "backward", "reduce")), whole)


def test_the_host_runs_ahead_of_a_busy_gpu_until_it_synchronises():
    clock = Clock()
    for _ in range(10):
        clock.launch(0, Work(ops=1, arithmetic=1.0), False)
    assert clock.host == pytest.approx(10 * HOST.forward["other"])
    clock.synchronise(0)
    assert clock.host == pytest.approx(10 + HOST.forward["other"])


def test_backward_threads_run_side_by_side_and_the_host_waits_for_them():
    clock = Clock()
    for _ in range(100):
        clock.launch(0, Work(ops=1), True)
        clock.launch(1, Work(ops=1), True)
    backward = HOST.backward["start"] + 100 * HOST.backward["other"]
    assert [clock.reached(0), clock.reached(1)] == pytest.approx([backward] * 2)
    clock.launch(0, Work(ops=1), False)
    assert clock.host == pytest.approx(backward + HOST.forward["other"])


def test_replicas_that_wait_for_their_gpus_still_run_side_by_side():
    clock = Clock()
    clock.replicas = 4
    for device in range(4):
        clock.launch(device, Work(ops=1, arithmetic=1.0), False)
        clock.synchronise(device)
    clock.join()
    assert clock.host == pytest.approx(1 + 4 * HOST.forward["other"])


def test_a_reading_holds_the_work_since_the_one_before():
    clock = Clock()
    clock.launch(0, Work(ops=1, arithmetic=1.0), False)
    clock.read()
    clock.launch(1, Work(ops=1, memory=2.0), False)
    assert clock.read().work == {1: Work(ops=1, host=HOST.forward["other"], memory=2.0)}


def test_a_transfer_waits_for_both_ends():
    clock = Clock()
    clock.launch(1, Work(ops=1, arithmetic=2.0), False)
    clock.transfer([0, 1], Work(link=1.0))
    assert clock.reached(0) == clock.reached(1) == pytest.approx(3.0, abs=1e-3)
