"""Light steps, with torch's real allocator. What a run with them reports must be what a run without them does."""

import pytest

from tests.fakecards.rig import MARKS, SCRIPTS, dpdoctor_on_fakecards
from tests.support import MIB

pytestmark = MARKS


def profile(*words, options=()):
    return dpdoctor_on_fakecards("profile", "--no-patches", *options, SCRIPTS / "steady.py", *words)


def light_steps(run):
    return [found["step"] for found in run["processes"][0]["light"]["steps"]]


def holdings(run):
    return [{(row["category"], row["line"]): row["bytes"] for row in gpu["at_peak"]} for gpu in run["devices"]]


@pytest.mark.parametrize(
    ("words", "peak_step", "first_hooked"),
    [
        (["dp", "range", 44, "validation", 12], 12, 12),
        # The error leaves step 10 with no training, so it is one step with the next.
        (["single", "loader", 44, "error", 10, "larger", 20], 19, 10),
    ],
)
def test_a_surprise_brings_the_hooks_back_in_time(words, peak_step, first_hooked):
    run, whole = profile(*words), profile(*words, options=["--steps", "all"])
    light = light_steps(run)
    assert light[: first_hooked - 7] == list(range(7, first_hooked)) and first_hooked not in light
    assert light[-1] == 38 and not light_steps(whole)
    assert run["script"]["ending"] == "finished" and not run["notes"]
    assert run["devices"][0]["peak_step"] == whole["devices"][0]["peak_step"] == peak_step
    assert holdings(run) == holdings(whole)


def test_a_peak_that_no_hook_announces_is_counted_and_not_explained_wrongly():
    run = profile("single", "while", 1000, "hidden", 10)
    gpu = run["devices"][0]
    assert (run["steps"], run["script"]["ending"]) == (39, "stopped")
    assert gpu["peak_allocated_bytes"] > 256 * MIB and gpu["peak_step"] is None
    assert gpu["at_peak"][0]["category"] == "unattributed"
    assert "With --steps they stay on" in run["notes"][0]


def test_a_job_whose_memory_grows_makes_no_more_steps():
    run = profile("single", "while", 1000, "leak", 0)
    assert (run["steps"], run["processes"][0]["light"]) == (5, {"steps": [], "obstacle": "unlike"})
    assert "tensors-kept-across-steps" in [found["rule"] for found in run["findings"]]
