"""`--model` with the name of a published model."""

import ast
import functools
import json
from types import SimpleNamespace

import pytest
import torch

from dpdoctor.commands.settings import Options
from dpdoctor.commands.targets import Request
from dpdoctor.launch.synthetic import library_and_name
from dpdoctor.tracker.stand_ins.named_models import BadModel, build
from tests.support import dpdoctor, need

pytestmark = pytest.mark.simulator


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def test_which_names_are_the_users_own_code(tmp_path):
    names = ["resnet50", "org/model", "hf:gpt2", "timm/resnet50.a1_in1k", "torchvision:vgg11"]
    assert [library_and_name(name)[0] for name in names] == ["", "", "transformers", "timm", "torchvision"]
    (tmp_path / "hf.py").touch()
    for name in ("net.py", "net.py:build", "hf", "hf:build", "torchvision.models:vgg11", "torchvision:models.vgg11"):
        assert library_and_name(name) is None


def test_fit_can_set_the_batch_of_a_model_that_chooses_its_inputs():
    request = Request(model="resnet50")
    assert request.chooses_inputs and "named.record(assumed_batch=24)" in request.target(Options(), 24).generated


def test_making_the_inputs_is_not_timed_as_a_wait_for_data():
    script = Request(model="resnet50").target(Options(), 24).generated
    (function,) = (node for node in ast.parse(script).body if getattr(node, "name", "") == "make_inputs")
    names = {"functools": functools, "named": SimpleNamespace(make_input=torch.zeros)}
    exec(ast.unparse(function), names)
    assert names["make_inputs"](24) is names["make_inputs"](24) and len(names["make_inputs"](12)) == 12


def test_a_language_model_from_its_config(tmp_path):
    need("transformers")
    (tmp_path / "tiny").mkdir()
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 1, "vocab_size": 99, "n_positions": 16}
    (tmp_path / "tiny/config.json").write_text(
        json.dumps({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], **sizes})
    )
    done = dpdoctor("profile", "--backend", "simulated", "--gpus", 2, "--steps", 2, "--json", "-", "--model", "tiny")
    assert done.returncode == 0, done.stderr
    run = json.loads(done.stdout)
    assert run["steps"] == 2 and all(device["peak_allocated_bytes"] for device in run["devices"])
    said = "GPT2LMHeadModel, 1,808 parameters in float32. Assumed: --input 8x16:int64:99."
    assert said in " ".join(done.stderr.split())


def test_a_mistyped_name_is_bad_input():
    need("torchvision")
    done = dpdoctor("profile", "--backend", "simulated", "--model", "torchvision:resnet5O")
    assert (done.returncode, done.stdout) == (2, "")
    assert "torchvision has no model named resnet5O.\nDid you mean resnet50?" in done.stderr


def test_image_models_say_what_their_input_is():
    need("torchvision", "timm")
    shared, only_timms = (build("", name, needs_input=True) for name in ("resnet18", "test_resnet.r160_in1k"))
    assert (shared.library, shared.make_input(2).shape) == ("torchvision", (2, 3, 224, 224))
    assert (only_timms.library, only_timms.sample) == ("timm", (3, 160, 160))
    with torch.device("meta"):
        bare, prefixed = (build(library, "convnext_tiny", needs_input=True) for library in ("", "torchvision"))
    assert [model.differs_from_timms for model in (bare, prefixed, shared)] == [True, False, False]
    for library, name, said in [
        ("timm", "resnet18.nonsense", "no model named"),
        ("torchvision", "s3d", "with --input"),
        ("torchvision", "ssd300_vgg16", "trains on boxes"),
    ]:
        with pytest.raises(BadModel, match=said):
            build(library, name, needs_input=True)
