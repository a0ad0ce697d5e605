"""Small faulty programs, their printed cures and their near misses, run many to a script."""

import itertools
import textwrap
from dataclasses import dataclass, field

import pytest

from tests.support import profile_file, write_script

# The probe inspects nothing in the third and fourth steps, which it times.
PAST_THE_TIMED_STEPS = """
for _ in range(5):
    nn.Linear(2, 2)(torch.ones(2)).sum().backward()
"""

NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 4)
"""


def net(body):
    """A module with one layer. `body` goes on from the end of its `__init__`, and its last line is the margin."""
    _, *lines, margin = body.split("\n")
    return NET + "".join(f"{line.removeprefix(margin)}\n" for line in lines)


@dataclass
class Fault:
    rule: str
    source: str
    # On the line that the finding names.
    at: str
    says: list
    # Replacements that make the printed cure.
    cure: dict
    severity: str = "error"
    crashes: bool = False
    # It needs a script of its own although it does not crash.
    alone: bool = False
    options: dict = field(default_factory=dict)

    @property
    def cured(self):
        source = textwrap.dedent(self.source)
        for old, new in self.cure.items():
            assert old in source, old
            source = source.replace(old, new)
        return source


def correctness(run):
    return [found for found in run.findings if found.kind == "correctness"]


def run_alone(folder, source, **options):
    """Returns the run, and each finding with the text of its line."""
    path = write_script(folder, source)
    run = profile_file(path, **options)
    lines = path.read_text(encoding="utf-8").split("\n")
    return run, [(found, lines[found.line - 1]) for found in correctness(run)]


def run_together(folder, sources):
    """Runs each source as a function. Returns the script's error, and the findings of each by its name."""
    parts = [
        f"def {name}():\n{textwrap.indent(textwrap.dedent(source), '    ')}\n{name}()\n"
        for name, source in sources.items()
    ]
    run, found = run_alone(folder, PAST_THE_TIMED_STEPS + "".join(parts))
    lines = (folder / "train.py").read_text(encoding="utf-8").split("\n")
    starts = [*(lines.index(f"def {name}():") for name in sources), len(lines)]
    return run.script.error, {
        name: [pair for pair in found if start < pair[0].line <= end]
        for name, (start, end) in zip(sources, itertools.pairwise(starts), strict=True)
    }


class Suite:
    """Makes each run when a test first needs it."""

    def __init__(self, faults, near_misses):
        self.faults, self.near_misses = faults, near_misses
        self._runs = {}

    def check_fault(self, name, folders):
        fault = self.faults[name]
        if fault.crashes or fault.alone:
            run, found = run_alone(folders.mktemp(name), fault.source, **fault.options)
            assert (run.script.error is not None) == fault.crashes, run.script.error
        else:
            silent = {key: other.source for key, other in self.faults.items() if not (other.crashes or other.alone)}
            found = self._shared("faulty", silent, folders)[name]
        assert [(finding.rule, finding.severity) for finding, _ in found] == [(fault.rule, fault.severity)]
        ((finding, line),) = found
        assert fault.at in line
        for words in fault.says:
            assert words in finding.message
        for printed in finding.fix.split("\n"):
            if not printed.lstrip().startswith("#"):
                assert printed.strip().partition("...")[0] in fault.cured, finding.fix

    def check_cure(self, name, folders):
        fault = self.faults[name]
        if fault.alone:
            run, found = run_alone(folders.mktemp(name), fault.cured, **fault.options)
            assert (run.script.error, found) == (None, [])
        else:
            self.check_silence(name, folders)

    def check_silence(self, name, folders):
        cured = {key: fault.cured for key, fault in self.faults.items() if not fault.alone}
        assert self._shared("healthy", {**cured, **self.near_misses}, folders)[name] == []

    def _shared(self, key, sources, folders):
        if key not in self._runs:
            self._runs[key] = run_together(folders.mktemp(key), sources)
        error, found = self._runs[key]
        assert error is None, error
        return found


def scenario_tests(faults, near_misses):
    """A class of tests, for a module to keep under a name that pytest collects."""
    suite = Suite(faults, near_misses)

    class Tests:
        @pytest.mark.parametrize("name", faults)
        def test_the_fault_is_found(self, name, tmp_path_factory):
            suite.check_fault(name, tmp_path_factory)

        @pytest.mark.parametrize("name", faults)
        def test_the_printed_cure_works(self, name, tmp_path_factory):
            suite.check_cure(name, tmp_path_factory)

        @pytest.mark.parametrize("name", near_misses)
        def test_the_near_miss_is_silent(self, name, tmp_path_factory):
            suite.check_silence(name, tmp_path_factory)

    return Tests
