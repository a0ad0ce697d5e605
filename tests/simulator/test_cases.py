"""Every case that ran to its end on real CUDA, against the accuracy that the README claims."""

import json
import re

import pytest

from dpdoctor.record.encoding import to_json
from tests.cases import score
from tests.support import CASES, ROOT, profile_file

MEASURED = [
    (folder, case)
    for folder in (CASES, CASES / "pitfalls")
    for case in json.loads((folder / "truth.json").read_text())
    if "error" not in case
]
# Between them they use every kind of kernel, so they run on each build of torch. One build is enough for the rest.
ON_EVERY_BUILD = [
    "language_model.py x4", "wide_mlp.py x4", "big_classifier.py x2", "resnet.py --amp x4", "speech_gru.py x2",
    "experts.py x4",
]  # fmt: skip
# The one miss that docs/accuracy.md owns up to.
RESERVED_TOLERANCE = {"depth_two_models.py x4": 0.2}


def claim():
    readme = " ".join((ROOT / "README.md").read_text(encoding="utf-8").split())
    percent, count = re.search(r"within ([\d.]+)% of measured ones on all (\d+)", readme).groups()
    return float(percent) / 100, int(count)


def parameter(folder, case):
    label = score.label(case)
    return pytest.param(folder, case, id=label, marks=[pytest.mark.simulator] if label in ON_EVERY_BUILD else [])


def test_the_readme_counts_these_cases():
    assert claim()[1] == len(MEASURED)
    assert set(ON_EVERY_BUILD) <= {score.label(case) for _, case in MEASURED}


@pytest.mark.parametrize(("folder", "case"), [parameter(*pair) for pair in MEASURED])
def test_predicted_peaks_and_findings_match_the_recorded_ones(folder, case):
    label = score.label(case)
    expected = json.loads((folder / "expected.json").read_text()).get(label, {})
    profiled = profile_file(folder / case["script"], *case["args"], gpus=case["gpus"], link=expected.get("link"))
    run = json.loads(to_json(profiled))
    assert run["script"]["error"] is None
    assert max(map(abs, score.peak_errors(case, run, "peak_allocated_bytes"))) <= claim()[0]
    assert max(map(abs, score.peak_errors(case, run, "peak_reserved_bytes"))) <= RESERVED_TOLERANCE.get(label, 0.15)
    assert score.rule_faults(expected, run) == []
