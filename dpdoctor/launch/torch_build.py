"""Finds which torch is installed, without the seconds that importing it takes."""

from __future__ import annotations

import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class TorchBuild:
    version: str
    has_cuda: bool


def installed_torch() -> TorchBuild | None:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    try:
        text = Path(spec.origin).with_name("version.py").read_text(encoding="utf-8")
    except OSError:
        return None
    values = dict(re.findall(r"""^(\w+)[^=\n]*=\s*['"]([^'"]+)['"]""", text, re.MULTILINE))
    return TorchBuild(values["__version__"], "cuda" in values) if "__version__" in values else None
