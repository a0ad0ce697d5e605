"""Machines with several distinct GPUs: which one a rank gets, which is busy, MIG and NVLink."""

import pytest

from tests.fakecards.rig import MARKS, SCRIPTS, dpdoctor_on_fakecards, python_on_fakecards, uuid
from tests.support import MIB

pytestmark = MARKS

PLAN = """
import dataclasses, json, sys
from dpdoctor.launch.target import Target
from dpdoctor.commands.settings import Options
from dpdoctor.commands.profile import Runner

plan = Runner.prepare(Target([], [sys.executable]), Options(gpus=json.loads(sys.argv[1])), lambda text: None).plan
print(json.dumps({"reason": plan.reason, **dataclasses.asdict(plan.settings)}))
"""


def plan(gpus="null", **variables):
    return python_on_fakecards("-c", PLAN, gpus, **variables)


@pytest.mark.parametrize(
    ("device_ids", "variables", "cards"),
    [
        ([0, 2], {}, [0, 2]),
        ([2, 3], {"OLD_TORCH": "1", "FAKECARDS_ORDER": "3210"}, [1, 0]),
        ([2, 0], {"CUDA_VISIBLE_DEVICES": ",".join(map(uuid, [3, 0, 1]))}, [1, 3]),
    ],
    ids=["a gap", "no UUIDs in torch, and CUDA's own order", "UUIDs in the variable"],
)
def test_compare_runs_each_rank_on_its_own_of_the_wrappers_gpus(device_ids, variables, cards):
    # To the end, because no collective here makes one rank wait for the other.
    words = ["--ddp", "--steps", "all", SCRIPTS / "scale.py", *device_ids]
    ddp = dpdoctor_on_fakecards("compare", *words, **variables)["runs"]["ddp"]
    assert ddp["backend"] == "cuda" and ddp["script"]["error"] is None
    used = [[gpu for gpu in rank["gpus"] if gpu["peak_allocated_bytes"]] for rank in ddp["processes"]]
    assert [[gpu["uuid"] for gpu in gpus] for gpus in used] == [[uuid(card)] for card in cards]
    assert [rank["contexts"] for rank in ddp["processes"]] == [device_ids[:1]] * 2
    peaks = {device["index"]: device["peak_allocated_bytes"] for device in ddp["devices"] if device["in_job"]}
    assert peaks == {index: gpus[0]["peak_allocated_bytes"] for index, gpus in zip(device_ids, used, strict=True)}


def test_a_memory_limit_leaves_the_current_gpu_alone():
    run = dpdoctor_on_fakecards("profile", "--gpu-memory", "1GiB", SCRIPTS / "scale.py", OLD_TORCH="1")
    assert run["backend"] == "cuda" and run["script"]["error"] is None
    assert [device["limit_bytes"] for device in run["devices"]] == [1024 * MIB] * 4
    assert [device["uuid"] for device in run["devices"]] == [uuid(card) for card in range(4)]


def test_the_busy_gpu_is_found_in_cudas_order():
    busy = plan(2, FAKECARDS_ORDER="3210", FAKECARDS_BUSY="2")
    assert busy["reason"] == "another job holds 14,336 MiB of GPU 1"
    assert busy["limits"][0] - busy["limits"][1] == 14336 * MIB
    assert plan(FAKECARDS_ORDER="3210", FAKECARDS_BUSY="0", CUDA_VISIBLE_DEVICES="0,1")["backend"] == "cuda"


def test_a_mig_instance_is_a_gpu_with_its_own_memory():
    mig = {"FAKECARDS_MIG": "1", "FAKECARDS_NAME": "NVIDIA A100-SXM4-40GB", "CUDA_VISIBLE_DEVICES": uuid(2, "MIG-b")}
    predicted = plan(**mig)
    assert (predicted["reason"], predicted["gpu_model"]) == ("this machine shows only 1 MIG instance", "a100-40")
    assert 4000 * MIB < max(predicted["limits"]) < 4864 * MIB
    run = dpdoctor_on_fakecards("profile", "--gpus", 1, SCRIPTS / "scale.py", **mig)
    assert (run["backend"], run["setup"]["unlisted_gpu"]) == ("cuda", "NVIDIA A100-SXM4-40GB MIG 1g.5gb")
    assert run["devices"][0]["nvml_peak_bytes"] is not None


@pytest.mark.parametrize(
    ("name", "linked", "gpus", "link"),
    [
        ("NVIDIA RTX A6000", "01", 2, "nvlink"),
        ("NVIDIA RTX A6000", "01", 4, "pcie4"),
        ("NVIDIA H100 80GB HBM3", "0123", 4, "nvlink"),
        ("NVIDIA H100 80GB HBM3", "", 4, "pcie5"),
    ],
)
def test_nvlink_counts_where_it_joins_every_gpu_in_use(name, linked, gpus, link):
    assert plan(gpus, FAKECARDS_NAME=name, FAKECARDS_NVLINK=linked)["link"] == link


def test_further_simulated_gpus_have_no_more_room_than_the_real_idle_ones():
    limits = plan(6)["limits"]
    assert len(limits) == 6 and len(set(limits)) == 1
