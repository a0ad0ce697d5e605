"""The batch does not divide evenly among the GPUs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from dpdoctor.analysis.batch import as_sum, batch_of, rows_of, torch_chunks
from dpdoctor.analysis.fix_text import at, comment
from dpdoctor.analysis.usage import Usage
from dpdoctor.record.run import Run, Severity
from dpdoctor.record.trace import Trace, Transfer
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.strategies.dp.memory.chunks import with_chunks
from dpdoctor.units import counted


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    reported = set()
    for usage in _every_usage(evidence.run):
        batch, devices = _usual_batch(usage), usage.wrapper.devices
        if batch is None:
            continue
        rows, chunks, gpus = rows_of(batch), list(batch.chunks.values()), len(devices)
        if chunks != torch_chunks(rows, gpus) or rows in reported:
            continue
        idle, unused = devices[len(chunks) :], 1 - rows / (chunks[0] * gpus)
        if unused < 0.05:
            continue
        reported.add(rows)
        sizes = [size for size in (rows - rows % gpus, chunks[0] * gpus) if size]
        what_if = with_chunks(usage, batch, dict.fromkeys(devices, sizes[0] // gpus))
        severity: Severity = "warning" if idle or unused >= 0.1 else "note"
        message = f"A batch of {rows} on {counted(gpus, 'GPU')} is cut into {as_sum(chunks)}"
        if idle:
            labels = ", ".join(evidence.gpu(usage, device) for device in idle)
            message += f", so {labels} {'gets' if len(idle) == 1 else 'get'} none"
        message += (
            f". The largest chunk sets the peak and the pace, so {unused:.0%} of the GPUs' capacity goes unused. "
            f"A batch of {' or '.join(map(str, sizes))} splits evenly."
        )
        yield Diagnosis(severity, usage.typical.site, message, _fix(usage.trace, rows, sizes), what_if)


def _every_usage(run: Run) -> Iterator[Usage]:
    """With the wrappers whose batch is so small that they never split it."""
    for process, trace in enumerate(run.processes):
        for wrapper in trace.wrappers:
            calls = [call for call in trace.calls if call.wrapper == wrapper.id and call.outputs]
            if calls and wrapper.kind == "DataParallel" and len(wrapper.devices) > 1:
                yield Usage(process, trace, wrapper, calls)


def _usual_batch(usage: Usage) -> Transfer | None:
    """None if the size changes from step to step, or if the inputs disagree on it."""
    typical = usage.typical
    batches = [batch_of(call) for call in usage.calls if call.with_gradients == typical.with_gradients]
    counts = Counter(rows_of(batch) for batch in batches if batch)
    batch = batch_of(typical)
    if batch is None or counts[rows_of(batch)] < len(batches) / 2 or len(counts) > 2:
        return None
    return batch if len({len(tensor.chunks) for tensor in typical.inputs}) == 1 else None


def _fix(trace: Trace, rows: int, sizes: list[int]) -> str:
    loaders = at(*(loader.built_at for loader in trace.loaders if loader.batch_size == rows))
    where = f", in the loader{loaders}" if loaders else ""
    return comment(f"Use a batch of {' or '.join(map(str, sizes))} in place of {rows}{where}.")


RULE = Rule("uneven-split", "memory", check)
