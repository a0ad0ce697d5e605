"""A run measured on a real GPU, and variations of it."""

import copy
import functools
import gzip
import json
from dataclasses import replace

from dpdoctor.record.decoding import decode
from dpdoctor.record.results import Arm, Comparison, Fit, Trial
from dpdoctor.record.run import Excerpt, Run
from dpdoctor.record.trace import BlockList, ScriptError
from tests.support import DATA

HOSTILE = (
    '=1+1 </script><img src=x onerror="window.hit=1"> \'" [red] [a](b) 100%s | `x` ``` @name #12 **b** $x$ &amp;'
    "\n::error::boom\r\x1b[31m\udc80"
)
# How every format shows it.
SPELLED_OUT = HOSTILE.partition("\n")[0] + "\\n::error::boom\\r\\x1b[31m\\udc80"


@functools.cache
def _saved():
    return decode(Run, json.loads(gzip.decompress((DATA / "runs" / "format1_cuda.json.gz").read_bytes())))


def measured():
    """A copy that a test may change, all but the blocks and spans themselves."""
    run = _saved()
    return replace(copy.deepcopy(replace(run, processes=[])), processes=[copy.copy(run.processes[0])])


def predicted():
    return replace(measured(), backend="simulated")


def hostile():
    """The user's text in every place that can hold some, in a run that crashed."""
    run = measured()
    run.script.argv = [HOSTILE, HOSTILE]
    run.script.error = ScriptError("ValueError", HOSTILE, HOSTILE, 1, HOSTILE)
    run.script.ending = "failed"
    run.notes = [HOSTILE]
    run.excerpts = [Excerpt(HOSTILE, 1, 1, HOSTILE)]
    run.findings = [replace(run.findings[0], file=HOSTILE, line=1, message=HOSTILE, fix=f"```\n{HOSTILE}")]
    run.devices[0].host = run.devices[0].name = HOSTILE
    run.devices[0].at_peak[0].file, run.devices[0].at_peak[0].line = HOSTILE, 1
    trace = run.processes[0]
    trace.spans = [replace(span, site=span.site and span.site._replace(file=HOSTILE)) for span in trace.spans]
    return run


def without_steps_3_and_4():
    """What the record keeps of a long run."""
    run = measured()
    trace = run.processes[0]
    dropped = [span for span in trace.spans if span.step in (3, 4)]
    start, end = dropped[0].start, dropped[-1].end
    trace.spans = [span for span in trace.spans if span.step not in (3, 4)]
    trace.blocks = BlockList(b for b in trace.blocks if not (start <= b.born and (b.died or end + 1) <= end))
    return run


def never_used_a_gpu():
    run = measured()
    return Run(run.format, run.backend, run.script, run.setup)


def comparison():
    arms = {"dp": Arm(32, step_seconds=0.08), "ddp": Arm(32, step_seconds=0.02)}
    runs = {name: predicted() for name in arms}
    return Comparison(1, runs, arms, verdict="Switch to DDP.", port=["Launch with torchrun.", HOSTILE])


def fit():
    run = predicted()
    return Fit(1, 32, run, [Trial(32, True, run.highest_peak), Trial(36, False, run.highest_peak)])
