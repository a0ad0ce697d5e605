"""torch.compile on simulated GPUs: its memory, its values, and what the report says of it."""

import json
from unittest import mock

import pytest

from dpdoctor.compat import frames
from dpdoctor.hardware.costs import CostModel
from dpdoctor.hardware.gpus import MODELS
from dpdoctor.hardware.links import LINKS
from dpdoctor.reports.caveats import caveats
from tests.simulator.names import SCRIPTS, checks_in
from tests.support import CASES, line_of, profile_file

pytestmark = pytest.mark.simulator

SCRIPT = SCRIPTS / "compiled.py"
REAL_VALUES = "real_values_match_eager_mode"


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    truth = json.loads((CASES / "compiled" / "truth.json").read_text(encoding="utf-8"))
    (peak,) = next(case["peak_allocated_bytes"] for case in truth if case["args"] == ["whole_step"])
    variables = {"COMPILED_CASES": CASES / "compiled", "REAL_PEAK": peak, "TORCHINDUCTOR_CACHE_DIR": folder / "cache"}
    with mock.patch.dict("os.environ", {name: str(value) for name, value in variables.items()}, REAL_GRADIENTS="0"):
        run = profile_file(SCRIPT, folder / "outcomes.jsonl", gpus=2, allow_writes=True)
    outcomes = dict(map(json.loads, (folder / "outcomes.jsonl").read_text(encoding="utf-8").splitlines()))
    return run, outcomes, folder / "cache"


@pytest.mark.parametrize("check", [name for name in checks_in(SCRIPT.name) if name != REAL_VALUES])
def test_compiled_code(compiled, check):
    assert compiled[1][check] is None, compiled[1][check]


def test_real_values_are_computed(outcome):
    failure = outcome(SCRIPT.name, REAL_VALUES, "real")
    assert failure is None, failure


def test_a_decorated_step_has_its_phases_and_categories(compiled):
    run = compiled[0]
    for step in (1, 2, 3):
        phases = [span.phase for span in run.processes[0].spans if span.step == step]
        assert [phase for phase in phases if phase in ("forward", "backward", "optimizer")][:3] == [
            "forward", "backward", "optimizer"
        ]  # fmt: skip
    assert max(run.devices[0].at_peak, key=lambda row: row.bytes).category == "activation"


def test_the_report_says_what_was_planned_and_what_was_not(compiled):
    run = compiled[0]

    def said(comment):
        line = line_of(SCRIPT, f"# {comment}")
        here = (guess for guess in run.processes[0].guesses if guess.site.file.endswith(SCRIPT.name))
        return {(guess.kind, guess.detail) for guess in here if guess.site.line == line}

    assert said("planned") == {("plan", "")} and said("never called") == set()
    failure = "compile", "compiling raised KeyError: 'lost'"
    assert said("forward fails") == said("backward fails") == {failure} and failure in said("wrapper fails")
    assert ("plan", "CUDA graphs' pools") in said("one graph") and "break" in dict(said("one graph"))
    text = " ".join(caveats(run))
    assert f"compiled.py:{line_of(SCRIPT, '# forward fails')}" in text and "KeyError: 'lost'" in text


def test_nothing_is_written_to_inductors_cache(compiled):
    assert [path for path in compiled[2].rglob("*") if path.is_file()] == []


def test_a_real_runs_generated_wrapper_is_not_the_users_code():
    assert frames.user_file("/tmp/cache/gu/cguuxzfqiwurste3jc2ksh5leold5qdbasrxyriqkvso2e5vasg4.py") is None
    assert frames.user_file("/tmp/cache/gu/train.py") is not None


# What Inductor chose on an H200, for the products whose times differed by over a third.
@pytest.mark.parametrize(
    ("precision", "sizes", "was_padded"),
    [
        ("half", (8192, 768, 50257), True),
        ("half", (8192, 50257, 768), True),
        ("half", (4096, 768, 30522), True),
        ("half", (6304, 768, 1001), True),
        ("half", (768, 6107, 3072), True),
        ("half", (512, 512, 515), False),
        ("tf32", (8192, 768, 50257), True),
        ("tf32", (8192, 50257, 768), True),
        ("tf32", (512, 512, 515), False),
        ("float32", (768, 6107, 3072), False),
    ],
)
def test_products_are_padded_as_on_a_real_gpu(precision, sizes, was_padded):
    from dpdoctor.backends.simulated.compiler.padding import is_faster_padded

    assert is_faster_padded(CostModel(MODELS["h200"], LINKS["nvlink"]), precision, 1, *sizes) == was_padded
