"""Works out which virtual GPUs a process sees, given CUDA_VISIBLE_DEVICES."""

from __future__ import annotations

from dpdoctor.record.exchange import Settings
from dpdoctor.record.limits import MAX_GPUS


def visible_gpus(settings: Settings, variable: str | None) -> list[int]:
    """Return the numbers of the GPUs that the process sees.

    The value that dpdoctor was started with describes the real machine, so only a change counts. A script that names
    GPUs was written for a machine that has them, so they are taken to exist.
    """
    if variable is None or variable == settings.visible_at_launch:
        return list(range(settings.gpus))
    gpus: list[int] = []
    for position, entry in enumerate(part.strip() for part in variable.split(",")):
        if entry.startswith(("GPU-", "MIG-")):
            gpu = position
        elif entry.isascii() and entry.isdigit() and int(entry) < MAX_GPUS:
            gpu = int(entry)
        else:
            break
        if gpu in gpus:
            return []
        gpus.append(gpu)
    return gpus[: settings.gpus] if settings.gpus_are_fixed else gpus
