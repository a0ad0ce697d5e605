import os

import pytest

# Python imports the module of a warning filter before the guard starts, so these hold the original functions.
EARLY = ",".join(f"ignore::{module}.Nothing" for module in "bz2 glob pathlib shutil tarfile tempfile".split())


def test_writes_are_read_back_and_listed(sandbox):
    sandbox.run("""
        import os, shutil
        from pathlib import Path
        Path("latest.pt").write_text("trial")
        assert Path("runs/best.pt").read_text() == "trial"
        with open("log.txt", "a") as log:
            assert log.name == "log.txt"
            log.write("two\\n")
        assert Path("log.txt").read_text() == "one\\ntwo\\n"
        os.makedirs("cache")
        Path("cache/features").write_bytes(b"x")
        os.remove("latest.pt")
        os.rename("runs", "old")
        assert Path("old/best.pt").read_text() == "trial"
        assert sorted(os.listdir()) == ["cache", "log.txt", "old"]
    """)
    common = {
        "log.txt": ("write", True),
        "cache": ("mkdir", False),
        "cache/features": ("write", False),
        "latest.pt": ("remove", True),
    }
    # An overlay holds the outcome, and the diversion logs each step.
    outcome = {"runs": ("remove", True), "old": ("mkdir", False), "old/best.pt": ("write", False)}
    steps = {"runs/best.pt": ("write", True), "runs": ("rename", True), "old": ("write", False)}
    assert sandbox.diverted() == common | (outcome if sandbox.tier == "overlay" else steps)


@pytest.mark.parametrize("before", ["", EARLY])
def test_the_standard_library_goes_through_the_guard(sandbox, before):
    sandbox.run(
        """
        import bz2, io, logging, os, shutil, tarfile, tempfile
        from pathlib import Path
        with tarfile.open("runs.tar", "w") as archive:
            archive.add("runs")
        shutil.unpack_archive("runs.tar", "unpacked")
        shutil.copytree("unpacked", "copy")
        assert [str(path) for path in Path("copy").rglob("*.pt")] == ["copy/runs/best.pt"]
        with bz2.open("log.txt", "w") as packed:
            packed.write(b"x")
        with io.FileIO("runs/best.pt", "w") as raw:
            raw.write(b"raw")
        with open("latest.pt", "rb") as file:
            assert isinstance(file.raw, io.FileIO) and file.read() == b"raw"
        logging.basicConfig(filename="train.log")
        with tempfile.NamedTemporaryFile(dir="runs"):
            pass
        assert os.listdir("runs") == ["best.pt"]
        assert shutil.rmtree.avoids_symlink_attacks
        shutil.rmtree("runs")
        Path("log.txt").unlink()
        assert not Path("runs").exists() and not Path("log.txt").exists()
        """,
        PYTHONWARNINGS=before,
    )


def test_modes_and_times_change_only_for_the_script(sandbox):
    sandbox.run("""
        import os
        os.chmod("log.txt", 0o600)
        os.utime("log.txt", (1, 2))
        os.chmod("runs", 0o700)
        assert (os.stat("log.txt").st_mode & 0o777, os.path.getmtime("log.txt")) == (0o600, 2)
    """)
    assert sandbox.diverted()["log.txt"][1] and set(sandbox.diverted()) <= {"log.txt", "runs"}


def test_working_in_a_new_folder_and_a_renamed_one(sandbox):
    sandbox.run("""
        import os, subprocess
        start = os.getcwd()
        os.makedirs("outputs/today")
        subprocess.run(["touch", "first"], cwd="outputs/today", check=True)
        os.chdir("outputs/today")
        assert os.getcwd() == start + "/outputs/today" and os.listdir() == ["first"]
        assert open("../../log.txt").read() == "one\\n"
        os.rename(start + "/runs", "moved")
        os.chdir("moved")
        assert os.getcwd() == start + "/outputs/today/moved"
        open("best.pt", "w").close()
        assert os.path.getsize("best.pt") == 0
    """)


def test_importing_a_module_that_the_script_wrote(sandbox):
    sandbox.run("""
        import os, sys
        from pathlib import Path
        sys.path.insert(0, os.getcwd())
        import colorsys
        Path("generated.py").write_text("value = 1")
        os.mkdir("package")
        Path("package/__init__.py").write_text("value = 2")
        import generated, package
        assert (generated.value, package.value) == (1, 2)
        assert generated.__file__ == os.path.abspath("generated.py")
    """)


def test_only_new_bytecode_of_installed_packages_is_kept(sandbox):
    packages = sandbox.base / "site-packages"
    packages.mkdir()
    (packages / "library.py").write_text("value = 1")
    (sandbox.project / "helper.py").write_text("value = 1")
    source = f"import sys; sys.path += ['.', '{packages}']; import helper, library; print(library.value)"
    sandbox.run(source, PYTHONDONTWRITEBYTECODE="")
    (cached,) = (packages / "__pycache__").iterdir()
    first = cached.read_bytes()
    (packages / "library.py").write_text("value = 22")
    assert sandbox.run(source, PYTHONDONTWRITEBYTECODE="") == "22\n"
    assert cached.read_bytes() == first and sandbox.diverted() == {}


def test_patched_functions_pass_for_built_ins(sandbox):
    sandbox.run("""
        import copy, io, os, pickle
        class Holder:
            opener, stat = open, os.stat
        assert Holder().opener("log.txt").read() and Holder().stat("log.txt").st_size == 4
        for function in (open, os.stat, os.remove, os.rename, os.getcwd, io.FileIO):
            assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function
        assert open is io.open
    """)


def test_devices_and_pipes_pass(sandbox):
    os.mkfifo(sandbox.base / "pipe")
    printed = sandbox.run(
        """
        import os, threading
        open(os.devnull, "w").write("x")
        with open("/dev/stdout", "w") as out:
            out.write("hello")
        writer = threading.Thread(target=lambda: open("../pipe", "w").write("piped"))
        writer.start()
        assert open("../pipe").read() == "piped"
    """,
        "../pipe",
    )
    assert printed == "hello"
    assert sandbox.diverted() == {}


def test_sqlite(sandbox):
    sqlite3 = pytest.importorskip("sqlite3")
    database = sqlite3.connect(sandbox.project / "study.db")
    database.executescript("create table trials (loss); insert into trials values (1)")
    database.close()
    sandbox.run("""
        import sqlite3
        with sqlite3.connect("study.db") as database:
            database.execute("insert into trials values (2)")
        reader = sqlite3.dbapi2.connect("file:study.db?mode=ro", uri=True)
        assert reader.execute("select count(*) from trials").fetchone() == (2,)
        sqlite3.connect("file:new.db", uri=True).execute("create table t (x)")
        sqlite3.connect(":memory:").execute("create table t (x)")
    """)
    assert sandbox.diverted() == {"study.db": ("write", True), "new.db": ("write", False)}


def test_the_list_of_changes_holds_the_outcome_and_not_the_steps(sandbox):
    sandbox.run("""
        import os
        open("runs/draft.pt", "w").write("new"), os.remove("runs/best.pt"), os.rename("runs/draft.pt", "runs/best.pt")
        open("log.txt", "r+").read(), open("cache.lock", "w")
    """)
    assert sandbox.diverted() == {"runs/best.pt": ("write", True)}
