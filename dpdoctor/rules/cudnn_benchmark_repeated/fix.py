"""Turns `cudnn.benchmark` off, where possible only for the runs in which the wrapper starts threads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import libcst as cst

from dpdoctor.codemod.arguments import settings_calls
from dpdoctor.codemod.base import Case, Patch, no_doubts
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.editing import Edit, Edits, operand
from dpdoctor.codemod.syntax.source import NoPatch, Source, expressions_in, keyword, last_name, root_of, walk
from dpdoctor.codemod.wrapping import construction

_WHY = "# DataParallel's threads would tune again in every step."
_WHERE_SPLIT = "cudnn.benchmark is off where the wrapper uses several GPUs, and otherwise as it was."
# A test made of these asks only what GPUs there are.
_ABOUT_GPUS = {"torch", "cuda", "is_available", "device_count", "device", "type", "use_cuda", "n_gpu", "self", "args"}


class _Switch(NamedTuple):
    """A value that the script gives the flag."""

    source: Source
    value: cst.BaseExpression


def patches(case: Case) -> Iterator[Patch]:
    switches = [switch for switch in _switches(case) if last_name(switch.value) not in ("False", "None")]
    built = construction(case, case.site)
    edits = Edits()
    summary = _WHERE_SPLIT
    conditions = [built and _splits_nothing(case, edits[switch.source], switch, *built) for switch in switches]
    if switches and all(conditions):
        for (source, value), condition in zip(switches, conditions, strict=True):
            code = str(condition)
            if last_name(value) != "True":
                code = f"{operand(source, value)} and {f'({code})' if ' or ' in code else code}"
            _set(edits[source], value, code)
    elif built and (name := _name_of(*built)) and all(_comes_before(switch, *built) for switch in switches):
        source, call = built
        edits = Edits()
        flag = f"{edits[source].library('torch.backends.cudnn')}.benchmark"
        switch_off = cst.parse_statement(f"if len({name}.device_ids) > 1:\n    {_WHY}\n    {flag} = False")
        edits[source].insert_after(source.statement_of(call), switch_off)
    elif switches:
        summary = "cudnn.benchmark is off, also in a run without the wrapper."
        edits = Edits()
        for source, value in switches:
            _set(edits[source], value, "False")
    else:
        raise NoPatch("No line of the script turns cudnn.benchmark on, so a library does.")
    changes = edits.result()
    uncompared = "the flag only chooses among cuDNN's algorithms, and none of those runs in a simulation"
    yield Patch(summary, changes, doubts=no_doubts, uncompared=uncompared * (case.run.backend == "simulated"))


def _switches(case: Case) -> Iterator[_Switch]:
    calls = settings_calls(case.sources, "lightning")
    for source in case.sources:
        for target in source.attributes:
            if target.attr.value == "benchmark" and source.is_stored(target) and _is_cudnn(source, target.value):
                statement = source.statement_of(target)
                values = (node for node in expressions_in(statement) if flow.partner(source, node) is target)
                yield _Switch(source, next(values, None) or _chained_value(source, target))
        for call in source.calls:
            match call:
                case cst.Call(
                    func=cst.Name(value="setattr"),
                    args=[owner, cst.Arg(value=cst.SimpleString(raw_value="benchmark")), given],
                ) if _is_cudnn(source, owner.value):
                    yield _Switch(source, given.value)
                case cst.Call(func=cst.Attribute(value=module, attr=cst.Name(value="flags"))):
                    calls += [(source, call)] * _is_cudnn(source, module)
    for source, call in calls:
        if argument := keyword(call, "benchmark", 1 if last_name(call) == "flags" else None):
            yield _Switch(source, argument.value)


def _is_cudnn(source: Source, node: cst.CSTNode) -> bool:
    return last_name(node) == "cudnn" or source.imported_name(node) == "torch.backends.cudnn"


def _chained_value(source: Source, target: cst.Attribute) -> cst.BaseExpression:
    """Return the value of `a = cudnn.benchmark = value`."""
    statement = source.parent(source.parent(target))
    if not isinstance(statement, cst.Assign) or root_of(statement.value) is None:
        raise NoPatch(f"{source.where(target)} sets cudnn.benchmark together with other values.")
    source.own_line(statement)
    return statement.value


def _set(edit: Edit, value: cst.BaseExpression, code: str) -> None:
    source = edit.source
    statement, parent = source.statement_of(value), source.parent(value)
    if isinstance(parent, cst.Assign) and len(parent.targets) > 1:
        # The other targets keep the value.
        flag = next(each.target for each in parent.targets if last_name(each.target) == "benchmark")
        others = [each for each in parent.targets if each.target is not flag]
        edit.replace(parent, parent.with_changes(targets=others))
        edit.insert_after(statement, cst.parse_statement(f"{source.code(flag)} = {code}  {_WHY}"))
        return
    edit.replace(value, code)
    if isinstance(statement, cst.SimpleStatementLine):
        why = cst.EmptyLine(comment=cst.Comment(_WHY))
        edit.replace(statement, lambda line: line.with_changes(leading_lines=[*line.leading_lines, why]))


def _splits_nothing(case: Case, edit: Edit, switch: _Switch, home: Source, wrapper: cst.Call) -> str | None:
    """Return the code of a test that holds, at the switch, where no wrapper will start threads."""
    source, value = switch
    is_after = (
        source is home and source.body_of(value) is home.body_of(wrapper) and not _comes_before(switch, home, wrapper)
    )
    words = {last_name(node) for other in case.sources for node in (*other.attributes, *other.variables)}
    # Asked too early, torch counts GPUs that the script is about to hide.
    hides_gpus = not is_after and any(b"CUDA_VISIBLE_DEVICES" in other.content for other in case.sources)
    choices = [outer for outer in home.around(wrapper) if isinstance(outer, cst.If | cst.IfExp)]
    tests = [choice.test for choice in choices if source is not home or not home.holds(choice.body, value)]
    is_chosen = any(name.value not in {*_ABOUT_GPUS, "__name__"} for test in tests for name in walk(test, cst.Name))
    if not (hides_gpus or is_chosen or keyword(wrapper, "device_ids", 1) or "init_process_group" in words):
        return f"{edit.library('torch')}.cuda.device_count() < 2"
    name = _name_of(home, wrapper)
    # The name must be bound on every path, as it is where the wrapper takes its module's place.
    is_bound = not tests or any(found.value == name for arg in wrapper.args[:1] for found in walk(arg, cst.Name))
    if is_after and name and name.isidentifier() and is_bound:
        return f"not isinstance({name}, {home.code(wrapper.func)}) or len({name}.device_ids) < 2"
    return None


def _name_of(source: Source, wrapper: cst.Call) -> str | None:
    """Return the code of what the wrapper is assigned to, by a statement of its own."""
    node: cst.CSTNode = wrapper
    while last_name(source.parent(node)) in ("cuda", "to"):
        node = source.parent(source.parent(node))
    target, statement = flow.partner(source, node), source.statement_of(wrapper)
    is_own = isinstance(statement, cst.SimpleStatementLine) and len(statement.body) == 1
    return source.code(target) if target is not None and root_of(target) and is_own else None


def _comes_before(switch: _Switch, home: Source, wrapper: cst.Call) -> bool:
    source, value = switch
    body = source.body_of(value)
    if source is home and body in (home.module, home.body_of(wrapper)):
        return source.start(value) < home.start(wrapper)
    return body is source.module
