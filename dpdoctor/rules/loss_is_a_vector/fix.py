"""Joins the replicas' losses into the one that a single GPU would have computed."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

import libcst as cst

from dpdoctor.codemod import outputs
from dpdoctor.codemod.base import Case, Patch, witnessed
from dpdoctor.codemod.coverage import Coverage
from dpdoctor.codemod.doubts import Doubts
from dpdoctor.codemod.moves import unmoved
from dpdoctor.codemod.reductions import DEFAULT_IGNORED, DEPENDS_ON_DATA, ways_to_join, without_targets
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.editing import Edit
from dpdoctor.codemod.syntax.source import NoPatch, Source, called, expressions_in, keyword, last_name, root_of, walk
from dpdoctor.record.proof import Reduction
from dpdoctor.strategies.dp.inspected import InspectedPass, inspected_passes
from dpdoctor.strategies.dp.record import ReplicaOutput

# What gives one number of a vector and of a single number alike.
_JOINS = {"item", "backward", "mean", "sum", "float", "isfinite", "isnan"}
_BY_ROWS = '''\
def {name}(means, batch):
    """Joins the GPUs' means into the whole batch's. Their chunks can differ in size."""
    rows = means.new_tensor([chunk.size({dim}) for chunk in batch.chunk(means.numel(){along})])
    return (means.flatten() * rows).sum() / rows.sum()
'''
_BY_TARGETS = '''\
def {name}(means, targets):
    """Joins the GPUs' means into the whole batch's. Each is over the targets that are not ignored."""
    chunks = targets.chunk(means.numel(){along})
    counts = {torch}.stack([(chunk != {ignored}).sum() for chunk in chunks]).to(means.device)
    return {torch}.where(counts > 0, means.flatten() * counts, 0).sum() / counts.sum()
'''


def patches(case: Case) -> Iterator[Patch]:
    passes = [each for each in inspected_passes(case.run) if each.record.replicas > 1 and _numbers(each)]
    each = max(passes, key=lambda each: each.record.call)
    source, call = case.wrapper_call(each.record.site)
    info = case.seen(call)
    reductions = info.reductions if info else {}
    step = max(found.step for found in each.trace.calls)
    # Where a graph does not settle how a loss joins its samples, the proof does.
    for attempt in range(2):
        joiner = _Joiner(case, each, Edit(source), call, reductions, attempt)
        joiner.join_all()
        summary = "The GPUs' losses are joined into one number, as one GPU would compute it."
        marked = witnessed(joiner.edit, joiner.joined_in_place, joiner.joined_after)
        yield Patch(summary, joiner.edit.result(), step, joiner.doubts, keeps_outputs=False, witnessed=marked)


def _numbers(each: InspectedPass) -> list[ReplicaOutput]:
    return [r for r in each.record.results if all(shape and math.prod(shape.sizes) == 1 for shape in r.shapes)]


def _doubts_about_metrics(forward: list[flow.Place]) -> Iterator[str]:
    """Yield the doubts about a joined metric.

    A metric has no graph to read. A plain mean or sum is taken on trust, but not one over some of the samples.
    """
    for source, function in forward:
        for node in expressions_in(function):
            divisor = (
                node.right if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.Divide) else None
            )
            is_ratio = divisor is not None and "sum" in map(last_name, walk(divisor, cst.Call))
            owner = node.func.value if isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute) else None
            is_selected = last_name(node) == "mean" and owner is not None and any(walk(owner, cst.Subscript))
            if is_ratio or is_selected:
                yield f"{source.where(node)} may average over some of the samples, which no graph shows for a metric."


class _Joiner:
    def __init__(
        self,
        case: Case,
        each: InspectedPass,
        edit: Edit,
        call: cst.Call,
        reductions: dict[str, list[Reduction]],
        attempt: int,
    ) -> None:
        self._case, self._each, self.edit, self._call = case, each, edit, call
        self._reductions, self._attempt = reductions, attempt
        self._unsafe: list[str] = []
        self._joins_a_metric = False
        self.joined_in_place: list[cst.CSTNode] = []
        # The variables that are joined below a statement.
        self.joined_after: dict[cst.CSTNode, str] = {}

    def join_all(self) -> None:
        edit, source, call = self.edit, self.edit.source, self._call
        results = {result.path: result for result in _numbers(self._each)}
        if "" in results:
            self._join_in_place(call, results[""])
        elif (names := outputs.unpacked(source, call)) is not None:
            line, joined = source.own_line(names[0]), []
            for place, name in enumerate(names):
                if (result := results.get(self._path_of(place))) and not all(
                    map(self._is_joined, flow.readers(source, name))
                ):
                    edit.insert_after(line, cst.parse_statement(f"{name.value} = {self._joined(name.value, result)}"))
                    joined.append(name.value)
            self.joined_after[line] = f"[{', '.join(joined)}]"
        elif len(results) == len(self._each.record.results) and all(re.fullmatch(r"\['[^']*'\]", p) for p in results):
            self._join_each_entry(results)
        else:
            self._join_parts(results)

    def doubts(self, coverage: Coverage) -> Iterator[str]:
        """Yield what can change how the losses are made.

        The way of joining rests on the graphs of this run, so nothing that makes the losses may change.
        """
        source, judge = self.edit.source, Doubts(self._case.sources, coverage)
        forward = coverage.callees(source, self._call)
        entry = self._case.steady_entry(source, self._call)
        yield from judge.other_paths(forward, entry, "another way through it may need another joining")
        yield from self._unsafe
        yield from judge.other_callees([(source, self._call), *forward])
        yield from judge.other_settings(forward)
        yield from judge.other_state(forward)
        wrapper = self._case.seen(called(self._call))
        assert wrapper is not None
        yield from judge.unrun_changes(set(wrapper.attributes), "it can change how the model computes its loss")
        yield from judge.unrun(self._readers_of_vectors(coverage), "it may expect one loss for each GPU")
        if self._joins_a_metric:
            yield from _doubts_about_metrics(forward)

    def _readers_of_vectors(self, coverage: Coverage) -> Iterator[flow.Place]:
        """Yield the code that did not run, and takes a joined value apart."""

        def stops(source: Source, node: cst.CSTNode) -> bool:
            return isinstance(node, cst.Call) and last_name(node) in _JOINS

        source = self.edit.source
        names = [name for name in outputs.unpacked(source, self._call) or [] if self.joined_after]
        reads = [read for name in names for read in flow.readers(source, name)]
        for start in (*self.joined_in_place, *reads):
            for other, node in flow.spread(self._case.sources, (source, start), stops):
                parent = other.parent(node)
                is_iterated = isinstance(parent, cst.For | cst.CompFor) and parent.iter is node
                is_indexed = isinstance(parent, cst.Subscript) and parent.value is node
                is_listed = last_name(node) in ("tolist", "len", "enumerate", "zip", "list", "cat", "numpy", "size")
                if (is_iterated or is_indexed or is_listed) and not coverage.ran(other, node):
                    yield other, parent if is_indexed else node

    def _path_of(self, key: int | str) -> str:
        """Return the path of an output. Hugging Face's model outputs are dicts that can be read by place."""
        keys = list(dict.fromkeys(result.path.partition("]")[0] + "]" for result in self._each.record.results))
        info = self._case.seen(self._call)
        is_ordered = info is not None and not info.name.startswith("builtins.") and all("'" in found for found in keys)
        return keys[key] if is_ordered and isinstance(key, int) and key < len(keys) else f"[{key!r}]"

    def _join_parts(self, results: dict[str, ReplicaOutput]) -> None:
        for part, key in outputs.parts_read(self.edit.source, self._call).items():
            if (result := results.get(self._path_of(key))) and not self._is_joined(part):
                self._join_in_place(part, result)

    def _join_each_entry(self, results: dict[str, ReplicaOutput]) -> None:
        """Join a dict of losses, which the script may add up without naming them."""
        try:
            self._join_parts(results)
        except NoPatch:
            joined = {self._joined("value", result) for result in results.values()}
            target = flow.partner(self.edit.source, self._call)
            if len(joined) > 1 or not isinstance(target, cst.Name):
                raise
            line = f"{target.value} = {{key: {joined.pop()} for key, value in {target.value}.items()}}"
            self.edit.insert_after(self.edit.source.own_line(self._call), cst.parse_statement(line))
            self.joined_after[self.edit.source.own_line(self._call)] = target.value

    def _is_joined(self, node: cst.CSTNode) -> bool:
        source = self.edit.source
        return source.is_deleted(node) or last_name(source.parent(node)) in ("mean", "sum")

    def _join_in_place(self, node: cst.BaseExpression, result: ReplicaOutput) -> None:
        template = cst.parse_expression(self._joined("_", result))
        assert isinstance(template, cst.Call)
        source = self.edit.source
        is_sure_to_run = source.parent(source.statement_of(node)) is source.parent(source.statement_of(self._call))
        if result.path not in self._reductions and not is_sure_to_run:
            self._unsafe.append(f"There is no telling whether `{source.code(node)}` is a rate or a count.")
        self.joined_in_place.append(node)
        hole = template.func.value if isinstance(template.func, cst.Attribute) else template.args[0].value
        self.edit.replace(node, lambda inner: template.deep_replace(hole, inner))

    def _joined(self, code: str, result: ReplicaOutput) -> str:
        is_float = all(shape and "float" in shape.dtype for shape in result.shapes)
        # With no graph it is a metric: a rate, or a count.
        guesses = [Reduction("scaled-sum" if is_float else "sum")]
        terms = self._reductions.get(result.path, guesses)
        self._joins_a_metric |= terms is guesses
        ways = ways_to_join(self._case, terms)
        if ways is None:
            ways = [Reduction("mean"), *(term for term in terms if term.kind == "targets")]
            self._unsafe.append(DEPENDS_ON_DATA)
        way = ways[min(self._attempt, len(ways) - 1)]
        way = way if self._targets() else without_targets(self._case, way)
        if way.kind == "sum":
            return f"{code}.sum()"
        batch = self._targets() if way.kind == "targets" else self._each.batch and self._argument(self._each.batch.path)
        if not batch:
            if len(set(self._each.chunks)) > 1 or (way.kind == "targets" and way.ignored_target != DEFAULT_IGNORED):
                raise NoPatch("Each GPU's loss needs a weight, and the batch that gives it has no name at the call.")
            self._unsafe.append("The mean of the GPUs' losses is right only while their chunks are of one size.")
            return f"{code}.mean()"
        return f"{self._helper(way)}({code}, {batch})"

    def _helper(self, way: Reduction) -> str:
        wanted, template = ("mean_over_targets", _BY_TARGETS) if way.kind == "targets" else ("mean_over_gpus", _BY_ROWS)
        dim, edit = self._each.record.dim, self.edit
        torch = edit.library("torch") if way.kind == "targets" else ""
        along = f", {dim}" * bool(dim)
        return edit.helper(wanted, template, self._call, dim=dim, along=along, torch=torch, ignored=way.ignored_target)

    def _targets(self) -> str | None:
        integers = [tensor for tensor in self._each.record.tensors if tensor.shape.dtype == "int64"]
        integers.sort(
            key=lambda tensor: bool(re.search("label|target", tensor.path + (self._argument(tensor.path) or "")))
        )
        return self._argument(integers[-1].path) if integers else None

    def _argument(self, path: str) -> str | None:
        """Return code that names the tensor at such a path as `args[0]['image']`."""
        found = re.fullmatch(r"(?:args\[(\d+)\]|kwargs\['(\w+)'\])(.*)", path)
        if found is None:
            return None
        place, name, rest = found.groups()
        arg = keyword(self._call, name or "", int(place) if place else None)
        starred = [other for other in self._call.args if other.star == ("*" if place else "**")]
        if arg is None and len(starred) == 1 and (name or starred[0] is self._call.args[0]):
            arg, rest = starred[0], f"[{place or self.edit.literal(name)}]{rest}"
        value = unmoved(arg.value) if arg else None
        return self.edit.source.code(value) + rest if value is not None and root_of(value) else None
