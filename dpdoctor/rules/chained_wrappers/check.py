"""One wrapper's output is gathered only to be scattered again by the next."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from dpdoctor.analysis.advice.names import devices_argument, dim_argument, wrapper_call, wrapper_name
from dpdoctor.analysis.advice.statements import calls_in, is_move, statement_at
from dpdoctor.analysis.batch import shares
from dpdoctor.analysis.timeline import Blocks, Change, joined, scaled
from dpdoctor.analysis.usage import Usage, gathered_rows
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Call, Transfer
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.units import counted, format_shape, format_size

_BOTH = """\
class Chain(torch.nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, inputs, *others):
        return self.second({handed}, *others)

chain = torch.nn.DataParallel(
    Chain({first}.module, {second}.module){options})
...
{use}"""


class _Link(NamedTuple):
    source: Call
    sink: Call
    outputs: list[Transfer]


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for first, second in itertools.permutations(evidence.usages, 2):
        links = list(_links(evidence.timeline.blocks, first, second)) if first.process == second.process else []
        if not links:
            continue
        cure = _joined(first, links)
        severity = evidence.memory_severity(evidence.timeline.saving(cure))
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
        yield Diagnosis(severity, link.sink.site, message, _fix(evidence.run, first, second, link), cure)


def _links(blocks: Blocks, first: Usage, second: Usage) -> Iterator[_Link]:
    calls = first.trace.calls
    for place, (source, sink) in enumerate(itertools.pairwise(calls)):
        is_pair = (source.wrapper, sink.wrapper) == (first.wrapper.id, second.wrapper.id)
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
        for output in source.outputs:
            made = blocks[gathered_rows(blocks, first, source, [output])]
            is_alive = (made["died"] > scatter[0].start).any()
            newer = rivals[(rivals["requested"] == output.bytes) & (rivals["born"] > made["born"].min())]
            taken = sum(_alike(output, tensor) for tensor in sink.inputs)
            elsewhere = output.loss_ops or output.feeds_parameters or any(_alike(output, tensor) for tensor in later)
            if is_alive and taken > len(newer) and not elsewhere:
                outputs.append(output)
        if outputs:
            yield _Link(source, sink, outputs)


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


def _fix(run: Run, first: Usage, second: Usage, link: _Link) -> str:
    earlier, later = statement_at(run, link.source.site), statement_at(run, link.sink.site)
    inner, outer = wrapper_call(run, first), wrapper_call(run, second)
    # The copy that is part of `later`, which is rewritten below.
    outer = next((call for call in calls_in(later) if outer and ast.dump(call) == ast.dump(outer)), None)
    if link.source.site == link.sink.site:
        nested = [(c.args[0], c) for c in calls_in(later) if c.args and isinstance(c.args[0], ast.Call)]
        nested = [(a, b) for a, b in nested if not is_move(a) and not calls_in(a.func)]
        inner, outer = nested[-1] if nested else (None, None)
    called = [wrapper_name(run, usage) for usage in (first, second)]
    handed, use = "self.first(*inputs)", "outputs = chain([inputs])"
    if inner and outer and later and earlier and outer.args and not (inner.keywords or outer.keywords):
        called = [ast.unparse(inner.func), ast.unparse(outer.func)]
        unpacked = isinstance(earlier, ast.Assign) and any(isinstance(t, ast.Tuple) for t in earlier.targets)
        taken = len(link.outputs) if unpacked and link.source.site != link.sink.site else 1
        if taken > 1 or isinstance(outer.args[0], ast.Starred):
            handed = f"*{handed}"
        outer.func, outer.args = ast.Name("chain"), [ast.List(inner.args), *outer.args[taken:]]
        lines = sorted({site.line for site in (link.source.site, link.sink.site) if site})
        use = f"# in place of line {' and '.join(map(str, lines))}\n{ast.unparse(later)}"
    options = devices_argument(first, called[0]) + dim_argument(first)
    return _BOTH.format(handed=handed, first=called[0], second=called[1], options=options, use=use)


RULE = Rule("chained-wrappers", "memory", check)
