import os
import shutil
import subprocess
from pathlib import Path

SCRIPT = Path(__file__).parent / "scripts/random_operations.py"
SEEDS = int(os.environ.get("GUARD_TEST_SEEDS", "30"))


def plant(folder):
    for name in ("a/b", "b"):
        (folder / name).mkdir(parents=True)
    for name in ("f", "a/f", "a/g", "a/b/f"):
        (folder / name).write_text(f"real {name}")
    (folder / "link").symlink_to("a")
    (folder / "a/link").symlink_to("../f")


def test_operations_behave_as_on_a_real_copy_and_change_nothing(sandbox):
    shutil.rmtree(sandbox.project)
    for seed in range(SEEDS):
        plant(sandbox.project / str(seed))
        plant(sandbox.base / "copy" / str(seed))
    expected = subprocess.run(
        [sandbox.python, SCRIPT],
        cwd=sandbox.base / "copy",
        env={**os.environ, "TMPDIR": str(sandbox.temp)},
        capture_output=True,
        text=True,
        check=True,
    ).stdout

    seen = sandbox.run(SCRIPT.read_text())

    for guarded, real in zip(seen.splitlines(), expected.splitlines(), strict=True):
        assert guarded == real
