"""`fix --ddp` on a trainer that picks its phase by a flag, sums two cross entropies, and saves from the CPU."""

import dataclasses
import os
from pathlib import Path

import pytest
import torch

from dpdoctor.codemod.project import Files, Project
from dpdoctor.codemod.syntax.source import NoPatch
from dpdoctor.commands.porting import PortProver, study_of
from dpdoctor.commands.profile import Runner
from dpdoctor.commands.settings import Options
from dpdoctor.compat import frames
from dpdoctor.launch.target import parse_target
from dpdoctor.record.installed import installed_on_python_path
from dpdoctor.strategies.ddp.porting.port import port_of

SCRIPT = os.path.realpath(Path(__file__).parent / "scripts" / "two_tasks.py")


@pytest.fixture(scope="module")
def prover():
    target = parse_target([SCRIPT])
    runner = Runner.prepare(target, Options(backend="simulated", gpus=2), lambda text: None)
    study = study_of(runner, target, Project())
    return study, PortProver(runner, target, study)


def ported(prover, old="", new=""):
    text = Path(SCRIPT).read_text()
    assert old in text
    return port_of(prover[0], patched={SCRIPT: text.replace(old, new).encode()}).changes[SCRIPT].decode()


def helpers(prover):
    names = {}
    exec(port_of(prover[0]).changes[os.path.join(os.path.dirname(SCRIPT), "ddp_utils.py")], names)
    return names


def test_each_term_is_averaged_over_its_own_targets_and_the_proof_agrees(prover):
    text = ported(prover)
    for target in ("next", "masked"):
        assert f'batch["{target}"]), ddp_utils.counted(self.criterion, batch["{target}"]))' in text
    verdict = prover[1].prove(port_of(prover[0]))
    assert verdict.outcome == "agrees", verdict.text


def test_the_flag_and_not_the_models_mode_tells_the_phases_apart(prover):
    assert "enumerate(ddp_utils.shard(loader) if train else loader)" in ported(prover)
    assert "rank 0's share" in port_of(prover[0]).notes[0]
    # The model is never put in eval mode, so its mode would share out the validation too.
    with pytest.raises(NoPatch, match="cannot tell when"):
        ported(prover, "if train:", "if train and i > 0:")


def test_a_model_that_visits_the_cpu_is_wrapped_again(prover):
    assert "ddp_utils.LazyDDP(Net(" in ported(prover)
    assert "LazyDDP" not in ported(prover, "self.body.cpu()", "self.body.weight.cpu()")
    trained, layer = helpers(prover)["trained_parameters"], torch.nn.Linear(2, 2)
    before = trained(layer)
    with torch.inference_mode():
        assert trained(layer) == before
    # A cast and back drops DDP's hooks as a move and back does.
    assert trained(layer.double().float()) != before


def test_workers_that_are_seeded_by_their_ids_differ_between_ranks(prover, monkeypatch):
    assert "torch.manual_seed(ddp_utils.own_seed(worker.id))" in ported(prover)
    assert "own_seed" not in ported(prover, "manual_seed(worker.id)", "manual_seed(index)")
    hook = "num_workers=1, worker_init_fn=lambda n: random.seed(7 + n)"
    assert "random.seed(ddp_utils.own_seed(7 + n))" in ported(prover, "num_workers=1", hook)
    own_seed, seeds = helpers(prover)["own_seed"], []
    for rank in range(4):
        monkeypatch.setenv("RANK", str(rank))
        seeds += map(own_seed, range(8))
    assert seeds[:8] == list(range(8)) and len(set(seeds)) == 32


def test_ranks_agree_on_a_folder_only_where_all_of_them_arrive(prover):
    assert "agree" not in ported(prover)
    text = ported(prover, "    except OSError:\n", "    finally:\n")
    assert 'agree(not os.path.isdir("out"))' in text and "agree(not os.path.isdir(path))" in text


def test_a_package_that_imports_the_helpers_is_told_to_install_them(prover, tmp_path):
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks" / "__init__.py").touch()
    (tmp_path / "tasks" / "vocab.py").write_text('def save(path):\n    open(path, "w").close()\n')
    files = [*prover[0].files, str(tmp_path / "tasks" / "vocab.py")]
    study = dataclasses.replace(prover[0], folder=str(tmp_path), files=files)
    assert "install" not in " ".join(port_of(study).notes)
    (tmp_path / "setup.py").touch()
    assert "vocab.py now imports ddp_utils.py" in " ".join(port_of(study).notes)


def test_a_package_that_pip_put_in_a_folder_of_the_users_is_not_the_users(tmp_path, monkeypatch):
    (tmp_path / "plots").mkdir()
    (tmp_path / "plots-1.0.dist-info").mkdir()
    (tmp_path / "plots-1.0.dist-info" / "RECORD").write_text("plots/__init__.py,sha256=0,1\n")
    package, script = tmp_path / "plots" / "__init__.py", tmp_path / "train.py"
    package.touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(frames, "_installed", installed_on_python_path())
    assert (frames.user_file(str(package)), frames.user_file(str(script))) == (None, str(script))
    with pytest.raises(NoPatch, match="installed package"):
        Files(Project(), {}).source(str(package))
