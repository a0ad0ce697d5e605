import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from dpdoctor.launch.sandbox import tiers
from dpdoctor.record.exchange import Settings
from tests.support import ROOT

MACHINE = Path(__file__).parent / "scripts/machine.py"
USER, GROUP = 4242, 4343
# For each kind of machine: the tier that it should get, and the system calls that it forbids.
MACHINES = {
    "overlay": ("overlay", []),
    "overlay-not-root": ("overlay", []),
    "landlock": ("landlock", ["unshare"]),
    "python": ("python", ["unshare", "landlock"]),
}
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount and to change user")


class Sandbox:
    """A project folder, and a way to run scripts in it on one kind of machine."""

    def __init__(self, base, machine, package):
        self.base, (self.tier, self._forbidden) = base, MACHINES[machine]
        self.project, self.temp, self.home, self.site = (base / name for name in ("project", "temp", "home", "site"))
        for folder in (self.project / "runs", self.temp, self.home, self.site):
            folder.mkdir(parents=True)
        (self.project / "runs/best.pt").write_text("best")
        (self.project / "log.txt").write_text("one\n")
        (self.project / "latest.pt").symlink_to("runs/best.pt")
        self.user = [USER, GROUP] if machine == "overlay-not-root" else []
        # Another user may have no access to the environment, and then only the standard library is there.
        self.python = os.path.realpath(sys.executable) if self.user else sys.executable
        self._package = package if self.user else ROOT
        self.mounts, self.owners, self.before = [], {}, []

    def snapshot(self):
        found = {}
        for path in [self.project, *self.project.rglob("*")]:
            status = path.lstat()
            held = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            found[path] = (held, status.st_mode, status.st_mtime_ns, status.st_ino, status.st_nlink)
        return found

    def run(self, source, *args, changes_project=False, code=0, **variables):
        """Run a script, check that the project is as it was, and return what it printed."""
        script = self.base / "script.py"
        script.write_text(textwrap.dedent(source))
        with tempfile.TemporaryFile() as result:
            done = self._start([script, *args], {"result": result.fileno()}, changes_project, variables)
            result.seek(0)
            self.writes = json.loads(result.read() or pytest.fail(done.stderr))
        assert self.writes["code"] == code, done.stderr
        assert self.writes["guard"] == self.tier, self.writes["reason"]
        assert "sitecustomize" not in done.stderr and "Exception ignored" not in done.stderr, done.stderr
        return done.stdout

    def dpdoctor(self, *words, **variables):
        """Run the command line, check that the project is as it was, and return its exit code and all it printed."""
        done = self._start(words, {}, False, variables)
        return done.returncode, " ".join(f"{done.stderr} {done.stdout}".split())

    def _start(self, words, machine, changes_project, variables):
        for path in [self.base, *self.base.rglob("*")] if self.user else ():
            os.lchown(path, *self.owners.get(path, (USER, USER)))
        machine |= {"forbid": self._forbidden, "user": self.user, "mounts": list(map(str, self.mounts))}
        inherited = {name: value for name, value in os.environ.items() if "CACHE" not in name}
        snapshot, temporary = self.snapshot(), set(self.temp.iterdir())
        done = subprocess.run(
            [*self.before, sys.executable, MACHINE, json.dumps(machine | {"python": self.python}), *map(str, words)],
            cwd=self.project,
            env={
                **inherited,
                "PYTHONPATH": os.pathsep.join([str(self.site), str(self._package), os.environ.get("PYTHONPATH", "")]),
                "TMPDIR": str(self.temp),
                "HOME": str(self.home),
                **variables,
            },
            pass_fds=[machine["result"]] if "result" in machine else [],
            capture_output=True,
            text=True,
            timeout=60 if "result" in machine else 600,
        )
        assert changes_project or self.snapshot() == snapshot
        assert set(self.temp.iterdir()) == temporary
        return done

    def diverted(self):
        return {
            os.path.relpath(write["path"], self.project): (write["action"], write["existed"])
            for write in self.writes["diverted"]
        }


@functools.cache
def _why_not(tier):
    return "" if tier == "python" else tiers.why_not(tier, Settings("simulated", "h200", "pcie5", None))


@pytest.fixture(scope="session")
def open_package():
    """A copy of dpdoctor that any user can read."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        shutil.copytree(ROOT / "dpdoctor", f"{folder}/dpdoctor")
        yield folder


@pytest.fixture(params=[pytest.param(name, marks=[needs_root] * ("root" in name)) for name in MACHINES])
def sandbox(request, open_package):
    # CI must hold every tier, so there a missing one fails.
    if "CI" not in os.environ and (problem := _why_not(MACHINES[request.param][0])):
        pytest.skip(problem)
    # Not pytest's folder, which is closed to other users. Overlayfs's options give a meaning to the odd characters.
    with tempfile.TemporaryDirectory(prefix="guard,a") as base:
        os.chmod(base, 0o755)
        yield Sandbox(Path(base).resolve(), request.param, open_package)
