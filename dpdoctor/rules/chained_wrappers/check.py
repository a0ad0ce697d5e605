"""One wrapper's output is gathered only to be scattered again by the next."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from dpdoctor.analysis.batch import shares
from dpdoctor.analysis.fix_text import at, comment
from dpdoctor.analysis.timeline import Blocks, Change, joined, scaled
from dpdoctor.analysis.usage import Usage, gathered_rows
from dpdoctor.record.trace import Call, Transfer
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.units import counted, format_shape, format_size

EXAMPLE = """\
both = torch.nn.Sequential(encoder.module, decoder.module)
model = torch.nn.DataParallel(both, decoder.device_ids, decoder.output_device, decoder.dim)
# In place of the two calls:
outputs = model(inputs)"""


class _Link(NamedTuple):
    source: Call
    sink: Call
    outputs: list[Transfer]


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for first, second in itertools.permutations(evidence.usages, 2):
        links = list(_links(evidence.timeline.blocks, first, second)) if first.process == second.process else []
        if not links:
            continue
        what_if = _joined(first, links)
        severity = evidence.memory_severity(evidence.timeline.saving(what_if))
        if severity is None:
            continue
        link = max(links, key=lambda link: sum(output.bytes for output in link.outputs))
        largest = max(link.outputs, key=lambda output: output.bytes)
        message = (
            f"The wrapper around {first.wrapper.module_type} gathers {counted(len(link.outputs), 'output')} "
            f"({format_size(sum(output.bytes for output in link.outputs))}; the largest is "
            f"{format_shape(largest.shape.sizes)}) on {evidence.gpu(first, largest.device or 0)}, and the one around "
            f"{second.wrapper.module_type} sends the same chunks straight back."
        )
        yield Diagnosis(severity, link.sink.site, message, _fix(link), what_if)


def _links(blocks: Blocks, first: Usage, second: Usage) -> Iterator[_Link]:
    yield from _direct_links(first, second)
    # The rest were passed on as views or detached, and are known by their shapes.
    calls = first.trace.calls
    for place, (source, sink) in enumerate(itertools.pairwise(calls)):
        is_pair = source in first.calls and sink in second.calls
        scatter = second.spans("scatter", sink) if is_pair and source.devices == sink.devices else []
        if not scatter:
            continue
        later = [tensor for call in calls[place + 2 :] if call.step == sink.step for tensor in call.inputs]
        # An input of the same shape that was made from the output, or beside it, is a block of its own.
        rivals = blocks[
            first.rows(blocks) & (blocks["category"] == "input") & (blocks["phase"] != "scatter")
            & (blocks["born"] < scatter[0].start) & (blocks["died"] > scatter[0].start)
        ]  # fmt: skip
        outputs = []
        for output in (output for output in source.outputs if not output.passed_to):
            made = blocks[gathered_rows(blocks, first, source, [output])]
            is_alive = (made["died"] > scatter[0].start).any()
            newer = rivals[(rivals["requested"] == output.bytes) & (rivals["born"] > made["born"].min())]
            taken = sum(_alike(output, tensor) for tensor in sink.inputs)
            elsewhere = output.loss_ops or output.feeds_parameters or any(_alike(output, tensor) for tensor in later)
            if is_alive and taken > len(newer) and not elsewhere:
                outputs.append(output)
        if outputs:
            yield _Link(source, sink, outputs)


def _direct_links(first: Usage, second: Usage) -> Iterator[_Link]:
    """Yield the outputs that one later call of the step takes as they are, whatever calls come between."""
    sinks = {call.id: call for call in second.calls}
    for source in first.calls:
        taken: dict[int, list[Transfer]] = {}
        for output in source.outputs:
            if len(set(output.passed_to)) == 1 and not (output.loss_ops or output.feeds_parameters):
                taken.setdefault(output.passed_to[0], []).append(output)
        for sink_id, outputs in taken.items():
            sink = sinks.get(sink_id)
            if sink is not None and (sink.step, sink.devices) == (source.step, source.devices):
                same_chunks = [output for output in outputs if any(_alike(output, tensor) for tensor in sink.inputs)]
                yield from [_Link(source, sink, same_chunks)] if same_chunks else []


def _alike(output: Transfer, tensor: Transfer) -> bool:
    return (output.shape, output.device, output.chunks, output.requires_grad) == (
        tensor.shape, tensor.device, tensor.chunks, tensor.requires_grad,
    )  # fmt: skip


def _joined(usage: Usage, links: list[_Link]) -> Change:
    def change(blocks: Blocks) -> Blocks:
        for link in links:
            for output in link.outputs:
                blocks = _kept_in_place(blocks, usage, link, output)
        return blocks

    return change


def _kept_in_place(blocks: Blocks, usage: Usage, link: _Link, output: Transfer) -> Blocks:
    """Each replica's own output lives on in place of its copy, and its gradient is never joined either."""
    gathered = gathered_rows(blocks, usage, link.source, [output])
    if not gathered.any():
        return blocks
    whole, mine = blocks[gathered].iloc[0], usage.rows(blocks)
    dropped, parts = gathered.copy(), []
    for device, share in shares(output).items():
        alike = mine & (blocks["device"] == device) & (blocks["requested"] == round(output.bytes * share))
        copies = blocks[alike & (blocks["call"] == link.sink.id) & (blocks["phase"] == "scatter")].iloc[:1]
        own = blocks[alike & (blocks["call"] == link.source.id) & (blocks["died"] > whole["born"])]
        own = own[own["phase"] == "apply"].nlargest(1, "born")
        dropped[copies.index] = True
        needed = blocks[gathered].assign(size=whole["size"] * share) if device == output.device else copies
        parts.append(needed.assign(born=own["died"].max() if len(own) else whole["born"], call=-1))
    handover = min((span.start for span in usage.spans("gather-backward", link.source)), default=0)
    gradients = blocks[mine & (blocks["phase"] == "backward") & (blocks["requested"] == output.bytes)]
    gradients = gradients[(gradients["born"] < handover) & (gradients["died"] > handover)]
    gradients = gradients[(gradients["device"] == output.device) & (gradients["size"] >= output.bytes)]
    chosen = blocks.index.to_series().isin(gradients.index[-1:])
    return joined(scaled(blocks, chosen, shares(output).get(output.device or 0, 0.0))[~dropped], *parts)


def _fix(link: _Link) -> str:
    prose = (
        f"Put one wrapper around a module whose forward makes both calls{at(link.source.site, link.sink.site)}. The "
        "example applies to wrappers `encoder` and `decoder` where the second takes only the first's output."
    )
    return f"{comment(prose)}\n{EXAMPLE}"


RULE = Rule("chained-wrappers", "memory", check)
