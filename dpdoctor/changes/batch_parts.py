"""Says which variables hold the batch, and how each result of a micro-batch joins the others."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

import libcst as cst

from dpdoctor.changes.segments import Backward, Segment, is_bound, variables_in
from dpdoctor.changes.statements import value_of
from dpdoctor.changes.training import training_calls
from dpdoctor.codemod.base import Case
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.origins import origins
from dpdoctor.codemod.syntax.source import Loop, NoPatch, Source, expressions_in, last_name, root_of, walk
from dpdoctor.record.proof import ValueInfo
from dpdoctor.record.trace import Call

_MAPPINGS = ("dict", "OrderedDict", "BatchEncoding", "BatchFeature")
_SEQUENCES = ("list", "tuple")
_BATCH_SIZE = re.compile(r"(.*_)?(batch_?size|bsz?|batch)", re.IGNORECASE)


@dataclass
class BatchParts:
    rows: int
    # The variables that are split, each with the name of its class.
    inputs: dict[str, str] = field(default_factory=dict)
    # Those of them that later code needs whole again.
    restored: list[str] = field(default_factory=list)
    # The results that later code reads: those with a row for each sample, and the losses.
    by_row: list[str] = field(default_factory=list)
    scalars: dict[str, ValueInfo] = field(default_factory=dict)

    def count_of_rows(self) -> str:
        name, kind = min(self.inputs.items(), key=lambda item: item[1] != "Tensor")
        inner = f"next(iter({name}.values()))" if kind in _MAPPINGS else f"{name}[0]" if kind in _SEQUENCES else name
        return f"len({inner})"

    def part_of(self, name: str, whole: str, rows: str) -> str:
        """Return the code that takes some rows of an input."""
        kind = self.inputs[name]
        if kind in _MAPPINGS:
            parts = f"{{key: value[{rows}] for key, value in {whole}.items()}}"
            return parts if kind == "dict" else f"type({whole})({parts})"
        return f"[value[{rows}] for value in {whole}]" if kind in _SEQUENCES else f"{whole}[{rows}]"


def rows_of_the_run(case: Case) -> int:
    """Return the rows of the largest batch that a model was trained on."""
    shapes = [
        (call.inputs[0].shape if call.inputs else None) if isinstance(call, Call) else call.shape
        for call in training_calls(case.run)
    ]
    # A model may be called with keywords only, whose shapes are not recorded.
    fetched = (span.batch for trace in case.run.processes for span in trace.spans if span.stage == "training")
    known = list(filter(None, shapes)) or [batch[0] for batch in fetched if batch]
    return max((shape.sizes[0] for shape in known if shape.sizes), default=0)


def batch_parts(case: Case, backward: Backward, segment: Segment, backward_stays: bool) -> BatchParts:
    source, nodes = backward.source, [*segment.repeated, backward.loss]
    parts = BatchParts(rows_of_the_run(case))
    _check_first_dimension(case, parts.rows)
    names = [name for node in nodes for name in variables_in(source, node)]
    first = {name.value: name for name in reversed(names)}
    free = [name for name in names if first[name.value] is name and not is_bound(source, name)]
    stores = {name.value: name for name in names if source.is_stored(name)}
    for name in free:
        mentions = [other for other in names if other.value == name.value]
        if kind := _kind_of_input(case, source, mentions, parts.rows):
            parts.inputs[name.value] = kind
        elif name.value in stores:
            raise NoPatch(f"{source.where(stores[name.value])} carries {name.value} from one batch to the next.")
    if not parts.inputs:
        raise NoPatch(f"No variable holds the batch that {source.where(segment.forwards[0])} gives the model.")
    _check_other_references(case, source, nodes, parts, set(stores))
    inside = [*segment.repeated, *([] if backward_stays else [backward.statement])]
    for value in stores:
        bindings = (name for name in names if name.value == value and source.is_stored(name))
        readers = [reader for binding in bindings for reader in flow.readers(source, binding)]
        later = [r for r in readers if not source.is_deleted(r) and not any(source.holds(s, r) for s in inside)]
        if later:
            _add_result(case, source, parts, stores[value], later)
    end = source.lines(nodes[0])[0]
    for name in (first[value] for value in parts.inputs if value not in parts.by_row):
        others = [other for other in source.mentions(name) if not any(source.holds(s, other) for s in inside)]
        if not _is_new_each_step(source, name) or any(source.lines(other)[0] >= end for other in others):
            parts.restored.append(name.value)
    return parts


def _check_first_dimension(case: Case, rows: int) -> None:
    traces = case.run.processes
    sizes = {loader.batch_size for trace in traces for loader in trace.loaders if loader.batch_size}
    shapes = [call.shape.sizes for call in training_calls(case.run) if not isinstance(call, Call) and call.shape]
    is_second = rows not in sizes and any(sizes.intersection(shape[1:2]) for shape in shapes)
    if is_second or any(wrapper.dim for trace in traces for wrapper in trace.wrappers):
        raise NoPatch("The samples do not lie along the batch's first dimension.")


def _is_new_each_step(source: Source, name: cst.Name) -> bool:
    loop = next((outer for outer in source.around_in_body(name) if isinstance(outer, Loop)), None)
    scope = loop or source.body_of(name)
    stores = (other for other in source.mentions(name) if source.is_stored(other))
    return any(
        source.holds(scope, store) and source.start(store) < source.start(source.statement_of(name)) for store in stores
    )


def _kind_of_input(case: Case, source: Source, mentions: list[cst.Name], rows: int) -> str | None:
    """Return the name of a variable's class if it holds the batch. Raise NoPatch if it may, and cannot be split."""
    name = mentions[0]
    info = next(filter(None, map(case.seen, mentions)), None)
    is_new, where = _is_new_each_step(source, name), f"{name.value} at {source.where(name)}"
    if info is None:
        if is_new:
            raise NoPatch(f"The run did not show whether {where} is a part of the batch.")
        return None
    if info.shape is not None:
        sizes = info.shape.sizes
        if info.requires_grad and is_new and info.short_name != "Parameter":
            raise NoPatch(f"{where} has a graph from before the forward pass.")
        if sizes[:1] == (rows,):
            # Class weights may be as many as the samples.
            is_setting = isinstance(arg := source.parent(name), cst.Arg) and "weight" in last_name(arg.keyword or arg)
            return "Tensor" if is_new or not (is_setting or "weight" in name.value) else None
        if is_new and sizes and (rows in sizes or sizes[0] % rows == 0):
            raise NoPatch(f"{where} does not have one row for each of the {rows} samples.")
    elif info.kind == "other" and is_new and info.short_name in (*_MAPPINGS, *_SEQUENCES):
        return info.short_name
    elif info.kind == "plain" and _is_a_size(case, source, name):
        raise NoPatch(f"{where} is the size of the whole batch.")
    return None


def _is_a_size(case: Case, source: Source, name: cst.Name) -> bool:
    made = (other.code(origin) for other, origin in origins(case.sources, source, name))
    return bool(_BATCH_SIZE.fullmatch(name.value)) or any(
        re.search(r"size\(0\)|(shape|size\(\))\[0\]", c) for c in made
    )


def _check_other_references(
    case: Case, source: Source, nodes: list[cst.CSTNode], parts: BatchParts, local: set[str]
) -> None:
    """Refuse a part of the batch, or its size, that is held in an attribute or in an object which is not split."""
    for node in (node for outer in nodes for node in expressions_in(outer)):
        root, info = root_of(node), case.seen(node)
        if root is None or root is node or info is None or root.value in local or root.value in parts.inputs:
            continue
        has_rows = info.shape is not None and info.shape.sizes[:1] == (parts.rows,) and info.short_name != "Parameter"
        if has_rows or (info.kind == "plain" and _BATCH_SIZE.fullmatch(last_name(node))):
            raise NoPatch(
                f"{source.code(node)} at {source.where(node)} belongs to the whole batch, and is no variable."
            )


def _add_result(case: Case, source: Source, parts: BatchParts, store: cst.Name, readers: list[cst.Name]) -> None:
    value = value_of(source, store)
    info = next(filter(None, map(case.seen, [*([value] if value else []), *readers])), None)
    sizes = info.shape.sizes if info and info.shape else None
    if sizes is not None and sizes[:1] == (parts.rows,):
        parts.by_row.append(store.value)
    elif info is not None and sizes == () and info.requires_grad:
        parts.scalars[store.value] = info
    elif (
        info is None
        or info.kind != "plain"
        or value is None
        or any(walk(value, cst.Call))
        or "shape" in source.code(value)
    ):
        raise NoPatch(f"{source.where(readers[0])} reads {store.value}, which cannot be joined from micro-batches.")
