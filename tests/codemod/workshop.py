"""Tries a codemod on many small scripts, at the cost of a few runs.

Each script is a module, and one driver runs them all. The patched modules must then leave the same numbers.
A script may loop over `STEPS`, of which the codemod and the proof see one and the whole run has four.
"""

import dataclasses
import json
import textwrap

import pytest

from dpdoctor.analysis.usage import usages
from dpdoctor.codemod.base import Case
from dpdoctor.codemod.coverage import Coverage
from dpdoctor.codemod.project import Files, Project, texts_of
from dpdoctor.codemod.survey import Survey
from dpdoctor.codemod.syntax.source import NoPatch
from dpdoctor.commands.profile import Runner
from dpdoctor.commands.settings import Options
from dpdoctor.launch.target import parse_target
from dpdoctor.record.basics import Site
from dpdoctor.record.proof import Experiment, ProofConditions
from dpdoctor.rules.engine import find_rule
from dpdoctor.strategies.single.conversion import OnOneGpu
from tests.support import line_of, write_script

# 11 rows make chunks of 3, 3, 3 and 2. The last chunk of `padded` is all padding.
_PRELUDE = """
net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 5))
model = nn.DataParallel(net).cuda()
x, y = torch.randn(11, 4), torch.randint(1, 5, (11,))
padded = y * (torch.arange(11) % 4 < 2) * (torch.arange(11) < 9)
weights = torch.tensor([0.0, 1.0, 9.0, 0.5, 3.0]).cuda()
"""

_DRIVER = """
import builtins, importlib, json, os, sys

builtins.STEPS = range(int(sys.argv.pop(1)))

# New code at the address of a finished module's would pass for the next turn of a loop.
kept = []
sys.addaudithook(lambda event, args: event == "exec" and kept.append(args))
for name in sys.argv[2:]:
    torch.manual_seed(0)
    try:
        module = importlib.import_module(name)
        tensors = [getattr(module, "loss", torch.zeros(1)), *(p.grad for p in module.model.parameters())]
        left = [n for tensor in tensors if tensor is not None for n in tensor.flatten().tolist()]
        left = {"numbers": left, "keys": list(module.model.state_dict()), "said": str(getattr(module, "said", ""))}
    except Exception as error:
        kept.append(error)
        left = {"error": repr(error)}
    descriptor = os.open(f"{sys.argv[1]}/{name}.json", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.write(descriptor, json.dumps(left).encode())
"""


class Workshop:
    def __init__(self, folder, rules, scripts):
        """Both are by name. A comment `# here` marks the line of a script's finding, where the codemod needs one."""
        self._folder, self._names = folder, list(scripts)
        self.paths = {n: write_script(folder, _PRELUDE + textwrap.dedent(s), f"{n}.py") for n, s in scripts.items()}
        self._driver = write_script(folder, _DRIVER)
        files = Files(Project(), {})
        run, _ = self._run({})
        # As in the proof, where a correctness patch is set beside the script on one GPU.
        on_one_gpu = {name: find_rule(rule).kind == "correctness" for name, rule in rules.items()}
        coverages = {}
        for alone in set(on_one_gpu.values()):
            names = [name for name in scripts if on_one_gpu[name] == alone]
            coverage = coverages[alone] = Coverage(files.sources(self.paths[name] for name in names))
            conversion = OnOneGpu() if alone else None
            coverage.take(
                self._run({}, 4, coverage.texts({}), ProofConditions(), names=names, conversion=conversion)[1]
            )
        survey = Survey(run, files)
        survey.take(self._run({}, marked=survey.texts)[1])
        self.patches, self.doubts, self.refusals = {}, {}, {}
        for name, path in self.paths.items():
            own = _only(run, str(path))
            usage = next(usages(own), None)
            site = Site(str(path), line_of(path, "# here")) if "# here" in scripts[name] else usage.typical.site
            try:
                for patch in find_rule(rules[name]).load_codemod()(
                    Case(own, site, usage, files, files.sources([path]), survey)
                ):
                    doubt = next(iter(patch.doubts(coverages[on_one_gpu[name]])), None)
                    self.patches[name], self.doubts[name] = patch, doubt and doubt.replace(f"{folder}/", "")
                    if doubt is None or not patch.has_narrower:
                        break
            except NoPatch as refusal:
                self.refusals[name] = str(refusal).replace(f"{folder}/", "")
        self._changes = {path: text for patch in self.patches.values() for path, text in patch.changes.items()}
        self._results = {}

    def _run(self, changes, gpus=4, marked=None, conditions=None, steps=1, names=None, conversion=None):
        options = Options("simulated", gpus, steps="all", real_values=True, allow_writes=True)
        target = parse_target([str(self._driver), str(steps), str(self._folder), *(names or self._names)])
        runner = Runner.prepare(target, options, lambda text: None)
        experiment = Experiment(texts_of(changes), marked or {}, conditions)
        run, answers = runner.experiment(runner.job(target, "discard", experiment=experiment, conversion=conversion))
        assert run.script.ending == "finished", run.script
        return run, answers

    def text(self, name):
        assert name in self.patches, self.refusals[name]
        return self.patches[name].changes[str(self.paths[name])].decode()

    def left(self, name, patched, gpus=4):
        """After the whole run: the script's loss and gradients, its model's keys, and its variable `said`."""
        if (patched, gpus) not in self._results:
            self._run(self._changes if patched else {}, gpus, steps=4)
            self._results[patched, gpus] = {
                n: json.loads((self._folder / f"{n}.json").read_text()) for n in self._names
            }
        return self._results[patched, gpus][name]


def _only(run, file):
    (trace,) = run.processes
    observations = dataclasses.replace(
        trace.observations, passes=[seen for seen in trace.observations.passes if seen.site.file == file]
    )
    calls, direct = ([c for c in calls if c.stack[0].file == file] for calls in (trace.calls, trace.direct_calls))
    own = dataclasses.replace(trace, calls=calls, direct_calls=direct, observations=observations)
    return dataclasses.replace(run, processes=[own])


def assert_same(old, new, rel=1e-4):
    assert "error" not in old and "error" not in new, (old.get("error"), new.get("error"))
    assert any(old["numbers"])
    assert new["numbers"] == pytest.approx(old["numbers"], rel=rel, abs=rel / 100)
    assert (new["keys"], new["said"]) == (old["keys"], old["said"])
