"""Saved runs: reading them, and how they are shown. The sample was measured on an H200 under splitgpu."""

import gzip
import io
import json
import subprocess
import sys

import pytest

from dpdoctor.analysis.devices import merge_devices
from dpdoctor.cli.output import show
from dpdoctor.errors import BadInput
from dpdoctor.record.decoding import decode
from dpdoctor.record.encoding import write_whole
from dpdoctor.record.files import load_run
from dpdoctor.record.run import Run
from dpdoctor.record.trace import ScriptError
from dpdoctor.reports import terminal
from dpdoctor.rules.engine import diagnose
from tests.support import DATA, MIB, command_line, dpdoctor, environment, finding


@pytest.fixture(scope="module")
def saved():
    return json.loads(gzip.decompress((DATA / "runs" / "format1_cuda.json.gz").read_bytes()))


@pytest.fixture
def file(saved, tmp_path):
    path = tmp_path / "run.json"
    path.write_text(json.dumps(saved))
    return path


def rendered(run):
    stream = io.StringIO()
    show(terminal.render(run, 80, with_traceback=True), stream)
    return stream.getvalue()


def test_a_trace_from_a_real_gpu_gives_the_same_breakdown_and_the_measured_saving(saved):
    run = decode(Run, saved)
    assert merge_devices(run.processes) == run.devices
    run.findings = []
    diagnose(run)
    # With the loss inside, the same card measured a peak that was lower by exactly this much.
    assert finding(run, "loss-on-output-device").saves_bytes == pytest.approx(3_407_872_000, abs=MIB)


def test_the_report_fits_80_columns_in_a_pipe_and_needs_no_torch(file):
    modules = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    modules += "; import dpdoctor.__main__"
    done = subprocess.run(
        [sys.executable, "-c", modules, "report", file], capture_output=True, text=True, env=environment(), check=True
    )
    lines = done.stdout.splitlines()
    assert lines[1].startswith("MEASURED on one H200 shown as 4")
    assert "GPU 0 peaks at 4,292 MiB, 6.3× the others. One change frees 3,250 MiB." in lines[:6]
    assert "not multi-GPU times" in done.stdout
    assert max(map(len, lines)) <= 80 and "\x1b" not in done.stdout
    assert not {"torch", "pandas"} & set(done.stderr.split())


def test_a_prediction_never_passes_for_a_measurement(saved):
    text = rendered(decode(Run, {**saved, "backend": "simulated"}))
    assert "PREDICTED" in text and "ESTIMATED" in text and "measured" not in text.lower()


def test_an_ascii_terminal_gets_a_legible_report(file):
    done = dpdoctor("report", file, env={"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and done.stdout.isascii() and "?" not in done.stdout


def test_a_closed_pipe_is_no_error(file):
    with subprocess.Popen(
        command_line("report", file), stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment()
    ) as report:
        report.stdout.close()
        assert (report.stderr.read(), report.wait()) == (b"", 0)


def test_the_users_text_stays_text(saved):
    run, hostile = decode(Run, saved), "[red]x[/red]\x1b[2J:smile:\udcff"
    run.script.argv, run.script.ending = [hostile], "failed"
    run.script.error = ScriptError("Error", hostile, hostile, 1, hostile)
    run.findings[0].fix = run.findings[0].file = run.devices[0].at_peak[0].file = hostile
    text = rendered(run)
    assert text.count(r"[red]x[/red]\x1b[2J:smile:\udcff") >= 5 and "\x1b" not in text


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "is empty"),
        (b'{"format": 1, "backend": "cu', "cut short"),
        (b"\x80\x02}q", "not JSON"),
        (b"[1]", "not a run file"),
        (b'{"format": 2, "backend": "cuda"}', "Upgrade dpdoctor"),
        (b'{"format": 1, "backend": "cuda"}', "missing required field `script`"),
    ],
)
def test_a_file_that_is_not_a_run_gets_a_clear_message(tmp_path, content, said):
    (tmp_path / "run.json").write_bytes(content)
    with pytest.raises(BadInput, match=said):
        load_run(tmp_path / "run.json")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "run.json").write_text("old")
    with pytest.raises(UnicodeError):
        write_whole(tmp_path / "run.json", "half\udcff")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("run.json", "old")]


@pytest.mark.parametrize("how", ["option", "comment", "string"])
def test_a_finding_can_be_silenced(saved, how):
    run = decode(Run, {**saved, "findings": [], "outlook": None})
    marker = "# dpdoctor: ignore[large-linear, loss-on-output-device]"
    run.setup.ignored_rules = ["loss-on-output-device"] * (how == "option")
    for excerpt in run.excerpts:
        if excerpt.line == 42:
            excerpt.text += {"option": "", "comment": f"  {marker}", "string": f"; x = '{marker}'"}[how]
    diagnose(run)
    assert (finding(run, "loss-on-output-device") is None) == (how != "string")
    assert ("Silenced: loss-on-output-device." in rendered(run)) == (how != "string")
