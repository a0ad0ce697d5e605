"""`CUDA_VISIBLE_DEVICES` is set after CUDA has read it."""

from __future__ import annotations

import os
from collections.abc import Iterator

from dpdoctor.analysis.advice.statements import source_at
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
        seen = late.before if late.before is not None else ",".join(str(gpu.index) for gpu in trace.gpus)
        if late.after.replace(" ", "") == seen.replace(" ", ""):
            continue
        start = late.started_at
        where = f"at {os.path.basename(start.file)}:{start.line}" if start else "earlier"
        message = (
            f"CUDA_VISIBLE_DEVICES is set to {late.after!r} here, but CUDA read it {where}, and does not read it "
            f"again. The script goes on with {counted(len(trace.gpus), 'GPU')} ({seen})."
        )
        line = source_at(evidence.run, late.site) or f"os.environ['CUDA_VISIBLE_DEVICES'] = {late.after!r}"
        yield Diagnosis("error", late.site, message, f"# Move it above the first use of torch.cuda.\n{line}")


RULE = Rule("visible-devices-set-late", "correctness", check)
