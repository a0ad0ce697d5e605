import json
import re

import pytest

from dpdoctor.reports.perfetto import trace_events
from tests.reports import saved_runs


def events_of(run, kind):
    return [event for event in json.loads(trace_events(run))["traceEvents"] if event["ph"] == kind]


@pytest.mark.parametrize("make", [saved_runs.measured, saved_runs.without_steps_3_and_4])
def test_each_gpu_has_a_counter_that_reaches_its_peak_and_slices_that_nest(make):
    run = make()
    counters, slices = events_of(run, "C"), events_of(run, "X")
    for pid, device in enumerate(run.devices, 1):
        counter = [event for event in counters if event["pid"] == pid]
        assert max(event["args"]["bytes"] for event in counter) == device.peak_allocated_bytes
        moments = [event["ts"] for event in counter]
        assert moments == sorted(set(moments))
        track = sorted((event for event in slices if event["pid"] == pid), key=lambda event: event["ts"])
        assert {"scatter", "apply", "backward", "step 2 (slowed by recording)"} <= {event["name"] for event in track}
        ends = []
        for event in track:
            ends = [end for end in ends if end > event["ts"]] + [event["ts"] + event["dur"]]
            assert ends == sorted(ends, reverse=True)
            assert len(ends) <= 2
    gaps = [event for event in slices if event["name"] == "not kept in the record"]
    assert len(gaps) == (0 if make is saved_runs.measured else 4)


def test_a_slice_lasts_as_long_as_its_phase_did():
    run = saved_runs.measured()
    spans = [span for span in run.processes[0].spans if span.phase == "apply"]
    recorded = [span.device_seconds.get(2, span.seconds) * 1e6 for span in spans]
    drawn = [event["dur"] for event in events_of(run, "X") if (event["pid"], event["name"]) == (3, "apply")]
    assert drawn == pytest.approx(recorded, abs=0.01)


def test_a_prediction_says_so():
    names = [event["args"].get("name") for event in events_of(saved_runs.predicted(), "M")]
    assert "GPU 3 (predicted memory, ESTIMATED times)" in names


def test_the_users_text_is_inert():
    run = saved_runs.hostile()
    assert not re.search("[\x1b\r\udc80]", json.dumps(json.loads(trace_events(run)), ensure_ascii=False))
    assert f"{saved_runs.SPELLED_OUT}:41" in {event["args"].get("line") for event in events_of(run, "X")}


def test_a_run_without_gpus_is_an_empty_trace():
    assert json.loads(trace_events(saved_runs.never_used_a_gpu()))["traceEvents"] == []
