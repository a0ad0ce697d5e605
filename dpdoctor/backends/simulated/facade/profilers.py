"""Limits a script's own profiler to the host, since there is no driver to ask about kernels."""

from __future__ import annotations

from typing import Any

from torch.autograd import profiler

from dpdoctor.compat.patch import wrap


def install() -> None:
    # `torch.profiler.profile` builds one of these too.
    @wrap(profiler.profile, "__init__")
    def on_the_host(original: Any, /, *args: Any, **options: Any) -> None:
        options.pop("use_cuda", None)
        original(*args, **{**options, "use_device": None, "use_cpu": True})

    # There is no NVTX to mark ranges in.
    @wrap(profiler.emit_nvtx, "__init__")
    def switched_off(original: Any, marker: Any, /, enabled: bool = True, *args: Any, **options: Any) -> None:
        original(marker, False, *args, **options)
