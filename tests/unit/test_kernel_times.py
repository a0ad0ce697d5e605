import statistics
from collections import defaultdict

import pytest

from dpdoctor.hardware import kernel_times, kernels
from dpdoctor.hardware.gpus import MODELS
from dpdoctor.hardware.kernels import Operand
from dpdoctor.hardware.probes import all_probes
from dpdoctor.record.calibration_files import load_calibration
from tests.support import ROOT, profile_file, write_script
from tools.step_times import rows
from tools.step_times.jobs import DATA

H200 = MODELS["h200"]


def probe(name):
    return next(each for each in all_probes() if each.name.startswith(name)).kernel()


def test_the_shipped_trees_read_the_features_that_they_were_fitted_to():
    """A feature that is renamed or redefined without a refit would give wrong times and no error."""
    estimated, measured = defaultdict(float), defaultdict(float)
    for job in rows.read(DATA / "host-ops.jsonl.xz")[::4] + rows.read(DATA / "typical-layers.jsonl.xz")[:6]:
        for row in job["ops"][::2]:
            kernel = rows.kernel_of(row)
            estimated[kernel.family] += kernel_times.seconds(kernel, H200)
            measured[kernel.family] += rows.seconds_of(row)
    assert len(measured) >= 7
    assert estimated == pytest.approx(measured, rel=0.35)


def test_ops_that_were_timed_in_another_way_and_not_fitted_to_are_near():
    timed = load_calibration(str(ROOT / "tests/data/calibration-1.json")).kernels
    ratios = [kernel_times.seconds(each.kernel(), H200) / timed[each.name] for each in all_probes()]
    assert statistics.median(max(ratio, 1 / ratio) for ratio in ratios) < 1.15


@pytest.mark.parametrize("gpu", MODELS.values(), ids=MODELS)
def test_no_gpu_multiplies_faster_than_its_rating(gpu):
    for precision in ("float32", "tf32", "half"):
        kernel = probe(f"product forward {precision}")
        assert 0.2 < kernel.flops / kernel_times.seconds(kernel, gpu) / (gpu.tflops(precision) * 1e12) < 1


def test_a_gpu_without_tf32_runs_it_as_float32():
    for name in ("product forward", "convolution forward"):
        tf32, float32 = (kernel_times.seconds(probe(f"{name} {x}"), MODELS["t4"]) for x in ("tf32", "float32"))
        assert tf32 == float32


def test_a_large_pointwise_op_follows_the_bandwidth():
    tensor = Operand((1 << 14, 1 << 12), (1 << 12, 1), 4)
    for gpu in MODELS.values():
        seconds = kernel_times.seconds(kernels.streaming("an_op_that_was_never_timed", [tensor] * 3), gpu)
        assert 0.7 < 3 * 4 * tensor.elements / seconds / (gpu.bandwidth_gbs * 1e9) < 1


def test_an_expanded_operand_is_read_once():
    whole, expanded = Operand((64, 32), (32, 1), 4), Operand((64, 32), (0, 1), 4)
    assert kernels.streaming("add", [whole, expanded, whole]).traffic_bytes == 4 * (2 * 64 * 32 + 32)


def test_an_empty_op_takes_only_its_launch():
    empty = Operand((0, 8), (8, 1), 4)
    assert 0 < kernel_times.seconds(kernels.streaming("add", [empty] * 3), H200) < 1e-5


def test_a_narrow_rnn_launches_no_cells():
    cells = [kernels.recurrent(False, 4, width, 100, 8, 2, 8 * width**2, "tf32").cells for width in (128, 256)]
    assert cells == [0, 200]


def test_only_cudnns_newer_interface_plans_in_each_replica_thread(tmp_path):
    source = """
        import os
        layers = [nn.Conv2d(8 * n, 8 * n + 8, 3) for n in range(1, 7)] + [nn.Conv2d(56, 56, 3, groups=56)]
        model = nn.DataParallel(nn.Sequential(*layers)).cuda()
        for step in range(4):
            os.environ["TORCH_CUDNN_V8_API_DISABLED"] = str(step // 2)
            model(torch.randn(8, 8, 32, 32)).sum().backward()
    """
    spans = profile_file(write_script(tmp_path, source), steps="all").processes[0].spans
    applies = [span.work[1] for span in spans if span.phase == "apply"]
    # torch has its own kernel for the depthwise one.
    assert [work.plans for work in applies] == [6, 6, 0, 0]
    assert 0 < applies[-1].planning < applies[0].planning / 10
