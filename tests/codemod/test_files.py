"""Diffs apply, files keep their form, and writing is all or nothing."""

import os
import subprocess

import libcst as cst
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpdoctor.codemod import writing
from dpdoctor.codemod.diff import unified_diff
from dpdoctor.codemod.project import Files, Project
from dpdoctor.codemod.syntax.editing import Edit
from dpdoctor.codemod.syntax.source import NoPatch, Source
from dpdoctor.errors import BadInput, DpdoctorError

LINES = st.lists(st.sampled_from([b"a\n", b"b\r\n", b"\n", b"--- a\n", b"caf\xe9\n", b"\x0c\n", b"x\ry\n", b"end"]))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(LINES, LINES, st.sampled_from(["train.py", "my folder/é.py", 'a"b.py', "tab\there.py"]))
def test_git_applies_any_diff_byte_for_byte(tmp_path_factory, old, new, name):
    old, new = b"\xef\xbb\xbf#\n" + b"".join(old), b"\xef\xbb\xbf# new\n" + b"".join(new)
    folder = tmp_path_factory.mktemp("diff")
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(old)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        diff = unified_diff({str(path): old}, {str(path): new}).encode("utf-8", "surrogateescape")
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=diff + b"\nThe report.\n", cwd=folder, check=True)
    assert path.read_bytes() == new


@pytest.mark.parametrize(
    "form",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: ("# coding: latin-1\n" + text.replace("    ", "\t")).encode("latin-1"),
        lambda text: text.replace("    ", "  ").rstrip("\n").encode(),
    ],
)
def test_an_edit_takes_the_files_encoding_line_ends_and_indentation(form):
    old = "import os\n\nfor x in y:\n    # déjà vu\n    gone()  # why\n    kept( 1 )\n"
    new = (
        "import copy\nimport os\n\n\nclass A:\n    pass\n\n\n"
        "for x in y:\n    # déjà vu\n    # why\n    kept( 1 )\n    if a:\n        b()\n"
    )
    edit = Edit(source := Source("train.py", "train.py", form(old)))
    gone, kept = map(source.statement_of, source.calls)
    edit.remove(gone)
    edit.insert_after(kept, cst.parse_statement("if a:\n    b()\n"))
    edit.define(cst.parse_statement("class A:\n    pass\n"), kept)
    assert edit.library("copy") == "copy"
    assert edit.result() == {"train.py": form(new)}


def test_an_installed_package_is_never_opened_for_patching(tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "net.py").write_text("x = 1\n")
    (tmp_path / "net.py").symlink_to(tmp_path / "site-packages" / "net.py")
    with pytest.raises(NoPatch, match="installed package"):
        Files(Project(), {}).source(str(tmp_path / "net.py"))


@pytest.fixture
def two_files(tmp_path):
    paths = [tmp_path / "a.py", tmp_path / "b.py"]
    for path in paths:
        path.write_bytes(b"old")
    project = Project()
    assert [project.original(str(path)) for path in paths] == [b"old", b"old"]
    return project, paths, dict.fromkeys(map(str, paths), b"new")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_writing_keeps_the_mode_and_leaves_nothing_behind(two_files, tmp_path):
    project, paths, patched = two_files
    paths[0].chmod(0o751)
    writing.write(project, patched)
    assert contents(tmp_path) == {"a.py": b"new", "b.py": b"new"}
    assert paths[0].stat().st_mode & 0o777 == 0o751


def test_one_changed_file_keeps_all_from_being_written(two_files, tmp_path):
    project, paths, patched = two_files
    paths[1].write_bytes(b"edited")
    with pytest.raises(BadInput, match=r"b\.py has changed"):
        writing.write(project, patched)
    assert contents(tmp_path) == {"a.py": b"old", "b.py": b"edited"}


def test_a_read_only_file_is_refused(two_files, tmp_path):
    project, paths, patched = two_files
    paths[1].chmod(0o444)
    with pytest.raises(BadInput, match="read-only"):
        writing.write(project, patched)
    assert contents(tmp_path) == {"a.py": b"old", "b.py": b"old"}


@pytest.mark.parametrize(
    ("fault", "raised"), [(OSError(28, "No space"), DpdoctorError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_failure_half_way_puts_the_first_file_back(two_files, tmp_path, monkeypatch, fault, raised):
    project, paths, patched = two_files
    replace, faults = os.replace, [fault]

    def fail_once_on_the_second(draft, path):
        if path == str(paths[1]) and faults:
            raise faults.pop()
        replace(draft, path)

    monkeypatch.setattr(os, "replace", fail_once_on_the_second)
    with pytest.raises(raised):
        writing.write(project, patched)
    assert contents(tmp_path) == {"a.py": b"old", "b.py": b"old"}
