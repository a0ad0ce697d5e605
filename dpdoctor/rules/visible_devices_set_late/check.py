"""`CUDA_VISIBLE_DEVICES` is set after CUDA has read it."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.fix_text import at, comment
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.units import counted


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for trace in evidence.run.processes:
        late = trace.observations.late_visibility
        # A process that only starts others sets it for them.
        if late is None or not (trace.wrappers or trace.steps or any(gpu.peak_allocated_bytes for gpu in trace.gpus)):
            continue
        visible = late.before if late.before is not None else ",".join(str(gpu.index) for gpu in trace.gpus)
        if late.after.replace(" ", "") == visible.replace(" ", ""):
            continue
        message = (
            f"CUDA_VISIBLE_DEVICES is set to {late.after!r} here, but CUDA read it{at(late.started_at) or ' earlier'}, "
            f"and does not read it again. The script goes on with {counted(len(trace.gpus), 'GPU')} ({visible})."
        )
        prose = (
            f"Move the assignment{at(late.site)} above the first use of torch.cuda{at(late.started_at)}, or set the "
            f"variable on the command line."
        )
        yield Diagnosis("error", late.site, message, comment(prose))


RULE = Rule("visible-devices-set-late", "correctness", check)
