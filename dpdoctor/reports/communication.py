"""What a report says of a step's communication."""

from __future__ import annotations

from dpdoctor.analysis.communication import route
from dpdoctor.record.run import Run
from dpdoctor.units import counted, format_seconds, format_size


def notes(run: Run) -> list[str]:
    """Return the sentence under the table of phases, if the step communicates."""
    found = run.communication
    if found is None:
        return []
    number = found.collectives
    count = counted(round(number), "collective") if number.is_integer() else f"{number:.1f} collectives"
    issued = f"{count} on {format_size(found.bytes)}"
    if found.seconds is None or found.exposed_seconds is None:
        return [f"A step issues {issued}. Their time is inside the phases, and was not measured by itself."]
    total = f"{format_seconds(found.seconds)} a step over {route(found.link or run.setup.link, found.network_gbits)}"
    exposure = _exposure(found.seconds, found.exposed_seconds, run.step_seconds)
    return [f"Estimated communication: {total}{f', in {issued}' if number else ''}. {exposure}"]


def _exposure(total: float, exposed: float, step: float) -> str:
    if exposed <= total / 100:
        return "Kernels hide nearly all of it."
    share = f"{min(1.0, exposed / step):.0%}" if exposed > step / 200 else "under 1%"
    part = "All of it" if exposed > 0.99 * total else f"Of that, {format_seconds(exposed)}"
    return f"{part} is exposed, with no kernel beside it: {share} of the step."
