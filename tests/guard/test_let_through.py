import signal

import pytest


@pytest.fixture
def url(sandbox):
    (sandbox.base / "served").write_text("weights")
    return (sandbox.base / "served").as_uri()


def test_tempfile_is_real_but_the_rest_of_the_temp_folder_is_not(sandbox):
    (sandbox.temp / "old.pt").write_text("old")
    sandbox.run("""
        import os, subprocess, tempfile
        for folder in (tempfile.mkdtemp(), tempfile.mkdtemp(dir="runs")):
            open(folder + "/python", "w").close()
            subprocess.run(["cp", folder + "/python", folder + "/native"], check=True)
            assert sorted(os.listdir(folder)) == ["native", "python"]
        for name in ("old.pt", "fixed.pt"):
            open(os.path.join(tempfile.gettempdir(), name), "w").write("trial")
        with tempfile.NamedTemporaryFile("w", delete=False) as file:
            file.write("trial")
        os.replace(file.name, "runs/best.pt")
        assert open("latest.pt").read() == "trial"
        tempfile.TemporaryFile(dir="runs").write(b"x")
    """)
    (folder,) = sandbox.temporary()
    assert set(sandbox.temp.iterdir()) == {folder, sandbox.temp / "old.pt"}
    assert (sandbox.temp / "old.pt").read_text() == "old"
    assert set(sandbox.diverted()) == {"../temp/old.pt", "../temp/fixed.pt", "runs/best.pt"}


def test_links_from_a_temp_folder_do_not_expose_real_files(sandbox):
    sandbox.run("""
        import os, shutil, tempfile
        with tempfile.TemporaryDirectory() as folder:
            os.symlink(os.path.abspath("log.txt"), folder + "/soft")
            os.link("runs/best.pt", folder + "/hard")
            for name in ("soft", "hard"):
                open(f"{folder}/{name}", "w").write("trial")
            shutil.move("runs", folder)
    """)


def test_a_download_makes_new_files_and_replaces_none(sandbox, url):
    sandbox.run(
        f"""
        import os
        from urllib.request import urlretrieve
        os.makedirs("data/raw")
        for path in ("data/raw/new", "runs/best.pt"):
            urlretrieve("{url}", path)
            assert open(path).read() == "weights"
        open("data/raw/features", "w").close()
        assert sorted(os.listdir("data/raw")) == ["features", "new"]
        open("data/raw/new", "w").write("edited")
        """,
        changes_project=True,
    )
    assert {path.name: path.read_text() for path in (sandbox.project / "data/raw").iterdir()} == {"new": "weights"}
    assert (sandbox.project / "runs/best.pt").read_text() == "best"
    assert sandbox.temporary() == []


def test_an_unfinished_download_counts_as_temporary(sandbox, url):
    sandbox.run(
        f"""
        import os, signal
        from urllib.request import urlretrieve
        urlretrieve("{url}", "half", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        """,
        changes_project=True,
        code=-signal.SIGKILL,
    )
    assert sandbox.temporary() == [sandbox.project / "half"]


def test_compiler_caches_are_real_and_other_caches_are_not(sandbox):
    sandbox.run(
        """
        import os
        for folder in ("~/.cache/torch_extensions/op", "~/.cache/features", "~/.triton/cache"):
            os.makedirs(os.path.expanduser(folder))
            open(os.path.expanduser(folder + "/file"), "w").close()
        open("runs/best.pt", "w").close()
        exec("open('../chosen', 'w').close()", {"__name__": "triton.runtime.cache"})
        """,
        TRITON_CACHE_DIR=str(sandbox.base),
    )
    made = {str(path.parent.relative_to(sandbox.home)) for path in sandbox.home.rglob("file")}
    assert made == {".cache/torch_extensions/op", ".triton/cache"}
    assert (sandbox.base / "chosen").exists()


def test_trackers_stay_offline(sandbox):
    (sandbox.site / "wandb.py").write_text("def init(mode=None): return mode")
    sandbox.run(
        """
        import os, wandb
        assert os.environ["WANDB_MODE"] == wandb.init(mode="online") == "disabled"
        assert os.environ["MLFLOW_TRACKING_URI"].startswith("file://" + os.environ["SCRATCH"])
        """,
        WANDB_MODE="online",
    )
