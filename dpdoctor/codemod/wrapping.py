"""How the script builds its DataParallel, and how a patch runs more code in that wrapper's replicas.

The patch's own wrapper is built for one call, from the script's as it is at that moment, and only where a check shows
that the script's is still a plain one. So nothing that the script changes or rebinds can be missed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import libcst as cst

from dpdoctor.codemod.base import Case
from dpdoctor.codemod.syntax.editing import Edit
from dpdoctor.codemod.syntax.origins import origins
from dpdoctor.codemod.syntax.source import NoPatch, Source, called, last_name, root_of, walk
from dpdoctor.record.basics import Site

_IS_PLAIN = '''\
def {name}(module, kind, **settings):
    """Whether the module is of this very class and has these settings, and nothing alters its calls."""
    if type(module) is not kind or {forward} in vars(module):
        return False
    hooks = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return not any(hooks) and all(getattr(module, name, None) == value for name, value in settings.items())
'''
_WRAP_LIKE = '''\
def {name}(wrapper, module):
    """Wraps the module for the GPUs that the wrapper uses now."""
    return {kind}(module, wrapper.device_ids, wrapper.output_device, wrapper.dim)
'''


def construction(case: Case, site: Site | None) -> tuple[Source, cst.Call] | None:
    """Return the call that builds a wrapper, where the script itself makes it."""
    for source in case.files.sources([site.file] if site else []):
        calls = source.calls_at(site.line if site else 0)
        return next(((source, call) for call in calls if "DataParallel" in last_name(call)), None)
    return None


def is_always_wrapped(case: Case, source: Source, call: cst.Call) -> bool:
    """Return whether the called model is a DataParallel on every path.

    Many scripts wrap only where they see several GPUs, or choose DDP by a flag. A patch must suit those runs too.
    """
    found = [origin for _, origin in origins(case.sources, source, called(call)) if last_name(origin) != "None"]
    names = {last_name(origin) if isinstance(origin, cst.Call) else "" for origin in found}
    return len(names) == 1 and all(name.endswith("DataParallel") and "Distributed" not in name for name in names)


@dataclass
class Member:
    """Something of the script's that the helper module is given for one call."""

    name: str
    value: cst.BaseExpression
    # The lines of `__init__` that keep it.
    setup: list[str]


@dataclass
class Helper:
    """A module that calls the script's own, as `self.model`, and does more in each replica."""

    name: str
    purpose: str
    parameters: Sequence[str]
    body: Sequence[cst.BaseStatement]
    members: list[Member] = field(default_factory=list)


def plainness(edit: Edit, user: cst.CSTNode, module: str, kind: str, **settings: Any) -> str:
    """Return the code of a check that the module is still what the proof saw."""
    check = edit.helper("is_plain", _IS_PLAIN, user, forward=edit.literal("forward"))
    return f"{check}({', '.join([module, kind, *(f'{name}={edit.literal(v)}' for name, v in settings.items())])})"


def wrapper_class(case: Case, edit: Edit, call: cst.Call) -> str:
    """Return the file's name for the class of the wrapper that `call` calls."""
    source, info = edit.source, case.seen(called(call))
    assert info is not None
    if info.name.startswith("torch."):
        return f"{edit.library('torch.nn')}.DataParallel"
    if not any(name.value == info.short_name and source.is_global(name) for name in source.variables):
        raise NoPatch(f"The wrapper at {source.where(call)} is a {info.short_name}, which that file does not import.")
    return info.short_name


def rewrapped(case: Case, edit: Edit, call: cst.Call, helper: Helper, model: str) -> tuple[str, str]:
    """Define the helper. Return the code of the check that `model` may be replaced, and of what replaces it."""
    source, info = edit.source, case.seen(called(call))
    assert info is not None and case.usage is not None
    if info.does_more:
        raise NoPatch(f"The wrapper called at {source.where(call)} has hooks or methods of its own.")
    if root_of(called(call)) is None:
        raise NoPatch(f"The wrapper called at {source.where(call)} has no name.")
    kind, name = wrapper_class(case, edit, call), edit.name(helper.name)
    edit.define(_class_of(helper, name, edit.library("torch.nn")), call)
    check = plainness(edit, call, model, kind, dim=case.usage.wrapper.dim)
    given = ", ".join([f"{model}.module", *(source.code(member.value) for member in helper.members)])
    return check, f"{edit.helper('wrap_like', _WRAP_LIKE, call, kind=kind)}({model}, {name}({given}))"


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
