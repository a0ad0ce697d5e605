"""How the script builds its DataParallel, and a second one around the same weights.

The script's own wrapper stays as it is, so its checkpoints keep their keys and its other calls their results.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import libcst as cst

from dpdoctor.fixes.base import Case
from dpdoctor.fixes.syntax import flow
from dpdoctor.fixes.syntax.editing import Edit, replaced
from dpdoctor.fixes.syntax.origins import origins
from dpdoctor.fixes.syntax.source import Loop, NoPatch, Source, keyword, last_name, root_of, walk
from dpdoctor.record.basics import Site

_CRITERIONS_SETTINGS = {"reduction", "ignore_index", "label_smoothing", "beta", "delta"}
_WIDEST_LINE = 100


def construction(case: Case, site: Site | None) -> tuple[Source, cst.Call] | None:
    """The call that builds a wrapper, where the script itself makes it."""
    for source in case.files.sources([site.file] if site else []):
        calls = source.calls_at(site.line if site else 0)
        return next(((source, call) for call in calls if "DataParallel" in last_name(call)), None)
    return None


def is_always_wrapped(case: Case, source: Source, call: cst.Call) -> bool:
    """Many scripts wrap only where they see several GPUs, or choose DDP by a flag. A patch must suit those runs too."""
    found = [origin for _, origin in origins(case.sources, source, call.func) if last_name(origin) != "None"]
    names = {last_name(origin) if isinstance(origin, cst.Call) else "" for origin in found}
    return bool(names) and all(name.endswith("DataParallel") and "Distributed" not in name for name in names)


@dataclass
class Member:
    """Something of the script's that the helper module keeps."""

    name: str
    value: cst.BaseExpression
    # The lines of `__init__` that keep it.
    setup: list[str]


@dataclass
class Helper:
    """A module that calls the script's own, as `self.model`, and does more in each replica."""

    # Such as "with_loss".
    suffix: str
    purpose: str
    parameters: Sequence[str]
    body: Sequence[cst.BaseStatement]
    members: list[Member] = field(default_factory=list)


def add_wrapper(case: Case, edit: Edit, call: cst.Call, helper: Helper, user: cst.BaseStatement) -> str:
    """Defines the helper and wraps it like the wrapper that `call` calls, in time for `user`. Returns its name."""
    source, sight = edit.source, case.seen(call.func)
    assert sight is not None
    always_wrapped = is_always_wrapped(case, source, call)
    if sight.does_more or (sight.varies and always_wrapped):
        raise NoPatch(
            f"The wrapper called at {source.where(call)} has hooks or methods of its own, or is not always the same."
        )
    if root_of(call.func) is None:
        raise NoPatch(f"The wrapper called at {source.where(call)} has no name.")
    nn, model = edit.library("torch.nn"), source.code(call.func)
    kind = edit.name("Model" + helper.suffix.title().replace("_", ""))
    name = edit.name(f"{last_name(call.func).strip('_') or 'model'}_{helper.suffix}")
    edit.define(_class_of(helper, kind, nn), call)

    members = [source.code(member.value) for member in helper.members]
    wrapper = f"{nn}.DataParallel" if sight.name.startswith("torch.") else f"type({model})"
    arguments = ", ".join([f"{kind}({', '.join([f'{model}.module', *members])})", *_placement(case, edit, model)])
    line = f"{name} = {wrapper}({arguments})"
    line = line if len(line) <= _WIDEST_LINE - 8 else f"{name} = {wrapper}(\n    {arguments}\n)"
    if not always_wrapped:
        line = line.replace("\n", "\n    ")
        bare = f"{name} = {kind}({', '.join([model, *members])})"
        line = f"if isinstance({model}, {nn}.DataParallel):\n    {line}\nelse:\n    {bare}"
    needed = [call.func, *(member.value for member in helper.members)]
    place = user if helper.members and _retunes_a_criterion(case) else _place_to_build(source, user, needed)
    edit.insert_before(place, _indented_as(source, cst.parse_statement(line)))
    return name


def _indented_as(source: Source, statement: cst.BaseStatement) -> cst.BaseStatement:
    """Blocks take the file's indentation by themselves; continued lines do not."""
    indent = cst.SimpleWhitespace(source.module.default_indent)
    spaces = [space.last_line for space in walk(statement, cst.ParenthesizedWhitespace) if space.last_line.value]
    indented: cst.BaseStatement = replaced(statement, dict.fromkeys(spaces, indent))
    return indented


def _class_of(helper: Helper, kind: str, nn: str) -> cst.BaseStatement:
    lines = [
        f"class {kind}({nn}.Module):",
        f'    """{helper.purpose}"""',
        "",
        f"    def __init__({', '.join(['self', 'model', *(member.name for member in helper.members)])}):",
        "        super().__init__()",
        "        self.model = model",
        *(f"        {line}" for member in helper.members for line in member.setup),
        "",
        f"    def forward({', '.join(['self', *helper.parameters])}):",
        "        pass",
    ]
    definition = cst.parse_statement("\n".join(lines))
    *_, forward = walk(definition, cst.FunctionDef)
    return definition.with_deep_changes(forward.body, body=helper.body)


def _placement(case: Case, edit: Edit, model: str) -> list[str]:
    assert case.usage is not None
    built, wrapper = construction(case, case.usage.wrapper.site), case.usage.wrapper
    arguments = [f"{model}.device_ids"]
    if wrapper.output_device != wrapper.devices[0] or (built and keyword(built[1], "output_device", 2)):
        # With no GPU, a DataParallel lacks this attribute.
        may_lack = any(last_name(call) == "is_available" for source in case.sources for call in source.calls)
        arguments.append(
            f"getattr({model}, {edit.literal('output_device')}, None)" if may_lack else f"{model}.output_device"
        )
    return [*arguments, f"dim={wrapper.dim}"] if wrapper.dim else arguments


def _retunes_a_criterion(case: Case) -> bool:
    """The helper's copy of it would not follow."""
    settings = ((s, found) for s in case.sources for found in s.attributes if last_name(found) in _CRITERIONS_SETTINGS)
    return any(source.is_stored(found) and source.code(found.value) != "self" for source, found in settings)


def _place_to_build(source: Source, user: cst.BaseStatement, needed: list[cst.BaseExpression]) -> cst.BaseStatement:
    """Above the outermost loop in which nothing that it needs can change. Else right above its use: it is cheap."""
    if not all(map(root_of, needed)):
        return user
    stores = [store for value in needed for store in flow.stores_to(source, value)]
    bodies = {source.body_of(store) for store in stores} - {source.body_of(user), source.module}
    # Any of these may be called from the loop.
    if any(not isinstance(body, cst.FunctionDef) or body.name.value != "__init__" for body in bodies):
        return user
    place = user
    for outer in source.around_in_body(user):
        if any(source.holds(outer, store) for store in stores):
            break
        place = outer if isinstance(outer, Loop) else place
    return place
