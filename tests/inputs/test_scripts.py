"""Scripts and models as people save and name them."""

import os

import pytest

from dpdoctor.commands.profile import profile
from dpdoctor.commands.settings import Options
from dpdoctor.commands.targets import refuse_bad_model
from dpdoctor.errors import BadInput
from dpdoctor.launch.excerpts import read_excerpts, read_source
from dpdoctor.launch.synthetic import synthetic_target
from dpdoctor.launch.target import parse_target
from dpdoctor.record.basics import Site
from dpdoctor.record.limits import MAX_SOURCE_FILE_BYTES
from tests.support import dpdoctor, profile_file

STATEMENT = "kept = torch.ones(\n    256, device='cuda')  # café"
SCRIPT = f"import torch\n{STATEMENT}\n"
LATIN_1 = "# -*- coding: latin-1 -*-\n"


def model(name, shape="3x4"):
    return synthetic_target(name, [shape], "mean", "sgd", 1)


@pytest.fixture(autouse=True)
def in_a_folder_with_an_awkward_name(tmp_path, monkeypatch):
    (tmp_path / "mes données").mkdir()
    monkeypatch.chdir(tmp_path / "mes données")


@pytest.mark.parametrize(
    ("first_line", "encoding", "newline"),
    [("#\n", "utf-8-sig", "\r\n"), ("#\f\n", "utf-8", "\r"), (LATIN_1, "latin-1", "\n")],
)
def test_an_excerpt_is_the_same_however_the_script_was_saved(tmp_path, first_line, encoding, newline):
    (tmp_path / "train.py").write_text(first_line + SCRIPT, encoding, newline=newline)
    (excerpt,) = read_excerpts([Site(str(tmp_path / "train.py"), 4)], {})
    assert (excerpt.first_line, excerpt.text) == (3, STATEMENT)


def test_a_linked_latin_1_script_with_crlf_and_an_accent_in_its_name(tmp_path):
    (tmp_path / "real.py").write_text(LATIN_1 + SCRIPT, "latin-1", newline="\r\n")
    os.symlink(tmp_path / "real.py", "mon modèle.py")
    run = profile_file("mon modèle.py", gpus=1)
    (row,) = run.devices[0].at_peak
    assert (row.file, row.line, row.bytes) == ("mon modèle.py", 3, 1024)
    assert run.excerpt(Site(row.file, row.line)).text == STATEMENT


def test_what_python_cannot_run_is_refused_unread(tmp_path):
    (tmp_path / "wide.py").write_text(SCRIPT, "utf-16")
    with open(tmp_path / "weights.bin", "wb") as sparse:
        sparse.truncate(MAX_SOURCE_FILE_BYTES + 1)
    for path, said in ("../wide.py", "UTF-16"), ("../weights.bin", "larger than 16 MiB"), ("/dev/zero", "a device"):
        with pytest.raises(BadInput, match=said):
            parse_target([path])
    with pytest.raises(BadInput, match="UTF-16"):
        model("../wide.py:Net")
    os.mkfifo("pipe.py")
    assert [read_source(path) for path in ("pipe.py", "/dev/zero", "../weights.bin")] == [""] * 3


@pytest.mark.parametrize("shape", ["3 x 4", "3×4", "3,4", "(3, 4)", "[3, 4]:torch.float32"])
def test_shapes_as_people_type_them(shape):
    assert model("json:loads", shape).generated == model("json:loads", "3x4").generated


def test_a_mistyped_model_is_bad_input(tmp_path):
    (tmp_path / "sibling.py").write_text("")
    (tmp_path / "net.py").write_text("import sibling\ndef build(): ...\n")
    os.symlink(tmp_path / "net.py", "net.py")
    done = dpdoctor("profile", "--backend", "simulated", "--model", "net.py:biuld", "--input", "3x4")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.splitlines()[1:] == ["dpdoctor: net.py has no biuld.", "Did you mean build?"]


def test_a_model_that_needs_arguments_is_bad_input():
    run = profile(model("torch.nn:Linear"), Options("simulated"), lambda text: None)
    with pytest.raises(BadInput, match="Linear is missing a required argument: 'in_features'"):
        refuse_bad_model(run)
