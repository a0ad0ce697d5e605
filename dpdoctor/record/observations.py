"""What the probe noticed about how a script uses its wrappers. The correctness rules read this."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Observations:
    pass
