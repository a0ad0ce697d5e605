"""The GPU models that can be simulated."""

from __future__ import annotations

import difflib
import re
from dataclasses import dataclass

from dpdoctor.errors import BadInput
from dpdoctor.units import MIB


@dataclass(frozen=True)
class GpuModel:
    key: str
    name: str
    capability: tuple[int, int]
    memory_mib: int
    multiprocessors: int
    bandwidth_gbs: float
    # Dense TFLOP/s. Where there is no TF32, that figure repeats the float32 one.
    float32_tflops: float
    tf32_tflops: float
    half_tflops: float
    link: str

    @property
    def memory_bytes(self) -> int:
        return self.memory_mib * MIB

    @property
    def checked_on_hardware(self) -> bool:
        return self.capability == (9, 0)

    @property
    def context_bytes(self) -> int:
        """What CUDA and its libraries take outside PyTorch's allocator. It grows with the SM count."""
        return (170 + 4 * self.multiprocessors) * MIB

    @property
    def threads_per_multiprocessor(self) -> int:
        return {(7, 5): 1024, (8, 6): 1536, (8, 9): 1536, (12, 0): 1536}.get(self.capability, 2048)

    @property
    def cublas_workspace_bytes(self) -> int:
        return 32 * MIB if self.capability[0] >= 9 else 8_519_680


MODELS = {
    model.key: model
    for model in [
        GpuModel("t4", "Tesla T4", (7, 5), 15_360, 40, 320, 8.1, 8.1, 65, "pcie3"),
        GpuModel("v100-16", "Tesla V100-SXM2-16GB", (7, 0), 16_384, 80, 900, 15.7, 15.7, 125, "pcie3"),
        GpuModel("v100-32", "Tesla V100-SXM2-32GB", (7, 0), 32_768, 80, 900, 15.7, 15.7, 125, "pcie3"),
        GpuModel("2080ti", "NVIDIA GeForce RTX 2080 Ti", (7, 5), 11_264, 68, 616, 13.4, 13.4, 54, "pcie3"),
        GpuModel("3090", "NVIDIA GeForce RTX 3090", (8, 6), 24_576, 82, 936, 35.6, 35.6, 71, "pcie4"),
        GpuModel("4090", "NVIDIA GeForce RTX 4090", (8, 9), 24_564, 128, 1008, 82.6, 82.6, 165, "pcie4"),
        GpuModel("a10", "NVIDIA A10", (8, 6), 23_028, 72, 600, 31.2, 62.5, 125, "pcie4"),
        GpuModel("l4", "NVIDIA L4", (8, 9), 23_034, 58, 300, 30.3, 60, 121, "pcie4"),
        GpuModel("a100-40", "NVIDIA A100-SXM4-40GB", (8, 0), 40_960, 108, 1555, 19.5, 156, 312, "pcie4"),
        GpuModel("a100-80", "NVIDIA A100-SXM4-80GB", (8, 0), 81_920, 108, 2039, 19.5, 156, 312, "pcie4"),
        GpuModel("h100", "NVIDIA H100 80GB HBM3", (9, 0), 81_559, 132, 3350, 67, 495, 989, "pcie5"),
        GpuModel("h200", "NVIDIA H200", (9, 0), 143_771, 132, 4800, 67, 495, 989, "pcie5"),
    ]
}
DEFAULT_MODEL = "h100"

_FILLER = re.compile(r"nvidia|geforce|tesla|rtx|sxm\d?|pcie|hbm\de?|nvl|(?<=\d)\s*gi?b?\b|[^a-z0-9]")
_SPELLINGS = {key.replace("-", ""): key for key in MODELS} | {
    "v100": "v100-16",
    "a100": "a100-40",
    "h10080": "h100",
    "h200141": "h200",
}


def match_model(name: str) -> GpuModel | None:
    """The model that `name` means, whether typed by a person or reported by the driver."""
    key = _SPELLINGS.get(_FILLER.sub("", name.lower()))
    return None if key is None else MODELS[key]


def find_model(name: str) -> GpuModel:
    model = match_model(name)
    if model is not None:
        return model
    nearest = difflib.get_close_matches(name.lower(), MODELS, 1)
    hint = f"Did you mean {nearest[0]}? " if nearest else ""
    raise BadInput(
        f"Unknown GPU model {name!r}.",
        f"{hint}The models are {', '.join(MODELS)}. For another card, take the nearest and set --gpu-memory.",
    )


def nearest_model(name: str, capability: tuple[int, int] | None, memory_bytes: int) -> GpuModel:
    """The model to use for a real card, which may not be in the table."""
    major, minor = capability or MODELS[DEFAULT_MODEL].capability

    def distance(model: GpuModel) -> tuple[int, int]:
        generations = abs(10 * (model.capability[0] - major) + model.capability[1] - minor)
        return generations, abs(model.memory_bytes - memory_bytes)

    return match_model(name) or min(MODELS.values(), key=distance)
