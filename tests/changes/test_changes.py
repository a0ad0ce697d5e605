"""Each change leaves the training as it was, or is refused with its reason.

One driver runs every script in a process of its own, so that all of them cost three runs.
"""

import dataclasses
import json

import pytest

from dpdoctor.analysis.timeline import Timeline
from dpdoctor.changes.base import case_of
from dpdoctor.changes.catalog import Accumulation, Compile, stacked
from dpdoctor.codemod.project import Files, Project, texts_of
from dpdoctor.codemod.survey import Survey
from dpdoctor.codemod.syntax.source import NoPatch
from dpdoctor.commands.profile import Runner
from dpdoctor.commands.proof_of_changes import prove_changes
from dpdoctor.commands.settings import Options
from dpdoctor.launch.target import parse_target
from dpdoctor.record.proof import Experiment
from tests.changes.scripts import EXACT, REFUSED, ROUNDED
from tests.support import write_script

pytestmark = pytest.mark.simulator

SCRIPTS = {name: entry[:2] for name, entry in (EXACT | ROUNDED | REFUSED).items()}
_DRIVER = """
import gc, importlib, json, multiprocessing, sys
import torch._dynamo, torch.utils.checkpoint

def run(name):
    torch.manual_seed(0)
    try:
        module = importlib.import_module(name)
        state = module.model.state_dict()
        weights = [weight for tensor in state.values() for weight in tensor.flatten()[:8].tolist()]
        left = {"keys": list(state), "said": module.said, "weights": weights}
    except Exception as error:
        left = {"error": repr(error)}
    with open(f"{sys.argv[1]}/{name}.json", "w") as file:
        json.dump(left, file)

# Otherwise each child copies the whole heap as it collects.
gc.freeze()
for name in sys.argv[2:]:
    process = multiprocessing.get_context("fork").Process(target=run, args=(name,))
    process.start()
    process.join()
"""


class Bench:
    def __init__(self, folder):
        self._folder, self._driver = folder, write_script(folder, _DRIVER)
        paths = {name: str(write_script(folder, text, f"{name}.py")) for name, (text, _) in SCRIPTS.items()}
        files = Files(Project(), {})
        run, _, self.before = self._run(SCRIPTS, Experiment())
        survey = Survey(run, files)
        answers = self._run(SCRIPTS, Experiment({}, survey.texts))[1]
        survey.take(answers)
        self.cases, self.patches, self.refusals = {}, {}, {}
        for name, path in paths.items():
            traces = [trace for trace in run.processes if any(path == c.stack[0].file for c in trace.all_calls)]
            (calls,) = [list(found.module_calls.values()) for found in answers if path in found.files]
            case = case_of(dataclasses.replace(run, processes=traces), files, files.sources([path]), survey)
            self.cases[name] = dataclasses.replace(case, module_calls=calls)
            try:
                self.patches[name] = stacked(self.cases[name], SCRIPTS[name][1])
            except NoPatch as refusal:
                self.refusals[name] = str(refusal)
        changes = {path: text for patch in self.patches.values() for path, text in patch.changes.items()}
        self.runs = run, (after := self._run(self.patches, Experiment(texts_of(changes))))[0]
        self.paths, self.after = paths, after[2]

    def _run(self, names, experiment):
        options = Options("simulated", 2, steps="all", real_values=True, allow_writes=True)
        target = parse_target([str(self._driver), str(self._folder), *names])
        runner = Runner.prepare(target, options, lambda text: None)
        run, answers = runner.experiment(runner.job(target, "discard", experiment=experiment))
        assert run.script.ending == "finished", run.script
        return run, answers, {name: json.loads((self._folder / f"{name}.json").read_text()) for name in names}

    def text(self, name):
        assert name in self.patches, self.refusals[name]
        (content,) = self.patches[name].changes.values()
        return content.decode()


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("changes"))


def assert_trains_alike(bench, name, rel, margin):
    text, old, new = bench.text(name), bench.before[name], bench.after.get(name)
    assert "error" not in old and "error" not in new, (old.get("error"), new.get("error"), text)
    assert new["keys"] == old["keys"]
    assert new["said"] == pytest.approx(old["said"], rel=rel, abs=margin), text
    assert new["weights"] == pytest.approx(old["weights"], rel=rel, abs=margin), text


@pytest.mark.parametrize("name", EXACT)
def test_an_exact_change_leaves_the_same_weights_and_logs(bench, name):
    assert_trains_alike(bench, name, 1e-4, 1e-6)


@pytest.mark.parametrize("name", ROUNDED)
def test_mixed_precision_only_rounds(bench, name):
    assert_trains_alike(bench, name, 0.03, 2e-3)
    assert bench.after[name]["weights"] != bench.before[name]["weights"]


@pytest.mark.parametrize("name", REFUSED)
def test_a_change_that_would_be_wrong_is_refused(bench, name):
    assert name in bench.refusals, bench.text(name)
    assert REFUSED[name][2] in bench.refusals[name]


def test_a_second_accumulation_raises_the_count_of_the_first(bench):
    text = bench.text("patched_before")
    assert "in micro_batches(len(x), 6):" in text and text.count(" in micro_batches(") == 1


def test_a_trainer_class_keeps_one_scaler_and_compiles_once(bench):
    constructor = "self.model, self.optimizer = model, optimizer\n        "
    assert f"{constructor}self.scaler = torch.amp.GradScaler(" in bench.text("fp16_clipped")
    (compiled,) = stacked(bench.cases["trainer_class"], [Compile()]).changes.values()
    assert f"{constructor}self.model.compile()\n" in compiled.decode()


def test_the_proof_compares_gradients_at_the_optimizers_steps(bench):
    target = parse_target([bench.paths["parallel"]])
    runner = Runner.prepare(target, Options("simulated", 2), lambda text: None)
    verdict = prove_changes(runner, target, bench.cases["parallel"], {}, SCRIPTS["parallel"][1])
    assert verdict.outcome == "agrees", verdict.text
    assert verdict.text.startswith("Its gradients and the script's agree") and "over 3 steps" in verdict.text


def test_a_frameworks_proof_ends_at_the_second_update_in_both_versions(bench):
    case, target = bench.cases["summed"], parse_target([bench.paths["summed"]])
    traces = [dataclasses.replace(trace, frameworks=["accelerate"]) for trace in case.run.processes]
    case = dataclasses.replace(case, run=dataclasses.replace(case.run, processes=traces))
    runner = Runner.prepare(target, Options("simulated", 2), lambda text: None)
    verdict = prove_changes(runner, target, case, {}, SCRIPTS["summed"][1])
    assert verdict.outcome == "agrees" and "over 2 steps" in verdict.text, verdict.text


@pytest.mark.parametrize("name", ["summed", "sequentials"])
def test_an_estimate_comes_near_the_patched_run(bench, name):
    def peak(run, *changes):
        (process,) = [
            n for n, trace in enumerate(run.processes) if trace.all_calls[0].stack[0].file == bench.paths[name]
        ]
        blocks = Timeline(run).blocks
        blocks = blocks[(blocks["process"] == process) & (blocks["category"] != "workspace")]
        for change in changes:
            blocks = change(blocks)
        return max(blocks["size"][(blocks["born"] <= tick) & (blocks["died"] > tick)].sum() for tick in blocks["born"])

    old, new = bench.runs
    estimate = peak(old, *(change.estimate(bench.cases[name]) for change in SCRIPTS[name][1]))
    assert estimate == pytest.approx(peak(new), rel=0.15)
    assert abs(estimate - peak(new)) < abs(peak(old) - peak(new))


@pytest.mark.parametrize(("change", "reason"), [(Accumulation(16), "too small for 16"), (Compile(), "be compiled")])
def test_replicas_are_neither_compiled_nor_left_without_rows(bench, change, reason):
    with pytest.raises(NoPatch, match=reason):
        change.patch(bench.cases["parallel"])
