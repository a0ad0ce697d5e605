import pytest

from dpdoctor.backends.simulated.visibility import visible_gpus
from dpdoctor.commands.settings import Options, make_plan
from dpdoctor.errors import DpdoctorError
from dpdoctor.hardware.gpus import MODELS, find_model, nearest_model
from dpdoctor.launch import visibility
from dpdoctor.launch.target import Target
from dpdoctor.launch.torch_build import TorchBuild
from dpdoctor.record.physical_gpus import PhysicalGpu
from dpdoctor.record.run import Run, Script, Setup
from dpdoctor.reports.caveats import caveats
from dpdoctor.units import GIB, MIB
from tests.support import ROOT

CUDA, CPU = TorchBuild("2.11.0+cu130", True), TorchBuild("2.13.0+cpu", False)


def card(number, used_mib=0, jobs=0):
    return PhysicalGpu(f"GPU-{number}", "Tesla T4", (7, 5), 15 * GIB, 15 * GIB - used_mib * MIB, used_mib * MIB, jobs)


@pytest.fixture(autouse=True)
def no_visible_devices(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def plan(cards, build=CUDA, **options):
    visible = cards and visibility.visible_physical_gpus(cards, ask_cuda=list)
    return make_plan(Options(**options), Target([], ["python"]), visible, build)


@pytest.mark.parametrize(
    ("cards", "build", "options", "reason"),
    [
        (None, CUDA, {}, "no NVIDIA GPU"),
        ([card(0)], CUDA, {}, "only 1 GPU"),
        ([card(0), card(1)], CUDA, {"gpus": 4}, "only 2 GPUs"),
        ([card(0), card(1)], CPU, {}, "CPU build"),
        ([card(0), card(1)], CUDA, {"gpu_model": "h200"}, "not h200"),
        ([card(0), card(1, 900, jobs=1)], CUDA, {}, "another job holds 900 MiB of GPU 1"),
    ],
)
def test_auto_simulates_and_says_why(cards, build, options, reason):
    made = plan(cards, build, **options)
    assert made.settings.backend == "simulated"
    assert reason in made.reason


def test_auto_measures_on_idle_gpus_and_shows_the_script_only_those_asked_for(monkeypatch):
    assert plan([card(0), card(1, 300)]).settings.backend == "cuda"
    assert plan([card(0)], gpus=1).settings.backend == "cuda"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1,0")
    made = plan([card(0), card(1), card(2, 9000, 1), card(3)], gpus=2)
    assert (made.settings.backend, made.environment) == ("cuda", {"CUDA_VISIBLE_DEVICES": "3,1"})


def test_a_simulation_copies_the_real_cards_model_and_free_memory():
    settings = plan([card(0), card(1, 5000, jobs=1)]).settings
    assert (settings.gpu_model, settings.gpus, settings.link) == ("t4", 2, "pcie3")
    assert settings.limits[0] - settings.limits[1] == 5000 * MIB


def test_defaults_with_no_gpu():
    settings = plan(None).settings
    assert (settings.gpus, settings.gpu_model, settings.steps, settings.wait_for_optimizers) == (4, "h100", 5, True)
    assert plan(None, gpu_memory=(GIB, 2 * GIB)).settings.gpus == 2


def test_a_torch_too_old_to_simulate_can_still_measure():
    old = TorchBuild("2.4.1", True)
    assert plan([card(0), card(1)], old).settings.backend == "cuda"
    with pytest.raises(DpdoctorError, match=r"2\.4\.1 is too old to simulate.*2\.10") as raised:
        plan(None, old)
    assert raised.value.exit_code == 4


@pytest.mark.parametrize(
    ("variable", "fixed", "cards"),
    [(None, False, [0, 1, 2, 3]), ("7", False, [0, 1, 2, 3]), ("5,6", False, [5, 6]), ("", False, []),
     ("1,x,2", False, [1]), ("1,1", False, []), ("0,1,2,3,4,5", False, [0, 1, 2, 3, 4, 5]),
     ("0,1,2,3,4,5", True, [0, 1, 2, 3])],
)  # fmt: skip
def test_a_script_that_sets_visible_devices(variable, fixed, cards):
    settings = plan(None).settings
    settings.visible_at_launch, settings.gpus_are_fixed = "7", fixed
    assert visible_gpus(settings, variable) == cards


@pytest.mark.parametrize(
    ("spelling", "key"),
    [("H200", "h200"), ("RTX 4090", "4090"), ("rtx4090", "4090"), ("A100_80GB", "a100-80"), ("a100", "a100-40"),
     ("2080 Ti", "2080ti"), ("A100 PCIe 80GB", "a100-80-pcie"), ("H100 SXM5", "h100"), ("RTX 5090", "5090"),
     ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "pro6000"), ("GTX 1080 Ti", "1080ti"),
     *((m.name, m.key) for m in MODELS.values())],
)  # fmt: skip
def test_gpu_names_are_forgiving(spelling, key):
    assert find_model(spelling).key == key


def test_an_unlisted_real_card_takes_the_nearest_model():
    assert nearest_model("NVIDIA RTX A5000", (8, 6), 24 * GIB).key == "3090"


def named(name, capability, count=2):
    return [PhysicalGpu(f"GPU-{number}", name, capability, 90 * GIB, 90 * GIB, 0, 0) for number in range(count)]


@pytest.mark.parametrize("backend", ["cuda", "simulated"])
@pytest.mark.parametrize(("name", "capability"), [("NVIDIA H20", (9, 0)), ("NVIDIA GeForce RTX 5070", (12, 0))])
def test_an_unlisted_gpu_never_passes_for_a_checked_one(backend, name, capability):
    settings = plan(named(name, capability), backend=backend).settings
    run = Run(1, backend, Script([]), Setup("0", settings.gpu_model, settings.link, unlisted_gpu=settings.unlisted_gpu))
    assert caveats(run)[0].startswith(f"{name} is not in dpdoctor's table of GPUs, so {settings.gpu_model} stands in")
    assert f"not {settings.gpu_model}" in plan(named(name, capability), gpu_model=settings.gpu_model).reason


def test_a_listed_gpu_of_another_generation_is_not_checked():
    settings = plan(named("NVIDIA GeForce RTX 5090", (12, 0)), backend="simulated").settings
    run = Run(1, "simulated", Script([]), Setup("0", settings.gpu_model, settings.link))
    assert "Hopper GPUs only, not on NVIDIA GeForce RTX 5090" in caveats(run)[0]


def test_a_models_name_covers_its_pcie_variant_and_not_the_other_way():
    assert plan(named("NVIDIA A100 80GB PCIe", (8, 0)), gpu_model="a100-80").settings.backend == "cuda"
    assert plan(named("NVIDIA H100 80GB HBM3", (9, 0)), gpu_model="h100-pcie").settings.backend == "simulated"


def test_sxm_models_have_nvlink_unless_told_otherwise():
    links = {key: plan(None, gpu_model=key).settings.link for key in ("h200", "a100-40", "h100-pcie", "3090")}
    assert links == {"h200": "nvlink", "a100-40": "nvlink", "h100-pcie": "pcie5", "3090": "pcie4"}
    assert plan(None, link="pcie3").settings.link == "pcie3"


@pytest.mark.parametrize(
    ("key", "gib"),
    [("t4", 14.56), ("v100-16", 15.77), ("v100-32", 31.73), ("2080ti", 10.57), ("3090", 23.55), ("4090", 23.49),
     ("a10", 21.98), ("l4", 21.95), ("a100-40", 39.38), ("a100-80", 79.14), ("h100", 79.10), ("h200", 139.72)],
)  # fmt: skip
def test_a_released_model_has_no_more_memory_than_torchs_errors_report(key, gib):
    assert gib - 0.03 <= round(find_model(key).memory_bytes / GIB, 2) <= gib


def test_the_manual_lists_each_model_as_it_is():
    manual = (ROOT / "docs" / "simulator.md").read_text(encoding="utf-8")
    for key, model in MODELS.items():
        room = (model.memory_bytes - model.context_bytes) // MIB
        cells = [f"`{key}`", model.name.removeprefix("NVIDIA "), "{}.{}".format(*model.capability)]
        assert " | ".join([*cells, f"{model.memory_mib:,}", f"{room:,}", f"`{model.link}`"]) in manual


def test_cuda_is_asked_for_its_order_only_where_that_matters():
    def never():
        raise AssertionError("asking takes seconds")

    idle, busy = named("NVIDIA A10", (8, 6))[0], PhysicalGpu("GPU-1", "NVIDIA A10", (8, 6), GIB, 0, GIB, jobs=1)
    for cards in ([busy], named("NVIDIA A10", (8, 6))):
        assert visibility.visible_physical_gpus(cards, never) == cards
    assert visibility.visible_physical_gpus([idle, busy], lambda: ["GPU-1", "GPU-0"]) == [busy, idle]


def test_a_mig_instance_that_nvml_does_not_list_is_still_a_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-GPU-0/1/0,MIG-GPU-0/2/0")
    assert plan([card(0), card(1)]).reason == "this machine shows only 1 MIG instance"
    assert plan([card(0), card(1)], gpus=1).settings.backend == "cuda"
