import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from dpdoctor.record.writes import read_diverted, read_temporary

ROOT = Path(__file__).parents[2]
# Set this to try the tests that need only the standard library on another interpreter.
PYTHON = os.environ.get("GUARD_TEST_PYTHON", sys.executable)

SITECUSTOMIZE = """
import os
exec(os.environ.get("BEFORE_GUARD", ""))
from dpdoctor.probe.guard import install
install(os.environ["SCRATCH"], [os.environ["EXEMPT"]])
"""


class Sandbox:
    """A project folder, and a way to run scripts in it under the guard."""

    def __init__(self, base):
        self.base = base
        self.project, self.scratch, self.exempt, self.temp, self.home, self.site = (
            base / name for name in ("project", "scratch", "exempt", "temp", "home", "site")
        )
        for folder in (self.project / "runs", self.exempt, self.temp, self.home, self.site):
            folder.mkdir(parents=True)
        (self.site / "sitecustomize.py").write_text(SITECUSTOMIZE)
        (self.project / "runs/best.pt").write_text("best")
        (self.project / "log.txt").write_text("one\n")
        (self.project / "latest.pt").symlink_to("runs/best.pt")

    def snapshot(self):
        found = {}
        for path in self.project.rglob("*"):
            status = path.lstat()
            held = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            found[path] = (held, status.st_mode, status.st_mtime_ns, status.st_ino, status.st_nlink)
        return found

    def run(self, source, *, changes_project=False, code=0, needs_packages=False, **variables):
        """Run a script, check that the project is as it was, and return what it printed."""
        script = self.base / "script.py"
        script.write_text(textwrap.dedent(source))
        before = self.snapshot()
        inherited = {name: value for name, value in os.environ.items() if "CACHE" not in name}
        done = subprocess.run(
            [sys.executable if needs_packages else PYTHON, str(script)],
            cwd=self.project,
            env={
                **inherited,
                "PYTHONPATH": os.pathsep.join([str(self.site), str(ROOT), os.environ.get("PYTHONPATH", "")]),
                "SCRATCH": str(self.scratch),
                "EXEMPT": str(self.exempt),
                "TMPDIR": str(self.temp),
                "HOME": str(self.home),
                **variables,
            },
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == code, done.stderr
        assert "sitecustomize" not in done.stderr and "Exception ignored" not in done.stderr, done.stderr
        assert changes_project or self.snapshot() == before
        return done.stdout

    def diverted(self):
        return {
            os.path.relpath(write.path, self.project): (write.action, write.existed)
            for write in read_diverted(str(self.scratch))
        }

    def temporary(self):
        return [Path(path) for path in read_temporary(str(self.scratch))]


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path.resolve())
