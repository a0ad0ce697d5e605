"""What a cure that rebuilds one wrapper means for the others around the same weights."""

from __future__ import annotations

from collections.abc import Sequence

from dpdoctor.analysis.advice.names import called_wrapper, is_built_from, name_of, wrapper_name
from dpdoctor.analysis.usage import Usage
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Wrapper


def notes_on_devices(run: Run, rebuilt: Sequence[Usage], device_ids: str) -> list[str]:
    """Comments for a cure that puts the weights on these GPUs."""
    return [f"{_about(run, other)}: give it device_ids={device_ids}." for other in _others(run, rebuilt)]


def notes_on_unwrapping(run: Run, usage: Usage) -> list[str]:
    """Comments for a cure after which the model is no DataParallel, and must not run inside one."""
    lines, name = [], wrapper_name(run, usage)
    for other in _others(run, [usage]):
        if is_built_from(run, other, called_wrapper(run, usage)):
            lines.append(f"{_about(run, other)}: unwrap it too, and write {name} for {name}.module.")
        else:
            lines.append(f"{_about(run, other)}: call {name_of(run, other)}.module in its place.")
    return lines


def notes_on_sharding(run: Run, usage: Usage) -> list[str]:
    """Comments for a cure after which no GPU has the whole model to copy."""
    name = wrapper_name(run, usage)
    return [f"{_about(run, other)}: make its calls through {name}." for other in _others(run, [usage])]


def _others(run: Run, rebuilt: Sequence[Usage]) -> list[Wrapper]:
    ours = {wrapper.id: wrapper for wrapper in (called_wrapper(run, usage) for usage in rebuilt)}
    return [
        other
        for other in (rebuilt[0].trace.wrappers if rebuilt else [])
        if other.id not in ours
        and any(is_built_from(run, one, other) or is_built_from(run, other, one) for one in ours.values())
    ]


def _about(run: Run, other: Wrapper) -> str:
    where = f" (line {other.site.line})" if other.site else ""
    return f"# `{name_of(run, other)}`{where} wraps the same weights"
