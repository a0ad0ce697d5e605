"""The figures are what each release's real allocator held under tools/fakecards, posing as a Blackwell GPU."""

import pytest

from dpdoctor.backends.simulated.cublas_workspaces import Workspaces
from tests.support import MIB

SMALL = 8_519_680


@pytest.mark.parametrize(
    ("release", "linear_layer_takes", "kept"),
    [
        ((2, 11), [SMALL, MIB], True),
        ((2, 12), [32 * MIB], True),
        ((2, 13), [32 * MIB], True),
        ((2, 14), [32 * MIB], True),
        ((2, 15), [MIB], False),
        ((2, 16), [MIB], False),
    ],
)
def test_each_releases_defaults(monkeypatch, release, linear_layer_takes, kept):
    monkeypatch.delenv("TORCH_CUBLASLT_UNIFIED_WORKSPACE")
    monkeypatch.delenv("TORCH_CUBLAS_WORKSPACE_CACHE")
    workspaces = Workspaces.of(release, (12, 0), {})
    assert (list(workspaces.taken(by_lt=True).values()), workspaces.are_kept) == (linear_layer_takes, kept)


def test_the_scripts_size_wins_over_the_environments(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    assert Workspaces.of((2, 14), (8, 0), {}).size == 128 * 1024
    assert Workspaces.of((2, 14), (8, 0), {"cublas": MIB}).size == MIB
