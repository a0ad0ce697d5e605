import html
import random
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from dpdoctor.reports.curves import thinned
from dpdoctor.reports.html import page
from tests.reports import saved_runs
from tests.support import ROOT


def marked_peaks(text):
    return [int(size) for size in re.findall(r'class="peak"[^>]* data-bytes="(\d+)"', text)]


@pytest.mark.parametrize("buckets", [0, 1, 7, 100, 5000])
def test_thinning_keeps_the_first_the_highest_and_the_last(buckets):
    draw = random.Random(buckets)
    levels = [(draw.randrange(10**9), draw.randrange(10**9)) for _ in range(1000)]
    kept = [level for _, level in thinned(levels, buckets)]
    assert {levels[0], max(levels, key=sum), levels[-1]} <= set(kept)
    assert len(kept) <= 2 * max(buckets, 1) + 1


def test_the_curves_reach_every_peak_on_one_scale():
    run = saved_runs.measured()
    text = page(run)
    peaks = [device.peak_allocated_bytes for device in run.devices]
    assert marked_peaks(text) == peaks
    outlines = re.findall(r'class="layers">\s*<div [^>]*polygon\((.*?)\)', text)
    tops = [100 - min(float(corner.split()[1][:-1]) for corner in outline.split(",")) for outline in outlines]
    assert tops == pytest.approx([100 * peak / peaks[0] for peak in peaks], abs=0.06)
    assert 'class="gap"' not in text


def test_steps_that_were_not_kept_are_a_gap():
    run = saved_runs.without_steps_3_and_4()
    text = page(run)
    assert text.count('class="gap"') == 4
    assert "<span>3–4</span>" in text
    assert marked_peaks(text) == [device.peak_allocated_bytes for device in run.devices]


def test_memory_that_the_blocks_do_not_explain_is_named():
    run = saved_runs.measured()
    run.devices[1].peak_allocated_bytes += 100 * 2**20
    assert "100 MiB of it was not traced" in page(run)


def test_processes_that_share_a_gpu_have_a_chart_each():
    run = saved_runs.measured()
    run.processes *= 2
    run.devices[0].seen_as[1] = 1
    text = page(run)
    assert "the sum of the peaks of 2 processes" in text
    assert len(marked_peaks(text)) == 5


def test_the_page_stays_small_with_many_gpus():
    run = saved_runs.measured()
    run.devices = [replace(run.devices[index % 4], index=index) for index in range(16)]
    assert len(page(run).encode()) < 2_000_000


def test_a_prediction_says_so():
    text = page(saved_runs.predicted())
    for words in "PREDICTED for", "at its peak (predicted)", "Memory over time (predicted)", "(ESTIMATED, over", "≈ 85":
        assert words in text
    assert "MEASURED" not in text


def test_a_fit_a_refusal_and_runs_without_figures():
    text = page(saved_runs.fit())
    assert '<h1 class="verdict">The largest batch that fits is 32 (predicted).' in text
    assert "runs out of memory" in text
    refused = page(replace(saved_runs.comparison(), verdict=None, refusal="The batches differ."))
    assert "The batches differ." in refused
    assert "MiB" not in refused
    run = saved_runs.never_used_a_gpu()
    assert "never used a GPU" in page(run)
    run.script = saved_runs.hostile().script
    assert "before it used a GPU" in page(run)


@pytest.mark.parametrize("make", [saved_runs.hostile, saved_runs.comparison])
def test_the_users_text_is_inert(make):
    text = page(make())
    assert text.count("</script>") == 1
    assert not re.search("<img|[\x1b\r\udc80]", text)
    assert saved_runs.SPELLED_OUT in html.unescape(text)


def test_no_format_imports_torch_or_pandas():
    program = (
        "import sys; from dpdoctor.reports import html, markdown, perfetto, spreadsheet; "
        "print({'torch', 'pandas'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).strip() == "set()"
