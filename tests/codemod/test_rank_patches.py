"""The patches for DDP scripts. One run of two ranks serves every variant of the script that keeps its lines."""

import copy
import dataclasses

import pytest

from dpdoctor.codemod.base import Case
from dpdoctor.codemod.coverage import Coverage
from dpdoctor.codemod.project import Files, Project
from dpdoctor.codemod.syntax.source import NoPatch, last_name
from dpdoctor.record.basics import Site
from dpdoctor.record.proof import ValueInfo
from dpdoctor.rules.engine import find_rule
from dpdoctor.strategies.ddp.record import MissingGradients, UnusedParameter
from tests.support import line_of, profile_file, write_script

SCRIPT = """
import contextlib, sys
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

def work(rank, folder):
    table = torch.ones(8, device="cuda")
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    data = torch.randn(32, 8)
    whole = DataLoader(data, 4, shuffle=True)
    shared = DataLoader(data, 4, sampler=DistributedSampler(data))
    model = DDP(nn.Linear(8, 8).cuda(), [rank], find_unused_parameters=True)
    opt = torch.optim.SGD(model.parameters(), 0.01)
    for epoch in range(2):
        for step, x in enumerate(whole, 1):
            loss = model(x.cuda()).mean()
            loss.backward()
            pass  # between
            if step % 2 == 0:
                opt.step()
                opt.zero_grad()
        for x in shared:
            pass  # in the second loop
        torch.save(model.state_dict(), f"{folder}/last.pt")
        pass  # after
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, (sys.argv[1],), nprocs=2)
"""
SAVE, SYNC, DATA = "ranks-write-one-file", "redundant-all-reduce", "ranks-read-same-data"
SEARCH, DEVICE = "unused-parameters", "ranks-use-gpu0"
FIND = "find_unused_parameters"
KINDS = {"whole": "DataLoader", "shared": "DataLoader", "model": "DistributedDataParallel"}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    path = write_script(folder, SCRIPT)
    return path, profile_file(path, folder, gpus=2)


def patch_for(job, rule, text, line=None):
    """Return the text with the rule's patch, and the patch's first doubt."""
    path, run = job
    found = next(found for found in run.findings if found.rule == rule)
    if line is not None:
        found = dataclasses.replace(found, line=line_of(path, line), severity="warning")
        run = dataclasses.replace(run, findings=[found])
    files = Files(Project(), {str(path): text.encode()})
    sources = files.sources([str(path)])

    def seen(node):
        return ValueInfo("other", KINDS[last_name(node)]) if last_name(node) in KINDS else None

    patch = next(find_rule(rule).load_codemod()(Case(run, Site(found.file, found.line), None, files, sources, seen)))
    return patch.changes[str(path)].decode(), next(iter(patch.doubts(Coverage(sources))), None)


def variant(job, rule, old, new, line=None):
    text = job[0].read_text()
    assert old in text
    return patch_for(job, rule, text.replace(old, new), line)


def test_the_patches_together_leave_no_finding(job, tmp_path):
    text = job[0].read_text()
    # From the last line up, so that the findings' lines still hold.
    for rule in (SAVE, SYNC, DATA, SEARCH, DEVICE):
        text, doubt = patch_for(job, rule, text)
        assert doubt is None
    assert "        whole.sampler.set_epoch(epoch)\n        for step" in text
    assert "with contextlib.nullcontext() if step % 2 == 0 else model.no_sync():" in text
    (path := tmp_path / "patched.py").write_text(text)
    run = profile_file(path, tmp_path, gpus=2)
    assert (run.script.ending, run.findings) == ("finished", [])


@pytest.mark.parametrize(
    ("rule", "old", "new", "code"),
    [
        (SAVE, "    dist.init_", "    if many: dist.init_", "if not dist.is_initialized() or dist.get_rank() == 0:"),
        (SAVE, "torch.manual_seed(0)", "torch.load(folder)", "if dist.get_rank() == 0:"),
        (DATA, "    dist.init_", "    if many: dist.init_", "shuffle=not dist.is_initialized(), sampler="),
        (DATA, ", shuffle=True", "", "sampler=DistributedSampler(data, shuffle=False))"),
        (SYNC, "=True)\n    opt", "=True) if many else net\n    opt", 'getattr(model, "no_sync", contextlib.null'),
    ],
)
def test_a_patch_suits_the_scripts_other_paths(job, rule, old, new, code):
    text, doubt = variant(job, rule, old, new)
    assert code in text
    assert doubt is None


def test_set_epoch_is_guarded_where_the_sampler_may_be_another(job):
    sampler, loop = "sampler=DistributedSampler(data)", "for x in shared"
    assert "\n        shared.sampler.set_epoch(epoch)\n" in variant(job, DATA, "", "", loop)[0]
    assert 'if hasattr(shared.sampler, "set_epoch"):' in variant(job, DATA, sampler, "sampler=chosen", loop)[0]


def test_a_missing_set_device_takes_the_wrappers_gpu(job):
    text, _ = variant(job, DEVICE, "torch.cuda.set_device(rank)", "pass")
    assert "folder):\n    torch.cuda.set_device(rank)\n    table" in text


@pytest.mark.parametrize(
    ("rule", "old", "new", "reason"),
    [
        (SYNC, "pass  # between", "nn.utils.clip_grad_norm_(model.parameters(), 1)", "left unaveraged"),
        (SYNC, "pass  # after", "opt.step()", "left unaveraged"),
        (SYNC, "pass  # between", "step += 1", "is not known before"),
        (SYNC, "step % 2 == 0", "next(turns)", "cannot be made twice"),
        (SAVE, "model.state_dict()", "gather(model)", "may have to run on every rank"),
        (SAVE, "torch.manual_seed(0)", "fully_shard(model)", "can shard the job"),
        (DATA, "for epoch in range(2)", "while going", "count the epochs"),
        (DATA, "shuffle=True", "sampler=weighted", "a sampler of its own"),
        (SEARCH, "parameters=True", "parameters=args.search", "Set `args.search`"),
        (DEVICE, "torch.cuda.set_device(rank)", "if many: torch.cuda.set_device(rank)", "only at times"),
    ],
)
def test_a_script_that_the_patch_would_break_is_refused(job, rule, old, new, reason):
    with pytest.raises(NoPatch, match=reason):
        variant(job, rule, old, new)


@pytest.mark.parametrize(
    ("rule", "old", "new", "reason"),
    [
        (SAVE, "pass  # after", 'torch.load(f"{folder}/last.pt")', "may need the file on another rank"),
        (DATA, "pass  # after", "score = sum(map(len, whole))", "only the rank's share"),
        (DATA, "pass  # after", "print(loss / len(whole.dataset))", "the data set's size"),
        (SEARCH, "model(x.cuda()).mean()", "model(x.cuda()).mean() if epoch < 9 else 0", "chooses what is computed"),
        (SEARCH, "pass  # after", "if epoch > 9: model.module.bias.requires_grad = False", "can freeze parameters"),
        (DEVICE, "pass  # after", "if epoch > 9: table + x.cuda(0)", "names GPU 0"),
    ],
)
def test_a_patch_that_other_code_may_break_is_unsafe(job, rule, old, new, reason):
    assert reason in variant(job, rule, old, new)[1]


@pytest.mark.parametrize(
    ("framework", "old", "new"),
    [
        ("trainer", "transformers.TrainingArguments(out)", f"(out, ddp_{FIND}=True)"),
        ("lightning", "lightning.Trainer(strategy='ddp')", f'(strategy="ddp_{FIND}_true")'),
        ("lightning", "lightning.Trainer(strategy=DDPStrategy())", f"DDPStrategy({FIND}=True)"),
        ("accelerate", "accelerate.Accelerator()", f"=[accelerate.DistributedDataParallelKwargs({FIND}=True)])"),
    ],
)
def test_a_frameworks_search_is_turned_on_by_its_own_argument(job, framework, old, new):
    path, run = job[0], copy.deepcopy(job[1])
    next(found for found in run.findings if found.rule == SEARCH).severity = "error"
    for trace in (trace for trace in run.processes if trace.observations.reducers):
        (reducer,), trace.observations.framework = trace.observations.reducers, framework
        reducer.finds_unused = False
        reducer.missing = MissingGradients(None, 1, 1, [UnusedParameter("head", "unused", None)])
    text = f"{path.read_text()}import {old.partition('.')[0]}\n{old}\n"
    assert new in patch_for((path, run), SEARCH, text)[0]
