"""The simulated allocator and cuBLAS workspaces, against torch's real ones."""

import json

import pytest

from tests.fakecards.rig import MARKS, SCRIPTS, dpdoctor_on_fakecards, python_on_fakecards
from tests.support import MIB

pytestmark = MARKS

SETTINGS = [
    "roundup_power2_divisions:1",
    "roundup_power2_divisions:4",
    "roundup_power2_divisions:[4:2, 64:8, >:4]",
    "max_split_size_mb:64",
    "max_split_size_mb:32,max_non_split_rounding_mb:100,roundup_power2_divisions:16",
]


@pytest.mark.parametrize(
    ("at_start", "later"),
    [("", SETTINGS), ("large_segment_size_mb:33,", ["max_split_size_mb:64"])],
    ids=["default segments", "large segments"],
)
def test_both_allocators_hold_the_same_after_every_request(at_start, later):
    settings = f"{at_start}per_process_memory_fraction:0.125"
    for text, result in python_on_fakecards(SCRIPTS / "replay.py", *later, PYTORCH_CUDA_ALLOC_CONF=settings).items():
        assert result["simulated"] == result["real"], text
        assert result["failures"], "the requests never filled the GPU"


def test_expandable_segments_hold_the_same_after_every_request():
    settings = "expandable_segments:True,roundup_power2_divisions:4"
    result = python_on_fakecards(SCRIPTS / "replay.py", PYTORCH_CUDA_ALLOC_CONF=settings)[""]
    assert result["simulated"] == result["real"]


def on_both_backends(folder, **variables):
    """For each backend, the run and what the script saw."""
    for backend in ("cuda", "simulated"):
        options = ["--backend", backend, "--gpus", 1, "--allow-writes"]
        run = dpdoctor_on_fakecards("profile", *options, SCRIPTS / "products.py", folder / backend, **variables)
        assert run["script"]["error"] is None
        yield run, json.loads((folder / backend).read_text())


@pytest.mark.parametrize("kept", ["0", "1"], ids=["workspaces as by default", "workspaces kept"])
def test_workspaces_and_rounding_are_predicted_to_the_byte(tmp_path, monkeypatch, kept):
    monkeypatch.delenv("TORCH_CUBLASLT_UNIFIED_WORKSPACE")
    monkeypatch.delenv("TORCH_CUBLAS_WORKSPACE_CACHE")
    (measured, real), (predicted, simulated) = on_both_backends(
        tmp_path,
        FAKECARDS_NAME="NVIDIA GeForce RTX 5090",
        FAKECARDS_CAPABILITY="12.0",
        PYTORCH_CUDA_ALLOC_CONF="roundup_power2_divisions:2,garbage_collection_threshold:0.8",
        **({"TORCH_CUBLAS_WORKSPACE_CACHE": "1"} if kept == "1" else {}),
    )
    assert simulated == real
    for run in (measured, predicted):
        rows = {row["category"]: row["bytes"] for row in run["devices"][0]["at_peak"]}
        assert run["devices"][0]["peak_allocated_bytes"] == real[-1][1]
        assert rows["rounding"] == pytest.approx(28 * MIB, abs=MIB) and "unattributed" not in rows
    assert predicted["notes"] == ["These allocator settings are not simulated: garbage_collection_threshold:0.8."]


def test_cuda_malloc_async_runs_on_both_backends_and_the_report_says_what_is_missing(tmp_path):
    (measured, real), (predicted, simulated) = on_both_backends(
        tmp_path, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync"
    )
    assert real[0][2] == simulated[0][2] == "cudaMallocAsync"
    assert measured["devices"][0]["peak_allocated_bytes"] == real[-1][1] > 68 * MIB
    assert "cudaMallocAsync keeps no history" in measured["notes"][0]
    assert "cudaMallocAsync is not simulated" in predicted["notes"][0]
