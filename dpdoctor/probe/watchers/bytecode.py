"""What a running function will do with the value that it is waiting for."""

from __future__ import annotations

import dis
from types import FrameType


def next_instruction(frame: FrameType) -> str:
    code = frame.f_code.co_code
    names = (dis.opname[code[offset]] for offset in range(frame.f_lasti + 2, len(code), 2))
    return next((name for name in names if name != "CACHE"), "")
