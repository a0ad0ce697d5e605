"""Starts the process group, and sends to the rank's own GPU what the script sent to a GPU by its number."""

from __future__ import annotations

import re
from functools import partial

import libcst as cst

from dpdoctor.codemod.syntax.editing import with_arguments
from dpdoctor.codemod.syntax.source import NoPatch, Source, key_of, keyword, last_name, walk
from dpdoctor.strategies.ddp.porting.script import Script, is_import, outwards

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_NUMBERED = re.compile(r"""[a-zA-Z]?(['"])cuda:(\d+|%[ds]|\{[^{}]*\})?\1""")


def start_group(script: Script) -> None:
    """Call `init` as early as can be, but after the script has chosen its GPUs."""
    code = f"{script.helper('init')}()"
    stack = list(script.along(script.facts.cuda_start))
    main, first = script.main, _first_statement(script, stack)
    choices = {statement for chain in script.facts.visibility for _, statement in script.along(chain)}
    for source, statement in stack:
        for outer in outwards(source, statement):
            for earlier in reversed(source.siblings(outer)[0]):
                if _sets_visibility(earlier) or any(
                    source.holds(earlier, found) for found in choices & _within(earlier)
                ):
                    is_at_top = source is main and source.body_of(earlier) is main.module
                    if is_at_top and main.start(earlier) < main.start(first):
                        return script.insert(main, first, code)
                    return script.insert(source, earlier, code, after=True)
    return script.insert(main, first, code)


def _within(node: cst.CSTNode) -> set[cst.BaseStatement]:
    return set() if isinstance(node, cst.FunctionDef | cst.ClassDef) else set(walk(node, cst.BaseStatement))  # type: ignore[type-abstract]


def _sets_visibility(statement: cst.CSTNode) -> bool:
    assignments = () if isinstance(statement, cst.FunctionDef | cst.ClassDef) else walk(statement, cst.AssignTarget)
    return any(key_of(found.target) == _VISIBLE for found in assignments)


def _first_statement(script: Script, stack: list[tuple[Source, cst.BaseStatement]]) -> cst.BaseStatement:
    """Return the first statement after the imports, or the first under `__main__`, unless CUDA is used sooner."""
    main = script.main
    body = main.module.body
    outermost = [found for source, found in stack if source is main and main.body_of(found) is main.module]
    used = list(outwards(main, outermost[-1]))[-1] if outermost else body[-1]
    if isinstance(used, cst.If) and "__name__" in main.code(used.test) and isinstance(used.body, cst.IndentedBlock):
        return used.body.body[0]
    above = body[: body.index(used) + 1]
    imports = [place for place, found in enumerate(above[:-1]) if is_import(found) and "torch" in main.code(found)]
    rest = above[imports[0] if imports else 0 :]
    passive = cst.FunctionDef | cst.ClassDef | cst.Try
    return next((s for s in rest if not (is_import(s) or isinstance(s, passive) or _is_docstring(s))), used)


def _is_docstring(statement: cst.CSTNode) -> bool:
    first = statement.body[0] if isinstance(statement, cst.SimpleStatementLine) else None
    return isinstance(first, cst.Expr) and isinstance(first.value, cst.SimpleString)


def use_own_gpu(script: Script) -> None:
    for source in script.sources_with(r"""['"]cuda:"""):
        texts = (*walk(source.module, cst.SimpleString), *walk(source.module, cst.FormattedString))
        for text in texts:
            if (found := _NUMBERED.fullmatch(source.code(text))) and (whole := _device_name(source, text, found[2])):
                script.change(source, whole, f"{found[1]}cuda{found[1]}")
    for source, call in script.calls("cuda"):
        if isinstance(call.func, cst.Attribute) and (device := keyword(call, "device", 0)):
            # Another tensor's device is the rank's own.
            is_own = isinstance(device.value, cst.Attribute) and last_name(device.value) == "device"
            if not (is_own and "arg" not in source.code(device.value)):
                script.change(source, call, partial(_without_argument, place=call.args.index(device)))
    for source, call in script.calls("device"):
        if source.imported_name(call.func) != "torch.device" or not call.args:
            continue
        if len(call.args) == 2:
            script.change(source, call, partial(_without_argument, place=1))
        elif not re.search(r"""['"](cuda|cpu|mps|meta)""", source.code(call)):
            # The name or the number comes from the script's settings.
            script.pass_through(source, call, "own_device")
    for source, call in script.calls("set_device"):
        if call.args and not call.args[0].star:
            current = f"{script.edit(source).library('torch')}.cuda.current_device()"
            line = source.statement_of(call)
            if isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1 and any(source.siblings(line)):
                script.edit(source).remove(line)
            else:
                script.change(source, call.args[0].value, current)
    for site in script.facts.numbered_moves:
        for source, call in script.calls_at(site):
            if last_name(call) == "to" and call.args and "dtype" not in source.code(call.args[0]):
                script.change(source, call.args[0].value, script.edit(source).literal("cuda"))


def _without_argument(call: cst.Call, place: int) -> cst.Call:
    others = [arg for number, arg in enumerate(call.args) if number != place]
    if any(arg.keyword is None for arg in others[place:]):
        return call.with_deep_changes(call.args[place], value=cst.Name("None"))
    return with_arguments(call, others)


def _device_name(source: Source, text: cst.CSTNode, number: str | None) -> cst.CSTNode | None:
    """Return the expression that makes a numbered GPU's name of this text, or None if it makes something else."""
    parent = source.parent(text)
    if isinstance(parent, cst.DictElement) and parent.key is text:
        return None
    if isinstance(text, cst.FormattedString) or (number or "").isdigit():
        return text
    if isinstance(parent, cst.BinaryOperation) and parent.left is text:
        return parent
    return source.parent(parent) if isinstance(parent, cst.Attribute) and parent.attr.value == "format" else None


def chosen_gpus(script: Script) -> list[int]:
    """Return the GPUs that the script trains on, one for each rank."""
    chosen = {tuple(wrapper.devices) for wrapper in script.facts.wrappers if len(wrapper.devices) > 1}
    if len(chosen) > 1:
        raise NoPatch("The script's wrappers use different GPUs, and a rank has only one.")
    gpus = list(chosen.pop())
    if sorted(gpus) != list(range(len(gpus))) and script.facts.visibility:
        raise NoPatch(f"The script picks GPUs by both {_VISIBLE} and device_ids. Use only the first, and try again.")
    return gpus
