import re

import pytest

from dpdoctor.analysis.usage import usages
from dpdoctor.codemod.base import Case
from dpdoctor.codemod.project import Files, Project
from dpdoctor.record.basics import Site
from dpdoctor.rules.large_linear.fix import patches
from dpdoctor.strategies.dp.speed import left_out
from tests.rules.fixing import prose, swap
from tests.rules.speed_support import as_if_measured, rediagnosed, run_well, speed_rules, write_and_run
from tests.support import MIB, finding, line_of, peaks

RULE = "large-linear"

CLASSIFIER = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Conv2d(3, 128, 3), nn.Conv2d(128, 128, 3), nn.AdaptiveAvgPool2d(8))
            self.top = nn.Sequential(nn.Linear(8192, 2048), nn.ReLU(), nn.Linear(2048, 10))

        def forward(self, x):
            return self.top(self.body(x).flatten(1)).log_softmax(1)

    net = Net()
    model = nn.DataParallel(net).cuda()
    for _ in range(3):
        model.zero_grad()
        model(torch.randn(64, 3, 32, 32)).sum().backward()
"""

OTHER_FORMS = """
    class Loose(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(1))
            self.stages = nn.ModuleList([nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3)])
            self.fc = nn.Linear(16 * 28 * 28, 768)

        def forward(self, x):
            for stage in self.stages:
                x = stage(x * self.gain)
            return self.fc(x.flatten(1))

    class Recommender(nn.Module):
        def __init__(self):
            super().__init__()
            self.items = nn.Embedding(150_001, 64)
            self.mlp = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 1))

        def forward(self, ids):
            return self.mlp(self.items(ids).mean(1))

    relu = nn.ReLU()
    parts = [nn.Conv2d(3, 16, 3), relu, nn.Conv2d(16, 16, 3), relu, nn.Flatten(), nn.Linear(16 * 28 * 28, 768)]
    chain = nn.DataParallel(nn.Sequential(*parts)).cuda()
    loose = nn.DataParallel(Loose()).cuda()
    ranker = nn.DataParallel(Recommender()).cuda()
    images, ids = torch.randn(32, 3, 32, 32).cuda(), torch.randint(1000, (256, 8)).cuda()
    for _ in range(3):
        outputs = chain(images), loose(images), ranker(ids)
        assert [tuple(output.shape) for output in outputs] == [(32, 768), (32, 768), (256, 1)]
        sum(output.sum() for output in outputs).backward()
"""

NEAR_MISSES = """
    class Language(nn.Module):
        def __init__(self, head):
            super().__init__()
            self.embed, self.mix, self.kind = nn.Embedding(30_000, 128), nn.Linear(128, 128), head
            if head != "functional":
                self.head = nn.Linear(128, 30_000, bias=False)
            if head == "tied":
                self.head.weight = self.embed.weight

        def forward(self, ids):
            x = self.mix(self.embed(ids))
            return (F.linear(x, self.embed.weight) if self.kind == "functional" else self.head(x)).mean().view(1)

    models = [nn.DataParallel(Language(head)).cuda() for head in ("own", "tied", "functional")]
    even = nn.DataParallel(nn.Sequential(nn.Linear(2048, 2048), nn.Linear(2048, 2048))).cuda()
    for _ in range(3):
        ids = torch.randint(30_000, (8, 64))
        (sum(model(ids).sum() for model in models) + even(torch.randn(8, 2048)).sum()).backward()
"""


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return write_and_run(tmp_path_factory.mktemp("classifier"), CLASSIFIER)


def test_names_the_wrapper_the_layer_and_its_figures(faulty):
    path, run = faulty
    found = finding(run, RULE)
    assert (found.severity, found.basis, found.line) == ("warning", "estimated", line_of(path, "nn.DataParallel"))
    assert "`top.0`" in found.message and "64 MiB" in found.message and "imbalance rises" in found.message
    assert "Wrap only `body`" in found.fix
    assert speed_rules(run) == [RULE]


def test_fires_on_a_measured_step_too(faulty):
    assert speed_rules(rediagnosed(faulty[1], as_if_measured)) == [RULE]


def test_the_fix_runs_and_does_to_memory_what_was_said(faulty, tmp_path):
    _, run = faulty
    found = finding(run, RULE)
    _, cured = write_and_run(tmp_path, swap(CLASSIFIER, "model =", found.fix))
    assert finding(cured, RULE) is None and finding(cured, "work-outside-wrapper") is None
    promised = int(re.search(r"to about (\d+) MiB", found.message)[1]) * MIB
    assert peaks(cured)[1] == pytest.approx(promised, abs=0.1 * (peaks(run)[1] - peaks(cured)[1]))
    assert found.saves_bytes == pytest.approx(run.highest_peak - cured.highest_peak, rel=0.1, abs=16 * MIB)


def test_the_patch_keeps_the_checkpoints_keys_and_shortens_the_step(faulty, tmp_path):
    path, run = faulty
    files = Files(Project(), {})
    case = Case(run, Site(str(path), finding(run, RULE).line), None, files, files.sources([str(path)]), None)
    check = "assert list(model.state_dict()) == [f'module.{key}' for key in Net().state_dict()]"
    (patched := tmp_path / "patched.py").write_text(f"{next(patches(case)).changes[str(path)].decode()}{check}\n")
    cured = run_well(patched)
    assert cured.step_seconds < run.step_seconds
    assert [found.rule for found in cured.findings if found.rule == RULE or found.kind == "correctness"] == []


def test_no_warning_where_the_link_is_fast_and_the_gpu_slow(faulty):
    found = finding(run_well(faulty[0], link="nvlink", gpu_model="t4"), RULE)
    assert found is None or found.severity == "note"


def test_names_the_part_to_wrap_in_a_sequential_a_loose_module_and_an_embedding(tmp_path):
    path, run = write_and_run(tmp_path, OTHER_FORMS, link="pcie3")
    found = sorted((found for found in run.findings if found.rule == RULE), key=lambda found: found.line)
    assert [one.line for one in found] == [line_of(path, f"{name} = nn") for name in ("chain", "loose", "ranker")]
    chain, loose, ranker = (prose(one.fix) for one in found)
    assert "Replace `5` with" in chain and "Replace `fc` with" in loose and "Wrap only `mlp`" in ranker


def test_heads_for_every_token_tied_embeddings_and_even_stacks_are_left_alone(tmp_path):
    _, run = write_and_run(tmp_path, NEAR_MISSES, link="pcie3")
    assert finding(run, RULE) is None
    # Not merely too small a share of this script's step.
    assert [list(left_out.candidates(usage)) for usage in usages(run)] == [[]] * 4


def test_a_saving_too_small_to_print_is_put_in_words(faulty, monkeypatch):
    monkeypatch.setattr(left_out, "saved_by_splitting", lambda *_: -1e-20)
    found = finding(rediagnosed(faulty[1], lambda run: None), RULE)
    assert "splitting their work saves next to nothing." in found.message
