import pytest

from tests.support import SAMPLES, finding, profile_file


@pytest.mark.parametrize(
    ("sample", "rule"),
    [
        ("language_model.py", "loss-on-output-device"),
        ("video_batch.py", "input-on-gpu0"),
        ("adam_state.py", "optimizer-state-on-gpu0"),
    ],
)
def test_a_sample_shows_its_cause_and_its_flag_fixes_it(sample, rule):
    faulty, cured = profile_file(SAMPLES / sample, steps=3), profile_file(SAMPLES / sample, "--cured", steps=3)
    assert finding(faulty, rule).severity == "warning"
    assert finding(cured, rule) is None and cured.script.error is None
    assert cured.highest_peak < 0.7 * faulty.highest_peak
