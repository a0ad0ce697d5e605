"""What a first run of a repository with nothing set up is told."""

import sys
from types import SimpleNamespace

import pytest
from torch.utils.data import DataLoader

from dpdoctor.analysis.categories import category_of
from dpdoctor.analysis.endings import summary_of
from dpdoctor.analysis.problems import problem_of
from dpdoctor.commands.assemble import _script
from dpdoctor.launch.outcome import Outcome
from dpdoctor.launch.sandbox.changes import Writes
from dpdoctor.launch.target import Target
from dpdoctor.record.run import FORMAT, Run, Script, Setup
from dpdoctor.record.stand_ins import NAMED_FILES, StandIn
from dpdoctor.record.trace import ScriptError, Trace
from dpdoctor.reports import tables
from dpdoctor.tracker.absent_names import absent_name_note
from dpdoctor.tracker.stand_ins.assumptions import CannotStandIn
from dpdoctor.tracker.stand_ins.uninstalled import Uninstalled
from dpdoctor.tracker.watchers.loaders import Loaders
from tests.stand_ins.test_options import advice, no_file
from tests.support import profile_file, write_script

TORCHRUNS_TABLE = """
============================================================
train.py FAILED
------------------------------------------------------------
Failures:
[1]:
  rank      : 0 (local_rank: 0)
  exitcode  : -15 (pid: 11)  (SIGTERM)
------------------------------------------------------------
Root Cause (first observed failure):
[0]:
  rank      : 1 (local_rank: 1)
  exitcode  : {} (pid: 12)
"""


@pytest.mark.parametrize(("status", "how"), [(2, "exited with status 2"), (-9, "was killed by signal 9")])
def test_torchruns_error_is_summed_up_by_its_root_cause(status, how):
    assert f"rank 1 {how}." in summary_of(ScriptError("ChildFailedError", TORCHRUNS_TABLE.format(status)))


def test_a_rank_that_fails_before_it_uses_a_gpu_gives_its_own_error():
    launcher = Trace("", 1, "", error=ScriptError("ChildFailedError", TORCHRUNS_TABLE.format(1)))
    rank = Trace("", 2, "", torch="2.13", error=ScriptError("KeyError", "'DATA'", "train.py", 4))
    outcome = Outcome("exited", 1, 1, [launcher, rank], Writes(), {}, None)
    assert _script(Target(["torchrun"], [sys.executable], []), outcome, outcome.traces).error == rank.error


def test_advice_on_what_has_no_stand_in():
    assert "no stand-in for a .pkl file" in advice(*no_file("data/vocab.pkl"), "", True)
    hub = 'File "/lib/torch/hub.py", line 9, in _get_cache_or_reload\n'
    for has_flag in (False, True):
        assert "nothing can stand in for code" in advice("URLError", "<urlopen error>", hub, has_flag)


def test_a_failed_check_of_a_path_suggests_the_flag():
    assert "--fake-missing passes" in advice("AssertionError", "", "    assert root.exists(), 'no'\nAssertionError")
    assert advice("AssertionError", "", "    assert not os.path.exists(out)\nAssertionError") == ""


def test_a_missing_opencv_accepts_its_settings_and_computes_nothing():
    cv2 = Uninstalled.imported("cv2")
    cv2.setNumThreads(0)
    cv2.ocl.setUseOpenCL(False)
    with pytest.raises(CannotStandIn, match="Install opencv-python"):
        cv2.resize(None, (8, 8))


@pytest.fixture(scope="module")
def one_step(tmp_path_factory):
    source = """
        import os
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        nn.Linear(8, 8).cuda()(torch.ones(2, 8).cuda()).sum().backward()

        library = {}
        ahead = "def uploaded(batches):\\n    for batch in batches:\\n        yield batch.cuda()"
        exec(compile(ahead, "/lib/site-packages/accelerate/data_loader.py", "exec"), library)
        model = nn.Linear(1024, 1).cuda().eval()
        with torch.no_grad():
            for batch in library["uploaded"]([torch.ones(1024, 1024)] * 3):
                model(batch)
    """
    return profile_file(write_script(tmp_path_factory.mktemp("one_step"), source), gpus=2)


def test_one_step_is_not_given_as_a_usual_one(one_step):
    assert tables.phases(one_step).title.startswith("The first step, with its start-up, takes")


def test_a_batch_that_a_librarys_loader_uploads_in_validation_is_an_input(one_step):
    batches = [block for block in one_step.processes[0].blocks if block.uploaded and block.requested == 4 * 2**20]
    assert [category_of(block) for block in batches[1:]] == ["input"] * 2


def test_a_script_that_hides_gpus_is_told_why_it_has_fewer(one_step):
    assert "CUDA_VISIBLE_DEVICES to '0', so it saw 1 of the 2 GPUs" in " ".join(one_step.notes)


@pytest.mark.parametrize(
    ("own", "source", "said"),
    [
        ("core/json.py", "import json; json.fetch", "project's core/json.py, which comes later in sys.path. Put core"),
        ("json/voc.py", "import json.voc", "project's json, which has no __init__.py"),
        ("json/voc.py", "from json import voc", "project's json, which has no __init__.py"),
        ("json/labels.txt", "from json import voc", "may be written for another release"),
        ("core/json.py", "import os; os.fetch", None),
        ("core/net.py", "import json; json.fetch", None),
        ("core/net.py", "import absent_kernels", None),
        (
            "core/net.py",
            "from pytest import gone",
            "is installed. requirements.txt asks for pytest==0.3",
        ),
    ],
)
def test_a_name_that_an_installed_package_lacks_is_explained(tmp_path, monkeypatch, own, source, said):
    (tmp_path / own).parent.mkdir()
    (tmp_path / own).touch()
    (tmp_path / "requirements.txt").write_text("pytest-xdist==1\npytest==0.3  # old\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path, "core"])
    with pytest.raises((ImportError, AttributeError)) as raised:
        exec(source)
    note = absent_name_note(raised.value)
    assert said in note if said else note is None


@pytest.mark.parametrize(("pattern", "is_advised"), [("pets/*.jpg", True), ("pets/cat_*.jpg", False)])
def test_a_script_that_cannot_parse_made_up_names_is_told_how_to_give_them(pattern, is_advised):
    script = Script(["train.py"], ScriptError("AttributeError", "no attribute 'groups'"), "failed")
    run = Run(FORMAT, "simulated", script, Setup("0", "h100", "nvlink", fake_missing=True))
    run.stand_ins = [StandIn("data", pattern, f"{NAMED_FILES} 000000.jpg and so on.")]
    assert ("as in pets/cat_*.jpg" in problem_of(run).details[-1]) == is_advised


def test_a_loader_that_a_framework_builds_again_keeps_its_own_line():
    watcher, data = Loaders(SimpleNamespace(shielded=lambda method, in_light_steps: method)), [1, 2]
    library = {"DataLoader": DataLoader}
    source = "def prepare_data_loader(watcher, data): watcher.built(copy := DataLoader(data)); return copy"
    exec(compile(source, "/lib/site-packages/accelerate/data_loader.py", "exec"), library)
    watcher.built(own := DataLoader(data))
    copy = library["prepare_data_loader"](watcher, data)
    other = library["prepare_data_loader"](watcher, [3])
    lines = [watcher._built_at[id(loader)].line for loader in (own, copy, other)]
    assert lines == [lines[0], lines[0], lines[0] + 2]


DETECTS = """
    import torch.distributed as dist

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    model = nn.parallel.DistributedDataParallel(nn.Linear(1024, 1024).cuda())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    class Images(torch.utils.data.Dataset):
        def __len__(self):
            return 1000

        def __getitem__(self, index):
            return torch.ones(16 * (1 + index % 8) ** 2, 1024)

    for batch in torch.utils.data.DataLoader(Images(), None):
        output = model(batch.cuda())
        loss = output.mean() + output.std()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


def test_ddps_buckets_are_not_taken_for_growth_where_the_first_batches_get_larger(tmp_path):
    run = profile_file(write_script(tmp_path, DETECTS), steps=None, gpus=1)
    assert problem_of(run) is None and run.steps < 20
    assert run.highest_peak < 200 * 2**20
    (loop,) = run.processes[0].observations.skipped.loops
    assert (loop.carried_bytes, loop.has_unknown_growth) == (0, False)
