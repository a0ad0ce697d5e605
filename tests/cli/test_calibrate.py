import json
import sys

import pytest

from dpdoctor.commands import calibrate
from dpdoctor.errors import BadInput, DpdoctorError
from dpdoctor.hardware.costs import CostModel
from dpdoctor.hardware.gpus import MODELS
from dpdoctor.hardware.links import LINKS
from dpdoctor.hardware.probes import factors
from dpdoctor.launch import probing
from dpdoctor.record.calibration import PeerCopy
from dpdoctor.record.calibration_files import load_calibration
from dpdoctor.record.encoding import to_json
from dpdoctor.record.files import load_run
from dpdoctor.reports.calibration import parts
from dpdoctor.reports.caveats import caveats
from tests.support import ROOT, dpdoctor, profile_file, write_script

RECORDED = ROOT / "tests/data/calibration-1.json"
# Takes the place of the process that uses the GPUs.
MACHINE = """
import json, sys, time
faults, part, *arguments = json.loads(sys.argv[1]), *sys.argv[2:]
say = lambda **result: print(json.dumps({"result": result}), flush=True)
if part == "one-gpu":
    say(gpu_name="NVIDIA GeForce RTX 4090", capability=[8, 9], memory_bytes=24 << 30, gpus=3, torch="2.11.0")
    sys.exit()
if "start" in faults:
    raise RuntimeError("CUDA error: unknown error")
print("NCCL INFO Bootstrap")
say()
if part == "ring":
    time.sleep(60) if "ring" in faults else say(ring_bytes_per_second=5e9)
for source, target in json.loads(arguments[0]) if part == "copies" else []:
    fault = faults.get(f"{source}{target}", faults.get("all"))
    if fault == "hung":
        time.sleep(60)
    if fault == "failed":
        raise RuntimeError("CUDA error: an illegal memory access")
    say(outcome="wrong") if fault else say(outcome="ok", peer_access=False, bytes_per_second=(9 + target) * 1e9)
"""


@pytest.fixture
def calibrated(monkeypatch):
    def run(**faults):
        monkeypatch.setattr(probing, "COMMAND", [sys.executable, "-S", "-c", MACHINE, json.dumps(faults)])
        return calibrate.calibrate(1.0, lambda text: None)

    return run


def test_a_sound_machines_speeds_replace_the_tables(calibrated):
    found = calibrated()
    assert (found.gpu_model, found.link, found.is_broken) == ("4090", "pcie4", False)
    links = CostModel(MODELS["4090"], LINKS["pcie4"], found).links
    assert links.peer_copy(9e9).link == pytest.approx(1)
    assert links.collective("all_reduce", 5e9, 2).link == pytest.approx(1, rel=1e-3)
    # Another link that the user names keeps the table's speed.
    other, plain = (CostModel(MODELS["4090"], LINKS["pcie5"], each).links for each in (found, None))
    assert other.peer_copy(1e9) == plain.peer_copy(1e9)


def test_each_broken_pair_is_named_and_the_rest_are_still_tried(calibrated):
    found = calibrated(**{"01": "hung", "10": "wrong", "12": "failed"})
    assert [copy.outcome for copy in found.copies] == ["hung", "ok", "wrong", "failed", "ok", "ok"]
    verdict = parts(found, "file")[1]
    assert verdict.text == "Copies between GPUs are broken, in 3 of 6 pairs."
    assert verdict.reasons[2] == "GPU 1 to GPU 2 failed. RuntimeError: CUDA error: an illegal memory access"
    assert found.ring_bytes_per_second is None


def test_pairs_that_were_not_tried_are_not_called_sound_or_broken(calibrated):
    verdict = parts(calibrated(all="failed"), "file")[1]
    assert "4 of 6" in verdict.text and "2 further pairs went untried." in verdict.reasons


def test_an_all_reduce_that_hangs_is_named(calibrated):
    assert parts(calibrated(ring=True), "file")[1].text.endswith("NCCL's all-reduce did not end within 3 s.")


def test_cuda_that_does_not_start_is_no_broken_link(calibrated):
    with pytest.raises(DpdoctorError, match="CUDA did not start on every GPU: RuntimeError"):
        calibrated(start=True)


def test_a_copy_that_loses_its_values_is_found(tmp_path):
    source = """
        from dpdoctor.calibration import peers
        peers._COUNTS = (256, 1024)
        assert [result.get("outcome") for result in peers.copy_patterns([[0, 1], [1, 0]])] == [None, "ok", "ok"]
        copy = torch.Tensor.copy_
        torch.Tensor.copy_ = lambda to, source, *args: to if to.is_cuda and source.is_cuda else copy(to, source, *args)
        assert list(peers.copy_patterns([[0, 1]]))[1]["message"] == "256 of 256 numbers differed. It was all zeros."
    """
    script = profile_file(write_script(tmp_path, source)).script
    assert script.ending == "finished", script.error


def test_copies_within_one_gpu_do_not_count_as_a_link():
    found = load_calibration(str(RECORDED))
    assert found.copies[0].bytes_per_second and found.slowest_copy is None


def test_a_simulation_follows_the_file_and_the_saved_run_keeps_it(tmp_path):
    source = """
        model = nn.DataParallel(nn.Sequential(nn.Linear(4096, 4096), nn.Linear(4096, 4096))).cuda()
        for _ in range(3):
            model(torch.zeros(16384, 4096, device="cuda")).sum().backward()
    """
    script, fast, slow = write_script(tmp_path, source), *(load_calibration(str(RECORDED)) for _ in range(2))
    slow.kernels = {name: 2 * seconds for name, seconds in fast.kernels.items()}
    slow.host = {name: 3 * seconds for name, seconds in fast.host.items()}
    slow.shares_one_gpu, slow.copies = False, [PeerCopy(0, 1, "ok", True, 1e9)]
    (tmp_path / "slow.json").write_text(to_json(slow), encoding="utf-16")
    runs = [profile_file(script, gpus=2, calibration=str(path)) for path in (RECORDED, tmp_path / "slow.json")]
    before, after = ([span for span in run.processes[0].spans if span.phase == "apply"][-1].work[1] for run in runs)
    assert (after.kernel_seconds, after.host) == pytest.approx((2 * before.kernel_seconds, 3 * before.host))
    replicate = next(phase.seconds for phase in runs[1].phases if phase.name == "replicate")
    assert replicate == pytest.approx(2 * 4 * 4096**2 / 1e9, rel=0.1)
    rough = [CostModel(MODELS["h200"], LINKS["nvlink"], each).op(1e12, 1e11) for each in (fast, slow)]
    assert (rough[1].arithmetic, rough[1].memory) == pytest.approx((2 * rough[0].arithmetic, 2 * rough[0].memory))
    assert ["did not measure nvlink" in " ".join(caveats(run)) for run in runs] == [True, False]
    runs[0].setup.calibration.copies[0].outcome = "hung"
    assert "found a broken link" in " ".join(caveats(runs[0]))
    (tmp_path / "run.json").write_text(to_json(runs[1]))
    assert load_run(tmp_path / "run.json").setup.calibration == slow


def test_another_gpu_model_is_refused(tmp_path):
    with pytest.raises(BadInput, match="was measured on h200, not t4"):
        profile_file(write_script(tmp_path, ""), calibration=str(RECORDED), gpu_model="t4")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "is empty"),
        ('{"format": 1}', "is not a calibration"),
        ('{"calibration_format": 2}', "newer dpdoctor"),
        (RECORDED.read_text()[:500], "cut short"),
        (RECORDED.read_text().replace('"pinned":', '"pinned":-'), r"damaged.*uploads"),
    ],
    ids=["empty", "a run", "newer", "cut", "negative"],
)
def test_a_bad_file_is_named(tmp_path, text, said):
    (tmp_path / "file.json").write_text(text)
    with pytest.raises(BadInput, match=said):
        load_calibration(str(tmp_path / "file.json"))


def test_the_command_replaces_no_other_file(tmp_path):
    (tmp_path / "calibration.json").write_text('{"camera": 1}')
    done = dpdoctor("calibrate", cwd=tmp_path)
    assert done.returncode == 2 and "is not a calibration" in done.stderr
    assert (tmp_path / "calibration.json").read_text() == '{"camera": 1}'


def test_a_time_limit_that_no_copy_can_meet_is_refused(tmp_path):
    done = dpdoctor("calibrate", "--timeout", 0, cwd=tmp_path)
    assert done.returncode == 2 and "Give 1 or more" in done.stderr


def test_without_a_gpu_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = dpdoctor("calibrate", cwd=tmp_path)
    assert done.returncode == 4 and "finds no GPU" in done.stderr and not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_on_a_real_gpu_the_factors_are_near_one(tmp_path):
    assert dpdoctor("calibrate", cwd=tmp_path).returncode == 0
    found = load_calibration(str(tmp_path / "calibration.json"))
    assert all(0.5 < factor < 2 for factor in factors(found.kernels, MODELS[found.gpu_model]).values())
    assert len(found.kernels) > 80 and len(found.host) == 4
