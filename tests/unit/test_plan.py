import pytest

from dpdoctor.backends.simulated.visibility import visible_cards
from dpdoctor.errors import DpdoctorError
from dpdoctor.hardware.gpus import MODELS, find_model, nearest_model
from dpdoctor.launch.target import Target
from dpdoctor.launch.torch_build import TorchBuild
from dpdoctor.record.cards import Card
from dpdoctor.units import GIB, MIB
from dpdoctor.workflows.plan import Options, make_plan

CUDA, CPU = TorchBuild("2.11.0+cu130", True), TorchBuild("2.13.0+cpu", False)


def card(number, used_mib=0, jobs=0):
    return Card(f"GPU-{number}", "Tesla T4", (7, 5), 15 * GIB, 15 * GIB - used_mib * MIB, used_mib * MIB, jobs)


@pytest.fixture(autouse=True)
def no_visible_devices(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def plan(cards, build=CUDA, **options):
    return make_plan(Options(**options), Target([], ["python"]), cards, build)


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
    assert visible_cards(settings, variable) == cards


@pytest.mark.parametrize(
    ("spelling", "key"),
    [("H200", "h200"), ("RTX 4090", "4090"), ("rtx4090", "4090"), ("A100_80GB", "a100-80"), ("a100", "a100-40"),
     ("2080 Ti", "2080ti"), ("NVIDIA A100 80GB PCIe", "a100-80"), *((m.name, m.key) for m in MODELS.values())],
)  # fmt: skip
def test_gpu_names_are_forgiving(spelling, key):
    assert find_model(spelling).key == key


def test_an_unlisted_real_card_takes_the_nearest_model():
    assert nearest_model("NVIDIA RTX A5000", (8, 6), 24 * GIB).key == "3090"
