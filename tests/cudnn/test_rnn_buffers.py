"""The formulas for recurrent layers against measurements from an H200."""

from pathlib import Path

import pytest

from tools.cudnn_sweep.records import read
from tools.cudnn_sweep.report import rnn_differences, share_within

ALIGNMENT_BYTES = 4096


@pytest.fixture(scope="module")
def differences() -> dict[str, list[tuple[int, int]]]:
    return rnn_differences(read([Path(__file__).parent / "data" / "rnns.jsonl.gz"]))


def test_weight_buffer_is_exact(differences: dict[str, list[tuple[int, int]]]) -> None:
    assert {error for error, _ in differences["weight buffer"]} == {0}


@pytest.mark.parametrize("buffer", ["reserve", "inference workspace"])
def test_exact_but_for_alignment(differences: dict[str, list[tuple[int, int]]], buffer: str) -> None:
    assert max(error for error, _ in differences[buffer]) < ALIGNMENT_BYTES


@pytest.mark.parametrize("buffer", ["training workspace", "backward workspace"])
def test_workspaces_in_training(differences: dict[str, list[tuple[int, int]]], buffer: str) -> None:
    errors = [error / measured for error, measured in differences[buffer]]
    assert share_within(errors, 0.001) > 0.99
    assert max(errors) < 0.02
