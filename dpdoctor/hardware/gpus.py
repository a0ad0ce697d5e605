"""Lists the GPU models that can be simulated."""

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
    # The total that CUDA sees, at the lowest that was reported. nvidia-smi's adds the driver's own reserve.
    memory_mib: int
    multiprocessors: int
    bandwidth_gbs: float
    # Dense TFLOP/s. Where there is no TF32, that figure repeats the float32 one.
    float32_tflops: float
    tf32_tflops: float
    half_tflops: float
    pcie: str
    # Rated, one way between two GPUs. A PCIe GPU has it only through a bridge.
    nvlink_gbs: float | None = None
    is_sxm: bool = False

    @property
    def link(self) -> str:
        """Return the link between GPUs that is assumed where none is detected."""
        return "nvlink" if self.is_sxm else self.pcie

    def tflops(self, precision: str) -> float:
        return {"float32": self.float32_tflops, "tf32": self.tf32_tflops, "half": self.half_tflops}[precision]

    @property
    def peer_access(self) -> bool:
        """Return whether two of these reach each other's memory over PCIe. GeForce cards lost that with Turing."""
        return self.key not in ("2080ti", "3090", "4090", "5080", "5090")

    @property
    def nvlink_rings(self) -> int:
        """Return how many rings of `nvlink_gbs` fit between a node's GPUs. V100s form a mesh, with no switch."""
        return 3 if self.key in ("v100-16", "v100-32") else 1

    @property
    def memory_bytes(self) -> int:
        return self.memory_mib * MIB

    @property
    def checked_on_hardware(self) -> bool:
        return self.capability == (9, 0)

    @property
    def context_bytes(self) -> int:
        """Return what CUDA and its libraries take outside PyTorch's allocator. It grows with the SM count."""
        return (170 + 4 * self.multiprocessors) * MIB

    @property
    def threads_per_multiprocessor(self) -> int:
        return {(7, 5): 1024, (8, 6): 1536, (8, 9): 1536, (12, 0): 1536}.get(self.capability, 2048)


MODELS = {
    model.key: model
    for model in [
        GpuModel("p100", "Tesla P100-PCIE-16GB", (6, 0), 16_267, 56, 732, 9.3, 9.3, 18.7, "pcie3"),
        GpuModel("1080ti", "NVIDIA GeForce GTX 1080 Ti", (6, 1), 11_157, 28, 484, 11.3, 11.3, 11.3, "pcie3"),
        GpuModel("v100-16", "Tesla V100-SXM2-16GB", (7, 0), 16_130, 80, 900, 15.7, 15.7, 125, "pcie3", 50, True),
        GpuModel("v100-32", "Tesla V100-SXM2-32GB", (7, 0), 32_487, 80, 900, 15.7, 15.7, 125, "pcie3", 50, True),
        GpuModel("v100-16-pcie", "Tesla V100-PCIE-16GB", (7, 0), 16_130, 80, 900, 14, 14, 112, "pcie3"),
        GpuModel("v100-32-pcie", "Tesla V100-PCIE-32GB", (7, 0), 32_487, 80, 900, 14, 14, 112, "pcie3"),
        GpuModel("t4", "Tesla T4", (7, 5), 14_912, 40, 320, 8.1, 8.1, 65, "pcie3"),
        GpuModel("2080ti", "NVIDIA GeForce RTX 2080 Ti", (7, 5), 10_819, 68, 616, 13.4, 13.4, 54, "pcie3", 50),
        GpuModel("a100-40", "NVIDIA A100-SXM4-40GB", (8, 0), 40_326, 108, 1555, 19.5, 156, 312, "pcie4", 300, True),
        GpuModel("a100-80", "NVIDIA A100-SXM4-80GB", (8, 0), 81_035, 108, 2039, 19.5, 156, 312, "pcie4", 300, True),
        GpuModel("a100-40-pcie", "NVIDIA A100-PCIE-40GB", (8, 0), 40_326, 108, 1555, 19.5, 156, 312, "pcie4", 300),
        GpuModel("a100-80-pcie", "NVIDIA A100 80GB PCIe", (8, 0), 81_035, 108, 1935, 19.5, 156, 312, "pcie4", 300),
        GpuModel("3090", "NVIDIA GeForce RTX 3090", (8, 6), 24_111, 82, 936, 35.6, 35.6, 71, "pcie4", 56),
        GpuModel("a10", "NVIDIA A10", (8, 6), 22_503, 72, 600, 31.2, 62.5, 125, "pcie4"),
        GpuModel("a40", "NVIDIA A40", (8, 6), 45_379, 84, 696, 37.4, 74.8, 150, "pcie4", 56),
        GpuModel("a6000", "NVIDIA RTX A6000", (8, 6), 48_533, 84, 768, 38.7, 77.4, 155, "pcie4", 56),
        GpuModel("4090", "NVIDIA GeForce RTX 4090", (8, 9), 24_049, 128, 1008, 82.6, 82.6, 165, "pcie4"),
        GpuModel("l4", "NVIDIA L4", (8, 9), 22_472, 58, 300, 30.3, 60, 121, "pcie4"),
        GpuModel("l40s", "NVIDIA L40S", (8, 9), 45_379, 142, 864, 91.6, 183, 362, "pcie4"),
        GpuModel("6000ada", "NVIDIA RTX 6000 Ada Generation", (8, 9), 48_502, 142, 960, 91.1, 182, 364, "pcie4"),
        GpuModel("h100", "NVIDIA H100 80GB HBM3", (9, 0), 80_994, 132, 3350, 67, 495, 989, "pcie5", 450, True),
        GpuModel("h100-pcie", "NVIDIA H100 PCIe", (9, 0), 80_994, 114, 2000, 51, 378, 756, "pcie5", 300),
        GpuModel("h100-nvl", "NVIDIA H100 NVL", (9, 0), 95_227, 132, 3900, 60, 418, 835, "pcie5", 300),
        GpuModel("h200", "NVIDIA H200", (9, 0), 143_069, 132, 4800, 67, 495, 989, "pcie5", 450, True),
        GpuModel("h200-nvl", "NVIDIA H200 NVL", (9, 0), 143_069, 132, 4800, 60, 418, 835, "pcie5", 450),
        GpuModel("b200", "NVIDIA B200", (10, 0), 182_616, 148, 7700, 75, 1100, 2250, "pcie5", 900, True),
        GpuModel("b300", "NVIDIA B300 SXM6 AC", (10, 3), 274_110, 148, 7700, 75, 1100, 2250, "pcie5", 900, True),
        GpuModel("5080", "NVIDIA GeForce RTX 5080", (12, 0), 15_837, 84, 960, 56.3, 56.3, 113, "pcie5"),
        GpuModel("5090", "NVIDIA GeForce RTX 5090", (12, 0), 32_108, 170, 1792, 105, 105, 210, "pcie5"),
        GpuModel("pro6000", "NVIDIA RTX PRO 6000 Blackwell", (12, 0), 97_245, 188, 1597, 117, 234, 468, "pcie5"),
    ]
}
DEFAULT_MODEL = "h100"

_FILLER = re.compile(
    r"nvidia|geforce|tesla|[rg]tx|sxm\d? ac|sxm\d?|hbm\de?|generation|blackwell.*|(?<=\d)\s*gi?b?\b|[^a-z0-9]"
)
_VARIANT = re.compile("-?(pcie|nvl)")
_SPELLINGS = {_VARIANT.sub("", key).replace("-", ""): _VARIANT.sub("", key) for key in MODELS} | {
    "p10016": "p100",
    "v100": "v100-16",
    "a100": "a100-40",
    "h10080": "h100",
    "h200141": "h200",
}


def match_model(name: str) -> GpuModel | None:
    """Return the model that `name` means, whether typed by a person or reported by the driver."""
    key = _SPELLINGS.get(_FILLER.sub("", _VARIANT.sub("", name.lower())))
    if key is None:
        return None
    variant = _VARIANT.search(name.lower())
    return MODELS.get(f"{key}-{variant[1]}" if variant else key, MODELS[key])


def covers(asked: GpuModel, real: GpuModel | None) -> bool:
    """Return whether a real GPU is what was asked for. `h100` covers its PCIe and NVL variants too."""
    return real is not None and asked.key in (real.key, _VARIANT.sub("", real.key))


def find_model(name: str) -> GpuModel:
    model = match_model(name)
    if model is not None:
        return model
    # A name that begins alike is nearer than one with the same digits: 3060 is no b300.
    nearest = sorted(difflib.get_close_matches(name.lower(), MODELS), key=lambda key: key[0] != name.lower()[0])
    hint = f"Did you mean {nearest[0]}? " if nearest else ""
    raise BadInput(
        f"Unknown GPU model {name!r}.",
        f"{hint}The models are {', '.join(MODELS)}. For another GPU, take the nearest and set --gpu-memory.",
    )


def nearest_model(name: str, capability: tuple[int, int] | None, memory_bytes: int) -> GpuModel:
    """Return the model to use for a real GPU, which may not be in the table or may be a MIG instance of one."""
    major, minor = capability or MODELS[DEFAULT_MODEL].capability

    def distance(model: GpuModel) -> tuple[int, int]:
        generations = abs(10 * (model.capability[0] - major) + model.capability[1] - minor)
        return generations, abs(model.memory_bytes - memory_bytes)

    return match_model(name.partition(" MIG")[0]) or min(MODELS.values(), key=distance)
