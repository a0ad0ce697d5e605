"""unused-parameters, marked-ready-twice, redundant-all-reduce and ranks-write-one-file, in plain DDP scripts."""

import pytest

from dpdoctor.analysis.endings import summary_of
from dpdoctor.record.trace import ScriptError
from tests.rules.rank_programs import Fault, Outcome, assert_found, fixed_programs, run_programs
from tests.support import finding, profile_file, write_script

PROGRAM = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.block = nn.Linear(8, 8), nn.Linear(8, 8)
        self.extra = nn.Linear(8, {width})
    def forward(self, inputs, step):
        hidden = self.stem(inputs)
        for _ in range(2):
            hidden = {block}
        {extra}
        return hidden
net = Net().cuda()
# before
model = DDP(net, [rank], {options})
optimizer = torch.optim.SGD(model.parameters(), 0.1)
{after}
for step in range({steps}):
    is_last = step % {accumulate} == {accumulate} - 1
    {loop}
    if is_last:
        optimizer.step()
        optimizer.zero_grad()
{end}
"""
FORWARD = "loss = model(torch.ones(4, 8), step).sum()"
HEALTHY = {
    "width": 8, "block": "self.block(hidden)", "extra": "hidden = self.extra(hidden)", "options": "", "after": "",
    "steps": 4, "accumulate": 1, "loop": f"{FORWARD}\n    loss.backward()", "end": "",
}  # fmt: skip
SEARCH = "find_unused_parameters=True"
REENTRANT = "checkpoint(self.block, hidden, use_reentrant=True)"
NO_SYNC = "with contextlib.nullcontext() if is_last else model.no_sync():"
OWN_CHECKPOINT = """
class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context, layer, inputs):
        context.saved = layer, inputs.detach().requires_grad_()
        return layer(inputs)
    @staticmethod
    @torch.enable_grad()
    def backward(context, gradient):
        layer, inputs = context.saved
        layer(inputs).backward(gradient)
        return None, inputs.grad
"""
FREEZE = {"# before": "net.extra.requires_grad_(False)"}


def program(**changes):
    return PROGRAM.format(**HEALTHY | changes)


def loop(*lines):
    return "\n    ".join(lines)


def saving(code):
    return program(steps=1, end=code)


FAULTS = {
    "never_called": Fault(
        "unused-parameters",
        program(extra="pass"),
        "self.extra = ",
        ["on rank 0: extra.weight, extra.bias", "Nothing in the loss"],
        replaces="model = DDP",
    ),
    "result_not_in_the_loss": Fault(
        "unused-parameters", program(extra="self.extra(hidden)"), "self.extra(hidden)", ["layers ran at"], edits=FREEZE
    ),
    "run_without_gradients": Fault(
        "unused-parameters",
        program(extra="hidden = hidden + checkpoint(self.extra, inputs, use_reentrant=True)"),
        "checkpoint(self.extra",
        ["ran without gradients", "use_reentrant=False"],
        edits={"use_reentrant=True": "use_reentrant=False"},
    ),
    "frozen_after_wrapping": Fault(
        "unused-parameters",
        program(after="net.extra.requires_grad_(False)"),
        "loss.backward()",
        ["extra.weight", "frozen after"],
        edits=FREEZE,
    ),
    "skipped_in_a_later_step": Fault(
        "unused-parameters",
        program(extra="hidden = self.extra(hidden) if step != 2 else hidden"),
        "self.extra(hidden)",
        ["takes a branch"],
        replaces="model = DDP",
    ),
    "needless_search": Fault(
        "unused-parameters", program(options=SEARCH), "DDP(net", ["every parameter got"], "note", "model = DDP"
    ),
    "shared_between_checkpoints": Fault(
        "marked-ready-twice",
        program(block=REENTRANT),
        REENTRANT,
        ["marked block.", "in a second one"],
        replaces="hidden = checkpoint",
    ),
    "checkpoint_with_the_search": Fault(
        "marked-ready-twice",
        program(extra="hidden = checkpoint(self.extra, hidden, use_reentrant=True)", options=SEARCH),
        "checkpoint(self.extra",
        ["marked extra.", "cannot see into"],
        edits={"use_reentrant=True": "use_reentrant=False", SEARCH: ""},
    ),
    "the_scripts_own_checkpoint": Fault(
        "marked-ready-twice",
        OWN_CHECKPOINT + program(extra="hidden = Recomputed.apply(self.extra, hidden)", options=SEARCH),
        "layer(inputs).backward",
        ["marked extra.", "reentrant checkpoint"],
        edits={"Recomputed.apply(self.extra, hidden": "checkpoint(self.extra, hidden, use_reentrant=False", SEARCH: ""},
    ),
    "two_backward_passes": Fault(
        "marked-ready-twice",
        program(
            extra="hidden = hidden, self.extra(hidden)",
            loop=loop(
                "first_loss, second_loss = (part.sum() for part in model(torch.ones(4, 8), step))",
                "first_loss.backward(retain_graph=True)",
                "second_loss.backward()",
            ),
        ),
        "first_loss.backward",
        ["had sent its gradient already"],
        replaces="first_loss.backward",
        encloses=2,
    ),
    "used_only_by_the_loss": Fault(
        "marked-ready-twice",
        program(extra="pass", options=SEARCH, loop="net.extra(model(torch.ones(4, 8), step)).sum().backward()"),
        "net.extra(model",
        ["marked extra.", "found no path"],
        edits={SEARCH: ""},
    ),
    "accumulation": Fault(
        "redundant-all-reduce",
        program(accumulate=4, steps=8, width=1 << 22),
        "loss.backward()",
        ["144 MiB of gradients 4 times"],
        None,
        replaces="loss = ",
        encloses=2,
    ),
    "no_sync_after_the_forward_pass": Fault(
        "redundant-all-reduce",
        program(accumulate=2, loop=loop(FORWARD, NO_SYNC, "    loss.backward()")),
        "loss.backward()",
        ["2 times", "no_sync has no effect"],
        "note",
        replaces="loss = ",
        encloses=3,
        edits={f"    {NO_SYNC}\n        loss.b": "    loss.b"},
    ),
    "checkpoint_from_every_rank": Fault(
        "ranks-write-one-file",
        saving("torch.save(net.state_dict(), 'last.pt')"),
        "torch.save",
        ["2 ranks write last.pt"],
        "warning",
        replaces="torch.save",
        encloses=1,
    ),
    "text_from_every_rank": Fault(
        "ranks-write-one-file",
        saving("pathlib.Path('./' * rank + 'scores.json').write_text(str(rank))"),
        "write_text",
        ["scores.json"],
        "note",
        edits={"'scores.json'": "f'scores{rank}.json'"},
    ),
}  # fmt: skip

NEAR_MISSES = {
    "healthy": program(),
    "search_that_one_rank_needs": program(extra="hidden = self.extra(hidden) if rank else hidden", options=SEARCH),
    "static_graph_with_unused_parameters": program(extra="pass", block=REENTRANT, options="static_graph=True"),
    "one_reentrant_checkpoint": program(extra="hidden = checkpoint(self.extra, hidden, use_reentrant=True)"),
    "backward_in_two_parts": program(
        extra="hidden = hidden, self.extra(hidden.detach())",
        loop=loop("for part in model(torch.ones(4, 8), step):", "    part.sum().backward()"),
    ),
    "steps_skipped_as_by_a_grad_scaler": program(
        accumulate=2, loop=loop("optimizer.zero_grad(set_to_none=step < 2)", FORWARD, "loss.backward()")
    ),
    "two_forward_passes": program(loop=loop(FORWARD, "first = loss", FORWARD, "(first + loss).backward()")),
    "one_log_appended_to": saving("with open('log.txt', 'a') as log: log.write('done')"),
    "a_name_for_each_rank": saving("torch.save(net.state_dict(), f'rank{rank}.pt')"),
    "temporary_files_renamed": saving(
        "with tempfile.NamedTemporaryFile(dir='.', delete=False) as file: torch.save(1, file)\n"
        "os.replace(file.name, 'a.pt')"
    ),
    "a_cache_and_a_device": saving(
        "os.makedirs('.cache', exist_ok=True)\nopen('.cache/table', 'wb').close(), open(os.devnull, 'w').close()"
    ),
}  # fmt: skip
# The report's step is that of the first program, in whose timed steps no graph is examined.
FIRST = {"accumulation": FAULTS["accumulation"].source}


@pytest.fixture(scope="module")
def outcomes(backend, tmp_path_factory):
    programs = FIRST | NEAR_MISSES | {name: fault.source for name, fault in FAULTS.items()}
    return run_programs(backend, tmp_path_factory.mktemp("faulty"), programs)


@pytest.fixture(scope="module")
def fixed(backend, outcomes, tmp_path_factory):
    return run_programs(backend, tmp_path_factory.mktemp("fixed"), FIRST | fixed_programs(FAULTS, outcomes))


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_found(name, outcomes):
    assert_found(FAULTS[name], outcomes[name])


@pytest.mark.parametrize("name", FAULTS)
def test_the_fix_works(name, fixed):
    assert fixed[name] == Outcome([], ["finished"] * 2)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_the_near_miss_is_silent(name, outcomes):
    assert outcomes[name] == Outcome([], ["finished"] * 2)


def test_the_cost_of_the_needless_all_reduces_is_that_of_the_link(backend, outcomes):
    ((found, _),) = outcomes["accumulation"].findings
    # Each of two ranks sends 144 MiB at 10 GB/s, in three steps of four.
    assert "about 15.2 ms" in found.message and found.basis == "estimated"
    assert 0 < found.saves_seconds <= 0.75 * 0.0152
    if backend == "simulated":
        assert found.severity == "warning" and found.saves_seconds > 0.007


def test_a_run_that_is_stopped_between_two_parts_of_a_backward_pass_lacks_no_gradient(tmp_path):
    start = 'torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)'
    source = f"{start}\nrank, DDP = 0, nn.parallel.DistributedDataParallel\n{NEAR_MISSES['backward_in_two_parts']}"
    run = profile_file(write_script(tmp_path, source), gpus=1, steps=1)
    assert run.processes[0].observations.reducers[0].missing
    assert finding(run, "unused-parameters") is None


def test_torchs_sentence_is_not_cut_at_its_line_break():
    error = ScriptError(
        "RuntimeError", "Pass the keyword, and by \nmaking sure of it. \nIf you already have, report it."
    )
    assert summary_of(error) == "RuntimeError: Pass the keyword, and by making sure of it."
