"""One search from the command line, and the report on a script that runs out of memory."""

import copy
import json
import shlex
from types import SimpleNamespace

import pytest

from dpdoctor.codemod.proof_cost import Workload
from dpdoctor.commands.plan.recipes import Recipe
from dpdoctor.commands.plan.shortfall import shortfall
from dpdoctor.commands.plan.trials import command_of
from dpdoctor.launch.target import parse_target
from dpdoctor.record.files import load
from dpdoctor.reports import formats, profile
from dpdoctor.rules.engine import diagnose
from tests.support import MIB, dpdoctor, finding, line_of, write_script

RULE = "activations-dominate"
SOURCE = """
net = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(32, 32), nn.Tanh()))).cuda()
for _ in range(3):
    x = torch.ones(64, 8192, 32, device="cuda")
    loss = net(x).mean()
    loss.backward()
"""
OPTIONS = ("--gpus", "1", "--gpu-model", "4090", "--gpu-memory", "640MiB")


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    script = write_script(folder, SOURCE)
    line, without = line_of(script, "net(x)"), "accumulate,checkpointing,compile"
    words = ["--write", "--without", without, "--json", "plan.json", *OPTIONS, "train.py", "--token", "s3cret"]
    done = dpdoctor("plan", *words, cwd=folder)
    assert done.returncode == 0, done.stderr
    return done, load(folder / "plan.json"), folder, line


def test_it_writes_the_set_up_that_it_ran(searched):
    done, planning, folder, _ = searched
    saved = json.loads((folder / "plan.json").read_text())
    (best,) = saved["plans"]
    assert (best["changes"], best["command"]) == (["bf16"], ["python", "train.py", "--token", "***"])
    assert done.stdout.startswith(best["patch"]) and "torch.bfloat16" in (folder / "train.py").read_text()
    run = planning.plans[0].run
    assert run.script.ending == "finished" and run.devices[0].limit_bytes == 640 * MIB > run.highest_peak
    assert planning.before.ran_out_of_memory and planning.written == ["train.py"]
    assert "Not proved: bf16." in done.stdout and "s3cret" not in done.stdout + done.stderr


def test_each_format_has_the_set_up(searched):
    page, markdown = (formats.text_of(searched[1], name) for name in ("html", "markdown"))
    assert page.count('<b class="point') == 2 and "limit, 640 MiB" in page
    assert "| 1 | bf16 |" in markdown and "+    with torch.autocast" in markdown


def test_an_oom_names_the_line_and_ends_with_the_command(searched):
    _, planning, _, line = searched
    found = finding(planning.before, RULE)
    assert (found.severity, found.line) == ("warning", line) and "Accumulating gradients over 2 parts" in found.fix
    assert "bfloat16" in found.fix and 0 < found.saves_bytes < planning.before.devices[0].needed_bytes
    command = profile.for_terminal(planning.before)[-1].line
    assert shlex.split(command) == ["dpdoctor", "plan", *OPTIONS, "train.py", "--token", "***"]


def test_a_launcher_keeps_its_own_command(searched):
    words = ["torchrun", "--nproc-per-node", "2", "train.py"]
    assert command_of(parse_target(["--", *words])) == words
    run = copy.deepcopy(searched[1].before)
    run.script.argv = words
    assert profile.for_terminal(run)[-1].line.endswith(" -- torchrun --nproc-per-node 2 train.py")


@pytest.mark.parametrize(("fill", "severity"), [(0.93, "note"), (0.85, None)])
def test_a_job_that_fits_gets_at_most_a_note_without_what_it_has_already(searched, fill, severity):
    run = copy.deepcopy(searched[1].plans[0].run)
    run.findings, run.devices[0].limit_bytes = [], int(run.highest_peak / fill)
    diagnose(run)
    found = finding(run, RULE)
    assert (found and found.severity) == severity and not (found and "Mixed precision" in found.fix)


def test_where_nothing_fits_it_names_the_smallest_gpus_that_would_do(searched):
    run = searched[1].plans[0].run
    estimator = SimpleNamespace(peaks=lambda recipe: [30_000 * MIB])
    said = " ".join(shortfall(run, estimator, Recipe(), ran_out=False))
    assert "needs about 30,000 MiB" in said and "such as: a100-40, " in said


def test_a_read_only_script_is_refused_before_the_search(tmp_path):
    write_script(tmp_path, SOURCE).chmod(0o444)
    done = dpdoctor("plan", "--write", "train.py", cwd=tmp_path)
    assert done.returncode == 2 and "read-only" in done.stderr and "simulating" not in done.stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [(["--without", "bf61"], "Did you mean bf16?"), (["--backend", "cuda"], "plan always simulates")],
)
def test_bad_usage(searched, words, said):
    done = dpdoctor("plan", *words, "train.py", cwd=searched[2])
    assert done.returncode == 2 and said in done.stderr


def test_the_proofs_cost_counts_the_arithmetic_of_a_model_with_no_wrapper(searched):
    run = copy.deepcopy(searched[1].plans[0].run)
    without = Workload.of(run, 1).seconds
    for span in (span for span in run.processes[0].spans if span.phase == "forward"):
        span.work[0].arithmetic += 0.01
    # 10 ms of an RTX 4090 are about 500 GFLOP, which take a core half a minute.
    assert Workload.of(run, 1).seconds - without == pytest.approx(35, rel=0.1)


def test_steps_do_not_end_a_run_before_the_optimizers_state_is_in_the_peak(tmp_path):
    source = """
    net = nn.Linear(1024, 1024).cuda()
    optimizer = torch.optim.Adam(net.parameters())
    for step in range(1, 100):
        net(torch.ones(8, 1024, device="cuda")).mean().backward()
        if step % 3 == 0:
            optimizer.step()
    """
    write_script(tmp_path, source)
    words = ["--steps", "4", "--gpus", "1", "--without", "bf16,accumulate,checkpointing,compile", "--json", "plan.json"]
    done = dpdoctor("plan", *words, "train.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert load(tmp_path / "plan.json").plans[0].run.processes[0].optimizers[0].steps == 2


def test_the_report_says_how_far_the_runs_got(searched):
    planning = copy.deepcopy(searched[1])
    assert "under the limit, to its end," in formats.text_of(planning, "markdown")
    planning.plans[0].run.script.ending = "stopped"
    assert "under the limit, for 3 steps," in formats.text_of(planning, "markdown")
