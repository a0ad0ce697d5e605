import signal

import pytest


@pytest.fixture
def url(sandbox):
    (sandbox.base / "served").write_text("weights")
    return (sandbox.base / "served").as_uri()


def test_temporary_files_serve_other_programs_and_are_not_listed(sandbox):
    (sandbox.temp / "old.pt").write_text("old")
    sandbox.run("""
        import os, subprocess, tempfile
        for folder in (tempfile.mkdtemp(), tempfile.mkdtemp(dir="runs")):
            open(folder + "/python", "w").close()
            subprocess.run(["cp", folder + "/python", folder + "/native"], check=True)
            assert sorted(os.listdir(folder)) == ["native", "python"]
        subprocess.run("echo x > $(mktemp) && grep -q old $TMPDIR/old.pt && rm $TMPDIR/tmp.*", shell=True, check=True)
        open(os.path.join(tempfile.gettempdir(), "old.pt"), "w").write("trial")
        with tempfile.NamedTemporaryFile("w", delete=False) as file:
            file.write("trial")
        os.replace(file.name, "runs/best.pt")
        assert open("latest.pt").read() == "trial"
        tempfile.TemporaryFile(dir="runs").write(b"x")
    """)
    assert (sandbox.temp / "old.pt").read_text() == "old"
    assert set(sandbox.diverted()) == {"../temp/old.pt", "runs/best.pt"}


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
        urlretrieve("{url}", "data/raw/edited")
        open("data/raw/edited", "w").write("edited")
        urlretrieve("{url}")
        """,
        changes_project=True,
    )
    assert {path.name: path.read_text() for path in (sandbox.project / "data/raw").iterdir()} == {"new": "weights"}
    assert (sandbox.project / "runs/best.pt").read_text() == "best"
    assert sandbox.writes["downloads"] == [str(sandbox.project / "data/raw/new")]


def test_an_unfinished_download_is_not_kept(sandbox, url):
    sandbox.run(
        f"""
        import os, signal
        from urllib.request import urlretrieve
        urlretrieve("{url}", "half", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        """,
        code=-signal.SIGKILL,
    )
    assert sandbox.writes["downloads"] == []


def test_compiler_caches_that_exist_are_real_and_no_other_cache_is(sandbox):
    (sandbox.home / ".cache/torch_extensions").mkdir(parents=True)
    (sandbox.home / ".nv").mkdir()
    (sandbox.home / ".nv/ComputeCache").symlink_to(sandbox.project)
    sandbox.run(
        """
        import os
        for folder in ("~/.cache/torch_extensions/op", "~/.cache/features", "~/.nv/ComputeCache", "$TRITON_CACHE_DIR"):
            os.makedirs(folder := os.path.expandvars(os.path.expanduser(folder)), exist_ok=True)
            open(folder + "/file", "w").close()
        """,
        TRITON_CACHE_DIR=str(sandbox.base),
    )
    assert list(sandbox.base.rglob("file")) == [sandbox.home / ".cache/torch_extensions/op/file"]


def test_trackers_stay_offline(sandbox):
    (sandbox.site / "wandb.py").write_text("def init(mode=None): return mode")
    sandbox.run(
        """
        import os, wandb
        assert os.environ["WANDB_MODE"] == wandb.init(mode="online") == "disabled"
        assert os.environ["MLFLOW_TRACKING_URI"].startswith("file://" + os.environ["DPDOCTOR_RUN"])
        """,
        WANDB_MODE="online",
    )
