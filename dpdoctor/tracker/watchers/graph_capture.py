"""Ends the light steps before a CUDA graph is captured."""

from __future__ import annotations

from typing import Any

import torch

from dpdoctor.compat.patch import wrap
from dpdoctor.tracker.session import Session


def watch(session: Session) -> None:
    if session.trace.light is None or session.trace.light.obstacle == "all-recorded":
        return

    # Bringing the hooks back waits for the GPU, which would break a capture.
    @wrap(torch.cuda.CUDAGraph, "capture_begin")
    def begin(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        session.mark("capture")
        return original(*args, **kwargs)
