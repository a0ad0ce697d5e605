"""What a moved loss assumes: the checks that it makes as it runs, and the doubts about what it cannot check."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from functools import partial

import libcst as cst

from dpdoctor.codemod.base import Case
from dpdoctor.codemod.coverage import Coverage
from dpdoctor.codemod.doubts import Doubts, only_reports
from dpdoctor.codemod.moves import unmoved
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.editing import Edit
from dpdoctor.codemod.syntax.flow import Place
from dpdoctor.codemod.syntax.origins import origins
from dpdoctor.codemod.syntax.source import HarmfulFix, Source, called, expressions_in, keyword, last_name, root_of, walk
from dpdoctor.codemod.wrapping import plainness
from dpdoctor.record.proof import ValueInfo
from dpdoctor.rules.loss_on_output_device.carrying import Carrier
from dpdoctor.rules.loss_on_output_device.settings import Settings
from dpdoctor.rules.loss_on_output_device.slicing import Slice
from dpdoctor.rules.loss_on_output_device.terms import Term

# Operations along a dimension: that dimension's place after the tensor, and its default. None is all of them.
_ALONG: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys("sum mean max min amax amin std var median prod logsumexp cumsum flip".split(), (0, None)),
    **dict.fromkeys("softmax log_softmax sort argsort".split(), (0, -1)),
    **dict.fromkeys(("topk", "kthvalue"), (1, -1)),
    **dict.fromkeys(("roll", "quantile", "norm"), (1, None)),
    "normalize": (1, 1),
}
_TENSOR_METHODS = """view reshape flatten permute transpose contiguous squeeze unsqueeze size dim numel float long
    to cuda type_as view_as detach clone exp log abs pow sqrt square sigmoid clamp gather masked_fill eq ne""".split()
_RANDOM = ("rand", "dropout", "bernoulli", "normal_", "multinomial", "gumbel")


def checks(case: Case, edit: Edit, found: Slice, carrier: Carrier) -> list[str]:
    """Return the conditions on which the loss may be split, besides that on the wrapper."""
    for call in _calls_inside(found, carrier):
        info = case.seen(call.func)
        if info is not None and info.code_at is not None and info.does_more:
            raise HarmfulFix(f"The function called at {found.source.where(call)} keeps or reports something.")
    settings = _settings(case, found, carrier).values()
    found_checks = [check for each in settings for check in each.checks(edit)]
    found_checks += [*_checks_of_values(case, edit, found, carrier), *_checks_of_devices(case, found, carrier)]
    if any(_casts_the_model(found, *place) for place in _half_casts(case)):
        # A sum of losses can overflow in float16.
        weights = f"{found.source.code(called(found.call))}.parameters()"
        found_checks.append(f"all(weight.dtype != {edit.library('torch')}.half for weight in {weights})")
    return list(dict.fromkeys(found_checks))


def _settings(case: Case, found: Slice, carrier: Carrier) -> dict[cst.Call, Settings]:
    """Return them for each call of the user's code in the moved lines."""
    calls = (call for call in _calls_inside(found, carrier) if (info := case.seen(call.func)) and info.code_at)
    return {call: Settings(case, found, call) for call in calls}


def _half_casts(case: Case) -> Iterator[tuple[Source, cst.Call]]:
    return ((s, call) for s in case.sources for call in s.calls if last_name(call) == "half" and not call.args)


def _casts_the_model(found: Slice, source: Source, cast: cst.Call) -> bool:
    """Return whether it casts a module, or a tensor on its way to the model, which then needs such weights too."""
    is_statement = isinstance(source.parent(cast), cst.Expr)
    if is_statement or source is not found.source or source.body_of(cast) is not source.body_of(found.call):
        return is_statement
    target = flow.partner(source, cast)
    if not isinstance(target, cst.Name) or source.holds(cast, found.call):
        return source.holds(found.call, cast)
    reads = flow.readers(source, target)
    return all(source.holds(found.call, read) or source.holds(cast, read) for read in reads)


def _checks_of_values(case: Case, edit: Edit, found: Slice, carrier: Carrier) -> Iterator[str]:
    assert case.usage is not None
    source, dim = found.source, case.usage.wrapper.dim
    inputs = (unmoved(arg.value) for arg in found.call.args)
    batch = next((node for node in inputs if root_of(node) and (s := case.seen(node)) and carrier.is_batch(s)), None)
    for node, info in carrier.values.items():
        code = source.code(node := unmoved(node))
        if info.reduction is not None and info.name.startswith("torch."):
            kind = f"{edit.library('torch.nn')}.{info.short_name}"
            yield plainness(edit, found.call, code, kind, reduction=info.reduction)
            if info.short_name.startswith("BCE"):
                # Its weights may be one for each sample, and would not be split.
                rank = max((len(s.shape.sizes) for s in _arguments_of(case, source, node) if s.shape), default=1)
                yield f"({code}.weight is None or {code}.weight.dim() < {rank} or len({code}.weight) == 1)"
        elif root_of(node) is None or not _has_several_origins(case, source, node):
            continue
        elif info.kind == "plain":
            # A tensor would be split like a batch, or stay on the first GPU.
            yield f"not {edit.library('torch')}.is_tensor({code})"
        elif carrier.is_batch(info) and batch is not None and source.code(batch) != code:
            rows = f".shape[{dim or ''}:{dim + 1}]"
            yield f"{edit.library('torch')}.is_tensor({code}) and {code}{rows} == {source.code(batch)}{rows}"


def _arguments_of(case: Case, source: Source, function: cst.CSTNode) -> list[ValueInfo]:
    call = next((outer for outer in source.around(function) if isinstance(outer, cst.Call)), None)
    return list(filter(None, (case.seen(arg.value) for arg in call.args))) if call else []


def _has_several_origins(case: Case, source: Source, node: cst.BaseExpression) -> bool:
    stores = (n for s in case.sources for n in s.attributes if s.is_stored(n) and last_name(n) == last_name(node))
    is_set_elsewhere = isinstance(node, cst.Attribute) and any(last_name(store.value) != "self" for store in stores)
    return is_set_elsewhere or isinstance(node, cst.Subscript) or len(origins(case.sources, source, node)) > 1


def _checks_of_devices(case: Case, found: Slice, carrier: Carrier) -> Iterator[str]:
    """Yield checks that the criteria are on the first GPU.

    Class weights that come later lie on the output device, and a wrapper copies only from its first.
    """
    assert case.usage is not None
    is_chosen = any(b"output_device" in source.content for source in case.sources)
    if is_chosen or case.usage.wrapper.output_device != case.usage.source_device:
        source_device = f"{found.source.code(called(found.call))}.src_device_obj"
        for member in carrier.members:
            code, info = found.source.code(member.value), case.seen(member.value)
            if info is not None and info.kind == "module":
                yield f"all(buffer.device == {source_device} for buffer in {code}.buffers())"
            elif "register_buffer" in member.setup[0]:
                yield f"({code} is None or {code}.device == {source_device})"


def doubts(
    case: Case, found: Slice, carrier: Carrier, terms: Mapping[cst.Call, Term], coverage: Coverage
) -> Iterator[str]:
    source, judge = found.source, Doubts(case.sources, coverage)
    calls = list(_calls_inside(found, carrier))
    own = _settings(case, found, carrier)
    # The model's forward is not among them: it runs in the replicas as it did.
    callees = [place for call in own for place in coverage.callees(source, call, outside_wrapper=True)]
    moved: list[Place] = [*((source, part) for part in found.code), *dict.fromkeys(callees)]
    beneath = [(other, call) for other, function in callees for call in walk(function, cst.Call)]
    fixed: set[cst.CSTNode] = set()
    for call, settings in own.items():
        # Another call of the same code may have other settings.
        alike = (each.settled for each in own.values() if each.code_at == settings.code_at)
        if all(last_name(inner) != last_name(call) for _, inner in beneath):
            fixed |= set.intersection(*alike)
    why = "the patch has each GPU run it on its own chunk"
    for call in own:
        functions = coverage.callees(source, call, outside_wrapper=True)
        yield from judge.other_paths(functions, case.steady_entry(source, call), why, fixed)
    for part in found.code:
        missed = (node for node in coverage.missed(source, part) if carrier.is_inside(node))
        yield from judge.unrun(((source, node) for node in missed), why)
    yield from filter(None, (term.unsafe for term in terms.values()))

    checked = [call for call, settings in own.items() if settings.is_checked]
    unchecked = [(source, call) for call in calls if call not in checked and not _is_checked(case, call)]
    inner = [call for settings in own.values() for call in settings.inner_calls]
    unchecked += [(other, call) for other, call in beneath if call not in inner]
    has_modules = any(_may_reach_a_module(case, *place) for place in unchecked)
    # Nothing checks how one of torch's criteria counts its samples, where it is not taken apart.
    has_modules |= any(term.is_inferred and call not in own and _is_checked(case, call) for call, term in terms.items())
    yield from judge.other_callees(moved, unchecked, has_modules)
    for node, info in carrier.values.items():
        is_constant = info.kind == "tensor" and any(member.value is node for member in carrier.members)
        if is_constant and root_of(unmoved(node)):
            yield from judge.other_values([(source, source.module)], source, unmoved(node))
    yield from judge.other_state(callees)
    is_opaque = bool(callees) or any(term.is_inferred for term in terms.values())
    if is_opaque or any(keyword(call, "reduction") for call in calls if call not in terms):
        yield from judge.other_settings(moved, fixed, has_modules)
    for other, call in (*((source, call) for call in calls if call not in terms), *beneath):
        if _depends_on_split(case, found, other, call):
            yield f"The result of {other.where(call)} can depend on how the batch is split, though it did not here."
    yield from _sliced_batches(case, found)
    yield from _passed_lines(found, Doubts(case.sources, coverage, partial(_may_be_passed, found)))
    for other, cast in _half_casts(case):
        if not (_casts_the_model(found, other, cast) or coverage.cannot_run(other, cast)):
            yield f"A sum of losses can overflow in float16, which {other.where(cast)} can bring in."


def _may_reach_a_module(case: Case, source: Source, call: cst.Call) -> bool:
    """Return False only for torch's and Python's functions, and for the usual methods of a tensor."""
    name = source.imported_name(call.func)
    if name.startswith(("torch.", "builtins.", "math.")):
        return name == "builtins.super" or (name.startswith("torch.") and last_name(call)[0].isupper())
    if isinstance(call.func, cst.Attribute) and not name and last_name(call.func.value) != "self":
        return last_name(call) not in (*_ALONG, *_TENSOR_METHODS)
    # The calls inside a function of the user's are judged by themselves.
    made = origins(case.sources, source, call.func)
    is_imported = bool(name) and any(flow.definitions(case.sources, call))
    return not (is_imported or all(isinstance(other.parent(node), cst.FunctionDef) for other, node in made))


def _calls_inside(found: Slice, carrier: Carrier) -> Iterator[cst.Call]:
    calls = (call for part in found.code for call in walk(part, cst.Call))
    return (call for call in calls if call is not found.call and carrier.is_inside(call))


def _is_checked(case: Case, call: cst.Call) -> bool:
    """Return whether it calls one of torch's criteria, which the patch checks, or a tensor's method."""
    info = case.seen(call.func)
    owner = case.seen(call.func.value) if isinstance(call.func, cst.Attribute) else None
    is_criterion = info is not None and info.reduction is not None and info.name.startswith("torch.")
    return is_criterion or (owner is not None and owner.kind == "tensor")


def _depends_on_split(case: Case, found: Slice, source: Source, call: cst.Call) -> bool:
    """Return whether it draws random numbers or works across samples. A weight of zero hides both from the proof."""
    assert case.usage is not None
    name, info = last_name(call), case.seen(call.func)
    if name.startswith(_RANDOM) or (info is not None and info.depends_on_split):
        return True
    if source.imported_name(call.func) in ("builtins.max", "builtins.min"):
        # A choice between tensors that leaves no trace in the graph.
        return not any(source.holds(part, call) for part in found.code if source is found.source)
    if name not in _ALONG or not isinstance(call.func, cst.Attribute):
        return False
    place, default = _ALONG[name]
    is_function = bool(source.imported_name(call.func))
    given = keyword(call, "dim", place + is_function) or keyword(call, "dims") or keyword(call, "axis")
    values = case.seen(call.args[0].value if is_function and call.args else call.func.value)
    is_moved_line = source is found.source and any(source.holds(part, call) for part in found.code)
    if is_moved_line and not found.depends_on_outputs(call):
        return False
    try:
        dims = ast.literal_eval(source.code(given.value)) if given else default
    except (ValueError, SyntaxError):
        # As in `torch.max(a, b)`.
        return name not in ("max", "min") and is_moved_line
    if dims is None:
        # A function of the user's ends in such a reduction, and its graph was read.
        return is_moved_line or name not in ("sum", "mean", "norm")
    rank = len(values.shape.sizes) if values and values.shape else 1 if name in ("topk", "sort") else 0
    batch = {0} if rank == 1 else {case.usage.wrapper.dim}
    return any(dim in batch or (rank and dim + rank in batch) for dim in ([dims] if isinstance(dims, int) else dims))


def _sliced_batches(case: Case, found: Slice) -> Iterator[str]:
    assert case.usage is not None
    dim = case.usage.wrapper.dim
    for node in (node for part in found.code for node in walk(part, cst.Subscript)):
        info, index = case.seen(node.value), node.slice[dim].slice if dim < len(node.slice) else None
        is_cut = isinstance(index, cst.Slice) and any((index.lower, index.upper, index.step))
        is_cut = is_cut or (not dim and isinstance(index, cst.Index) and isinstance(index.value, cst.Integer))
        if is_cut and info is not None and info.kind == "tensor" and found.depends_on_outputs(node.value):
            yield f"{found.source.where(node)} takes part of the batch, and with the patch part of each chunk."


def _may_be_passed(found: Slice, source: Source, node: cst.CSTNode) -> bool:
    """Return whether the code does the same before the model's call as after it.

    The place of the call already allows for the variables that it sets, unless the moved code sets them too.
    """
    if only_reports(source, node):
        return True
    moved = {name.value for line in found.moved for name in walk(line, cst.Name) if found.source.is_stored(name)}
    stores = [part for part in expressions_in(node) if source.is_stored(part)]
    if any(isinstance(part, cst.Attribute | cst.Subscript) or last_name(part) in moved for part in stores):
        return False
    lines = node.body if isinstance(node, cst.SimpleStatementLine | cst.SimpleStatementSuite) else []
    if not all(isinstance(line, cst.Assign | cst.Expr) for line in lines):
        return False
    # `model.float()` changes a module, and `y.float()` is only of use in an assignment.
    casts = () if any(isinstance(line, cst.Expr) for line in lines) else _TENSOR_METHODS
    calls = (call for call in walk(node, cst.Call) if last_name(call) != "zero_grad")
    return all(isinstance(call.func, cst.Attribute) and last_name(call) in casts for call in calls)


def _passed_lines(found: Slice, judge: Doubts) -> Iterator[str]:
    """Yield the doubts about the lines between the call and the loss, which one of them moves past."""
    source, first = found.source, found.lines[0]
    last = source.statement_of(found.terms[-1])
    between = [(source, line) for line in found.lines[1 : found.lines.index(last)] if line not in found.moved]
    staying = [place for place in between if not any(source.holds(place[1], term) for term in found.terms)]
    code = judge.with_callees(staying)
    yield from judge.unrun(code, "the patch moves the loss or the model's call past it")
    for other, node in code:
        stores = [part for part in walk(node, cst.Attribute) if other.is_stored(part)]
        for store in (*stores, *walk(node, cst.Global), *walk(node, cst.Nonlocal)):
            yield f"{other.where(store)} changes a value between the model's call and its loss."
    for line in (*found.moved, *map(source.statement_of, found.terms)):
        managers = [{o for o in source.around_in_body(node) if isinstance(o, cst.With)} for node in (first, line)]
        for item in (item for block in managers[0] ^ managers[1] for item in block.items):
            if not _is_fixed(source, item.item):
                yield f"The patch moves the loss across the `with` at {source.where(item)}, whose effect can change."


def _is_fixed(source: Source, manager: cst.BaseExpression) -> bool:
    """Return whether it is a library's context manager with no arguments but constants."""
    if not isinstance(manager, cst.Call) or not source.imported_name(manager.func):
        return False
    return all(source.imported_name(arg.value) or not any(walk(arg.value, cst.Name)) for arg in manager.args)
