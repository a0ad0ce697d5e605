"""Each spelling of `cudnn.benchmark` is turned off, and stays on for the runs that split nothing."""

from types import SimpleNamespace

import pytest

from dpdoctor.codemod.base import Case
from dpdoctor.codemod.project import Files, Project
from dpdoctor.codemod.syntax.source import NoPatch
from dpdoctor.record.basics import Site
from dpdoctor.rules.cudnn_benchmark_repeated.fix import patches
from tests.support import line_of, write_script

WRAP = "net = nn.DataParallel(net)\n"
CHOSEN = f"if args.dp:\n    {WRAP}"
ON = "cudnn.benchmark = True\n"
ONE_GPU = "torch.cuda.device_count() < 2"
AFTER_WRAPPING = "if len(net.device_ids) > 1:"


def patched(folder, script, other=""):
    imports = "import torch.backends.cudnn as cudnn\nimport lightning as L\n"
    paths = [write_script(folder, imports + script), write_script(folder, imports + other, "other.py")]
    files, site = Files(Project(), {}), Site(str(paths[0]), line_of(paths[0], "= nn.DataParallel("))
    case = Case(SimpleNamespace(backend="simulated"), site, None, files, files.sources(map(str, paths)), None)
    return b"".join(next(patches(case)).changes.values()).decode()


@pytest.mark.parametrize(
    ("script", "code"),
    [
        (ON + WRAP, f"cudnn.benchmark = {ONE_GPU}\n"),
        (f"{CHOSEN}    {ON}", f"    cudnn.benchmark = {ONE_GPU}\n"),
        (f"if torch.cuda.device_count() > 1:\n    {WRAP}{ON}", f"cudnn.benchmark = {ONE_GPU}\n"),
        (f"torch.backends.cudnn.benchmark = a or b\n{WRAP}", f"benchmark = (a or b) and {ONE_GPU}\n"),
        (f"cudnn.enabled, cudnn.benchmark = True, True\n{WRAP}", f"= True, {ONE_GPU}\n"),
        (f"cudnn.benchmark = cudnn.enabled = True\n{WRAP}", f"\ncudnn.enabled = True\ncudnn.benchmark = {ONE_GPU}"),
        (f"setattr(cudnn, 'benchmark', True)\n{WRAP}", f"'benchmark', {ONE_GPU})"),
        (f"{WRAP}with cudnn.flags(True, True): pass\n", f"flags(True, {ONE_GPU})"),
        (f"{WRAP}L.Trainer(benchmark=args.fast)\n", f"benchmark=args.fast and {ONE_GPU})"),
        (CHOSEN + ON, "benchmark = not isinstance(net, nn.DataParallel) or len(net.device_ids) < 2\n"),
        (ON + CHOSEN, f"{ON}{CHOSEN}    {AFTER_WRAPPING}"),
        (f"{ON}os.environ['CUDA_VISIBLE_DEVICES'] = ids\n{WRAP}", WRAP + AFTER_WRAPPING),
        (WRAP, WRAP + AFTER_WRAPPING),
        (f"def seed():\n    {ON}{CHOSEN}", "    cudnn.benchmark = False\n"),
    ],
)
def test_each_spelling_is_patched(tmp_path, script, code):
    assert code in patched(tmp_path, script)


def test_it_is_found_in_another_file_and_a_line_that_turns_it_off_stays(tmp_path):
    text = patched(tmp_path, WRAP, f"if exact:\n    cudnn.benchmark = False\nelse:\n    {ON}")
    assert "cudnn.benchmark = False\n" in text
    assert f"cudnn.benchmark = {ONE_GPU}\n" in text


def test_a_value_that_is_unpacked_is_refused(tmp_path):
    with pytest.raises(NoPatch, match="together with other values"):
        patched(tmp_path, f"cudnn.benchmark, exact = settings\n{WRAP}")
