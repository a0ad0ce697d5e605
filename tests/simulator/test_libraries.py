"""Kernels from outside torch, which the simulator skips."""

import json
import os
import shutil
import subprocess
from unittest import mock

import pytest

from dpdoctor.analysis.problems import problem_of
from dpdoctor.backends.simulated.libraries.triton_source import accesses_of
from dpdoctor.commands.proof import Prover
from dpdoctor.reports.caveats import caveats
from tests.simulator.names import checks_in
from tests.support import CASES, dpdoctor, line_of, need, profile_file, write_script

pytestmark = pytest.mark.simulator

LIBRARIES = CASES / "libraries"
MEASURED = json.loads((LIBRARIES / "measured.json").read_text())["cases"]
# The kernels below are only read.
tl = None


@pytest.mark.parametrize("check", checks_in("triton_kernels.py"))
def test_triton(outcome, check):
    need("triton")
    failure = outcome("triton_kernels.py", check)
    assert failure is None, failure


@pytest.mark.parametrize("check", checks_in("libraries.py"))
def test_libraries(outcome, check):
    library = next((name for name in ("liger_kernel", "flash_attn") if check.startswith(name)), check.split("_")[0])
    need(library, *["triton"] * (library == "liger_kernel"), *["transformers"] * (library == "kernels"))
    failure = outcome("libraries.py", check)
    assert failure is None, failure


@pytest.mark.parametrize("case", MEASURED, ids=lambda case: case["command"])
def test_predicted_peaks_match_the_measured_ones(case):
    need(*case["needs"])
    if "HuggingFaceTB/" in case["command"] and not os.environ.get("DPDOCTOR_TEST_HUB"):
        pytest.skip("fetches a config and a tokenizer from the Hub; set DPDOCTOR_TEST_HUB=1")
    options = ["--backend", "simulated", "--gpu-model", "h200", "--gpus", case["gpus"], "--steps", "all"]
    words = [*options, "--fake-missing", "--no-patches", "--json", "-", "--", *case["command"].split()]
    done = dpdoctor("profile", *words, cwd=LIBRARIES)
    run = json.loads(done.stdout)
    assert run["script"]["ending"] == "finished", done.stderr
    assert [found["rule"] for found in run["findings"] if found["severity"] != "note"] == []
    for device in run["devices"]:
        assert device["peak_allocated_bytes"] == pytest.approx(case["peak_allocated_bytes"], rel=0.03)
        assert device["peak_reserved_bytes"] == pytest.approx(case["peak_reserved_bytes"], rel=0.15)


def with_descriptors(source, target, unused):
    reader = tl.make_tensor_descriptor(source, shape=[8], strides=[1], block_shape=[8])
    writer = tl.make_block_ptr(base=target, shape=[8])
    tl.store(tl.advance(writer, [8]), reader.load([0]).to(unused.dtype.element_ty))


def with_a_loop(first, second, counts, MODE):
    previous, current = counts, first
    for _ in range(2):
        tl.store(current, tl.load(previous))
        if MODE == "both":
            current = second
    if MODE is None or MODE != "both":
        tl.atomic_add(pointer=counts, val=1)


@pytest.mark.parametrize(
    ("kernel", "constants", "loaded", "stored"),
    [
        (with_descriptors, {}, "source", "target"),
        (with_a_loop, {"MODE": "both"}, "counts", "first second"),
        (with_a_loop, {"MODE": None}, "counts", "first counts"),
        (with_a_loop, {}, "counts", "first second counts"),
    ],
)
def test_a_kernels_source_says_what_it_writes(kernel, constants, loaded, stored):
    assert accesses_of(kernel, tuple(constants.items())) == (set(loaded.split()), set(stored.split()))


def test_a_skipped_kernel_is_listed_and_its_integers_are_not_blamed_on_the_script(tmp_path):
    need("triton")
    source = """
    import triton
    import triton.language as tl

    @triton.jit
    def count(sizes):
        tl.store(sizes + tl.arange(0, 4), 25)

    sizes = torch.empty(4, dtype=torch.int64, device="cuda")
    count[(1,)](sizes)  # launch
    torch.ones(100, device="cuda").split(sizes.tolist())
    """
    script = write_script(tmp_path, source)
    run = profile_file(script, gpus=1)
    said = f"skipped at train.py:{line_of(script, '# launch')}: the Triton kernel count."
    assert any(said in text.replace(f"{tmp_path}/", "") for text in caveats(run)), caveats(run)
    problem = problem_of(run)
    assert problem.cause == "made-up-values" and "the Triton kernel count" in problem.details[-1]

    run.script.ending = "finished"
    with mock.patch.multiple(Prover, _original=mock.Mock(), _values=lambda *_: (run, [])):
        verdict = Prover(mock.Mock(), None).prove(None, {}, mock.Mock(witnessed=None), run, False)
    assert verdict.outcome == "unverified" and "cannot compute the Triton kernel count" in verdict.text


@pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")
def test_a_cuda_library_behind_ctypes_is_named_before_it_crashes(tmp_path):
    code = 'char kernels __attribute__((section(".nv_fatbin"))); double first(float *x) { return *x; }'
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "mine.so"], input=code.encode(), check=True)
    source = """
    import ctypes, sys

    first = ctypes.CDLL(sys.argv[1]).first
    first.argtypes, first.restype = [ctypes.c_void_p], ctypes.c_double
    x = torch.full((4,), 2.5)
    assert first(x.data_ptr()) == 2.5
    x = x.cuda()
    first(x.data_ptr())  # fatal
    """
    script = write_script(tmp_path, source)
    problem = problem_of(profile_file(script, tmp_path / "mine.so", gpus=1))
    assert (problem.cause, problem.line) == ("unsupported", line_of(script, "# fatal"))
    assert "the CUDA library mine.so's first" in problem.headline
