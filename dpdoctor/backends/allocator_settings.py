"""The caching allocator's settings, as PYTORCH_CUDA_ALLOC_CONF gives them. It needs no torch."""

from __future__ import annotations

import dataclasses
import os
import re
from dataclasses import dataclass

from dpdoctor.units import MIB

ROUNDING = 512
# Torch has an entry for each power of two from 1 MiB to 32 GiB.
_INTERVALS = 16
_NO_DIVISIONS = (0,) * _INTERVALS
_SETTING = re.compile(r"([^:,]+):(\[[^\]]*\]|[^,]*)")


@dataclass(frozen=True)
class AllocatorSettings:
    backend: str = "native"
    expandable_segments: bool = False
    large_segment_bytes: int = 20 * MIB
    max_split_bytes: int | None = None
    # How much larger than a request an unsplittable block may be. None is `large_segment_bytes`.
    max_non_split_rounding_bytes: int | None = None
    roundup_divisions: tuple[int, ...] = _NO_DIVISIONS
    memory_fraction: float = 1.0
    # The settings that have no field here, as they were written.
    unmodelled: tuple[str, ...] = ()

    @classmethod
    def from_environment(cls) -> AllocatorSettings:
        text = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
        if "backend:cudaMallocAsync" in "".join(text.split()):
            # The other settings are the native allocator's.
            return cls(backend="cudaMallocAsync")
        return cls().updated(text)

    def updated(self, text: str) -> AllocatorSettings:
        """Return the settings after torch has read `text`. As in torch, some that it leaves out are reset."""
        settings = dataclasses.replace(
            self, max_split_bytes=None, max_non_split_rounding_bytes=None, roundup_divisions=_NO_DIVISIONS
        )
        for key, value in _SETTING.findall("".join(text.split())):
            try:
                settings = settings._with(key, value)
            except ValueError:
                settings = dataclasses.replace(settings, unmodelled=(*settings.unmodelled, f"{key}:{value}"))
        return settings

    def _with(self, key: str, value: str) -> AllocatorSettings:
        match key:
            case "backend" if value == "native":
                return self
            case "expandable_segments" if value in ("True", "False"):
                return dataclasses.replace(self, expandable_segments=value == "True")
            case "large_segment_size_mb" if int(value) > 10:
                return dataclasses.replace(self, large_segment_bytes=int(value) * MIB)
            case "max_split_size_mb":
                return dataclasses.replace(self, max_split_bytes=int(value) * MIB)
            case "max_non_split_rounding_mb":
                return dataclasses.replace(self, max_non_split_rounding_bytes=int(value) * MIB)
            case "roundup_power2_divisions":
                return dataclasses.replace(self, roundup_divisions=_divisions(value))
            case "per_process_memory_fraction" if 0 <= float(value) <= 1:
                return dataclasses.replace(self, memory_fraction=float(value))
        raise ValueError(key)

    def rounded(self, requested: int) -> int:
        """Return the size of the block that the allocator looks for."""
        divisions = self.roundup_divisions[_interval(requested // MIB)]
        is_divided = divisions > 1 and requested > ROUNDING * divisions
        unit = (1 << (requested.bit_length() - 1)) // divisions if is_divided else ROUNDING
        return -(-requested // unit) * unit


def caching_is_off() -> bool:
    return os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0"


def _interval(mib: int) -> int:
    return min(max(mib.bit_length() - 1, 0), _INTERVALS - 1)


def _divisions(value: str) -> tuple[int, ...]:
    """Read `4`, or `[256:1,512:2,>:8]`. The first entry also covers smaller sizes, and `>` those past the last."""
    if not value.startswith("["):
        return (int(value),) * _INTERVALS
    divisions, last = list(_NO_DIVISIONS), None
    for size, count in (entry.split(":") for entry in value.strip("[]").split(",")):
        if size == ">":
            start, stop = (last or 0) + 1, _INTERVALS
        else:
            stop = _interval(int(size)) + 1
            start, last = 0 if last is None else stop - 1, stop - 1
        divisions[start:stop] = [int(count)] * (stop - start)
    return tuple(divisions)
