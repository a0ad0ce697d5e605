"""Jobs of which only a few ranks run."""

import dataclasses
import json
import sys
from pathlib import Path

import pytest

from dpdoctor.analysis.absent_ranks import caveats_of, who_stands_for_whom
from dpdoctor.analysis.gate import Limits, judge, unlike_baseline
from dpdoctor.analysis.timeline import Timeline
from dpdoctor.commands import fit, settings
from dpdoctor.commands.baseline import settings_of
from dpdoctor.commands.config import read_settings
from dpdoctor.commands.settings import Options, make_plan
from dpdoctor.errors import BadInput
from dpdoctor.launch.own_ranks import as_ranks
from dpdoctor.launch.target import Target, parse_target
from dpdoctor.record.consistency import check_consistency
from dpdoctor.record.decoding import decode
from dpdoctor.record.encoding import to_json
from dpdoctor.record.exchange import Settings
from dpdoctor.record.run import Run
from dpdoctor.record.world import World
from dpdoctor.reports import formats, wording
from tests.support import MIB, finding, line_of, need, peaks, profile_file, write_script

pytestmark = pytest.mark.simulator

SCRIPTS = Path(__file__).with_name("scripts")


@pytest.fixture(scope="module")
def one_node():
    torchrun = ["torch.distributed.run", "--nnodes", 16, "--nproc-per-node", 4, "--master-addr", "127.0.0.1"]
    return profile_file("-m", *torchrun, SCRIPTS / "large_world.py", ranks=64)


@pytest.fixture(scope="module")
def whole():
    return profile_file(SCRIPTS / "spawned.py", ranks=4)


def test_sums_gathers_meshes_and_checkpoints_work_without_the_other_ranks(one_node):
    # Three backward passes are those of attention.
    assert (one_node.script.error, one_node.script.ending, one_node.steps) == (None, "finished", 6)
    assert [trace.world.rank for trace in one_node.processes] == [0, 1]
    assert [device.same_as for device in one_node.devices] == [None, None, 1, 1]
    assert len({(device.peak_allocated_bytes, device.context_bytes) for device in one_node.devices}) == 1


def test_the_report_says_who_stands_for_whom_and_what_was_made_up(one_node):
    said, stages = who_stands_for_whom(one_node)
    assert "Of 64 ranks, ranks 0-1 ran: rank 1 stands for ranks 2-63." in said and "was not checked" in said
    assert "pipeline" in stages
    assert f":{line_of(SCRIPTS / 'large_world.py', '# from an absent rank')} was made up" in caveats_of(one_node)[1]
    saved = decode(Run, json.loads(to_json(one_node)))
    check_consistency(saved)
    assert all("rank 1 stands for" in formats.text_of(saved, name) for name in ("markdown", "html"))


def test_nothing_is_claimed_or_denied_of_absent_ranks(one_node):
    # Both ranks read the same batches, as the parts of one tensor-parallel replica must.
    assert finding(one_node, "ranks-read-same-data") is None
    assert wording.closing(dataclasses.replace(one_node, findings=[])) == "No findings in the ranks that ran."
    result = judge(one_node, Limits(), None)
    assert not result.violations and result.passed["fail-on"].endswith("in the ranks that ran")


def test_a_world_that_fits_runs_whole(whole):
    assert [(trace.rank, trace.world) for trace in whole.processes] == [(rank, None) for rank in range(4)]
    assert who_stands_for_whom(whole) == []


def test_the_peaks_of_two_processes_are_those_of_the_whole_world(whole, monkeypatch):
    monkeypatch.setattr(settings, "_PROCESSES_THAT_ALWAYS_FIT", 2)
    monkeypatch.setattr(settings.host_memory, "available", lambda: 0)
    run = profile_file(SCRIPTS / "spawned.py", ranks=4)
    assert len(run.processes) == 2 and peaks(run)[0] - peaks(run)[3] == 3 * 16 * MIB
    for figure in ("peak_allocated_bytes", "peak_reserved_bytes", "context_bytes", "stage_peaks"):
        assert [getattr(device, figure) for device in run.devices] == [getattr(d, figure) for d in whole.devices]
    assert "The host lacks the memory for 4 processes, so 2 were started." in run.notes
    assert Timeline(run).peaks(lambda blocks: blocks[:0]) == [0] * 4
    assert finding(run, "ranks-use-gpu0").line == finding(whole, "ranks-use-gpu0").line


def test_spawned_ranks_are_told_of_the_larger_world_and_their_own_hang_is_found():
    run = profile_file(SCRIPTS / "spawned.py", "hang", ranks=256)
    assert [trace.world.size for trace in run.processes] == [256, 256]
    assert any("passed a world size of 4 to init_process_group, and was given 256" in note for note in run.notes)
    hang = finding(run, "collective-mismatch")
    assert (hang.severity, hang.line) == ("error", line_of(SCRIPTS / "spawned.py", "dist.barrier()"))


def test_the_gate_repeats_a_baselines_ranks(one_node, whole):
    assert settings_of(one_node)["ranks"] == 64 and read_settings({"ranks": 64}, "") == {"ranks": 64}
    assert "--ranks 64 then, 4 now" in unlike_baseline(whole, one_node)


def test_lightnings_launcher_starts_two_of_its_ranks(tmp_path):
    need("lightning")
    script = write_script(
        tmp_path,
        """
        import os
        from lightning.fabric import Fabric

        fabric = Fabric(accelerator="cuda", devices=4, strategy="ddp")
        fabric.launch()
        assert (fabric.world_size, os.environ["WORLD_SIZE"], fabric.all_reduce(1, reduce_op="sum")) == (32, "32", 32)
        model = fabric.setup(nn.Linear(8, 8))
        fabric.backward(model(torch.ones(8, device=fabric.device)).sum())
        """,
    )
    run = profile_file(script, ranks=32)
    assert run.script.ending == "finished" and [trace.world.size for trace in run.processes] == [32, 32]


def test_one_node_of_several_meets_on_loopback_and_keeps_its_own_ranks(monkeypatch):
    from torch.distributed.launcher.api import LaunchConfig

    from dpdoctor.backends.simulated.world import launchers

    monkeypatch.setattr(launchers.machine, "settings", Settings("simulated", "h100", "nvlink", 3), raising=False)
    asked = LaunchConfig(4, 4, 8, rdzv_backend="static", rdzv_endpoint="node0.invalid:1", rdzv_configs={"rank": 2})

    def agent(config):
        return config, launchers._start_workers(lambda envs: envs, envs={0: {}, 1: {}})

    config, workers = launchers._launch_agent(agent, asked)
    assert (config.max_nodes, config.nproc_per_node, config.rdzv_endpoint) == (1, 2, "127.0.0.1:0")
    assert [(own["RANK"], own["WORLD_SIZE"]) for own in workers.values()] == [("16", "32"), ("17", "32")]


def test_a_script_that_is_no_rank_is_refused(tmp_path):
    script = write_script(tmp_path, "nn.Linear(2, 2).cuda()(torch.ones(2).cuda()).sum().backward()")
    with pytest.raises(BadInput, match="starts a process group"):
        profile_file("--", sys.executable, "-u", script, ranks=16)


def test_fit_tells_a_ranks_own_batch_from_the_whole_batch(one_node):
    traces = [dataclasses.replace(trace, samples_by_step={1: 2}) for trace in one_node.processes]
    run = dataclasses.replace(one_node, processes=traces)
    assert (fit._largest_batch_taken(run), fit._gpus_sharing_a_batch(run)) == (128, 64)
    assert fit._is_each_ranks_own(run, 2) and not fit._is_each_ranks_own(run, 128)


def test_each_rank_stands_for_those_up_to_the_next_that_runs():
    assert [World(6, rank, [0, 4], 6).stands_for for rank in (0, 4)] == [[0, 1, 2, 3], [4, 5]]
    # On a later node, the last also stands for the earlier nodes.
    assert World(6, 3, [2, 3], 2).stands_for == [0, 1, 3, 4, 5]


def test_only_a_script_that_starts_no_ranks_is_put_under_torchrun(tmp_path):
    write_script(tmp_path, "def start(): torch.multiprocessing.spawn(print)", "starting.py")
    for source, is_wrapped in {"": True, "from starting import start": False, "import lightning as L": False}.items():
        target = parse_target([str(write_script(tmp_path, source)), "--batch", "8"])
        wrapped = as_ranks(target, 8)
        assert ("--nproc-per-node=8" in wrapped.command, wrapped.argv) == (is_wrapped, target.argv)


def test_ranks_choose_the_simulation_and_a_nodes_gpus():
    def planned(**options):
        return make_plan(Options(**options), Target(["train.py"], ["python", "train.py"]), [], None)

    assert [planned(ranks=ranks).gpus for ranks in (2, 256)] == [2, 8] and planned(ranks=256, gpus=4).gpus == 4
    for options in ({"ranks": 0}, {"ranks": 10**6}, {"ranks": 16, "backend": "cuda"}):
        with pytest.raises(BadInput, match="--ranks"):
            planned(**options)
