"""A few of the cases, against what real CUDA did. `make score` runs them all."""

import json

import pytest

from tests.support import CASES, peaks, profile_file

pytestmark = pytest.mark.simulator

TRUTH = {(c["script"], *c["args"], c["gpus"]): c for c in json.loads((CASES / "truth.json").read_text())}
CHOSEN = [
    ("language_model.py", 4),
    ("wide_mlp.py", 4),
    ("big_classifier.py", 2),
    ("resnet.py", "--amp", 4),
    ("speech_gru.py", 2),
    ("experts.py", 4),
]


@pytest.mark.parametrize("case", CHOSEN, ids=lambda case: " ".join(map(str, case)))
def test_predicted_peaks_match_the_measured_ones(case):
    script, *args, gpus = case
    run = profile_file(CASES / script, *args, gpus=gpus)
    # Made-up values route the experts' tokens, so only that case is not exact.
    tolerance = 0.03 if script == "experts.py" else 0.005
    assert peaks(run) == pytest.approx(TRUTH[case]["peak_allocated_bytes"], rel=tolerance)
    reserved = [device.peak_reserved_bytes for device in run.devices]
    assert reserved == pytest.approx(TRUTH[case]["peak_reserved_bytes"], rel=0.15)
