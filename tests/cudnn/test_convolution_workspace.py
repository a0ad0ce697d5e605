"""The convolution model against measurements from an H200 that its trees were not fitted to."""

from dataclasses import replace
from pathlib import Path

import pytest

from dpdoctor.backends.simulated.cudnn.convolution import Convolution, Direction, benchmark_bytes, workspace_bytes
from tools.cudnn_sweep.records import ConvolutionPass, convolution_passes, read
from tools.cudnn_sweep.report import (
    HOPPER,
    LARGE_BYTES,
    benchmark_factor,
    convolution_error,
    network_error,
    share_within,
)

DATA = Path(__file__).parent / "data"
DIRECTIONS: list[Direction] = ["forward", "input", "weight"]
PLAIN = Convolution(
    input=(32, 256, 56, 56),
    weight=(256, 256, 3, 3),
    output=(32, 256, 56, 56),
    stride=(1, 1),
    padding=(1, 1),
    dilation=(1, 1),
    groups=1,
    transposed=False,
    itemsize=4,
    channels_last=False,
)


@pytest.fixture(scope="module")
def held_out() -> list[ConvolutionPass]:
    return list(convolution_passes(read([DATA / "convolutions.jsonl.gz"])))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_large_convolutions(held_out: list[ConvolutionPass], direction: Direction) -> None:
    large = [one for one in held_out if one.direction == direction and one.tensor_bytes >= LARGE_BYTES]
    errors = [convolution_error(one) for one in large]
    assert len(errors) > 1000
    assert share_within(errors, 0.05) > 0.89
    assert share_within(errors, 0.25) > 0.94


def test_small_convolutions_miss_by_few_bytes(held_out: list[ConvolutionPass]) -> None:
    small = [one for one in held_out if one.tensor_bytes < LARGE_BYTES]
    missed_bytes = [convolution_error(one) * one.tensor_bytes for one in small]
    assert share_within(missed_bytes, 8 << 20) > 0.95


def test_peaks_of_whole_networks() -> None:
    errors = [network_error(step) for step in read([DATA / "networks.jsonl.gz"])]
    assert len(errors) == 60
    assert max(errors) < 0.05
    assert share_within(errors, 0.01) > 0.85


def test_benchmark_estimate() -> None:
    factors = [benchmark_factor(one) for one in convolution_passes(read([DATA / "benchmark.jsonl.gz"]))]
    assert share_within(factors, 2) > 0.7


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("itemsize", "capability", "has_copies"),
    [(4, (8, 0), True), (4, (7, 5), False), (2, (7, 0), True), (2, (6, 1), False), (8, HOPPER, False)],
)
def test_only_tensor_cores_need_copies(
    direction: Direction, itemsize: int, capability: tuple[int, int], has_copies: bool
) -> None:
    assert (workspace_bytes(replace(PLAIN, itemsize=itemsize), direction, capability) > 0) == has_copies


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    "conv",
    [
        replace(PLAIN, weight=(256, 1, 3, 3), groups=256),
        replace(PLAIN, input=(0, 256, 56, 56), output=(0, 256, 56, 56)),
    ],
    ids=["depthwise", "empty"],
)
def test_no_workspace_without_cudnn(conv: Convolution, direction: Direction) -> None:
    assert workspace_bytes(conv, direction, HOPPER) == benchmark_bytes(conv, direction) == 0
