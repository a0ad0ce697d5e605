"""Reads and sets the keywords of the call that configures a framework, such as `TrainingArguments(...)`."""

from __future__ import annotations

import re
from collections.abc import Sequence

import libcst as cst

from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.editing import Edit, with_keyword
from dpdoctor.codemod.syntax.source import NoPatch, Source, keyword, last_name, walk
from dpdoctor.record.basics import Framework

# By framework: the class's usual name, and the full names that it and the library's subclasses are imported by.
_CLASSES: dict[Framework, tuple[str, str]] = {
    "trainer": ("TrainingArguments", r"transformers\..*TrainingArguments|trl\..*(SFT|DPO|GRPO|KTO|Reward)Config"),
    "accelerate": ("Accelerator", r"accelerate\.(.*\.)?Accelerator"),
    "lightning": ("Trainer", r"(lightning|pytorch_lightning)\.(.*\.)?Trainer"),
    "fabric": ("Fabric", r"(lightning|lightning_fabric)\.(.*\.)?Fabric"),
}


def settings_calls(sources: Sequence[Source], framework: Framework) -> list[tuple[Source, cst.Call]]:
    """Return every call of the framework's class, or of a subclass of the user's that has no constructor."""

    def is_the_class(source: Source, node: cst.CSTNode) -> bool:
        return re.fullmatch(_CLASSES[framework][1], source.imported_name(node)) is not None

    subclasses = {
        found.name.value
        for source in sources
        for found in walk(source.module, cst.ClassDef)
        if any(is_the_class(source, base.value) for base in found.bases)
        and all(method.name.value != "__init__" for method in walk(found, cst.FunctionDef))
    }
    calls = ((source, call) for source in sources for call in source.calls)
    return [(s, call) for s, call in calls if last_name(call) in subclasses or is_the_class(s, call.func)]


def settings_call(sources: Sequence[Source], framework: Framework) -> tuple[Source, cst.Call]:
    """Return the script's one call of the framework's class. Raise NoPatch if it has none, or several."""
    calls, name = settings_calls(sources, framework), _CLASSES[framework][0]
    if not calls:
        raise NoPatch(f"The script does not call {name} itself. Give the setting where it gets its others from.")
    if len(calls) > 1:
        places = " and ".join(source.where(call) for source, call in calls)
        raise NoPatch(f"The script calls {name} more than once, at {places}.")
    return calls[0]


def set_arguments(edit: Edit, call: cst.Call, **codes: str) -> None:
    """Give each keyword this code, in its place if the call has it, and otherwise at the end. Call it once a call.

    Raise NoPatch where the call may get the same keyword from `**` or by position, which would be a TypeError.
    """
    added = {}
    for name, code in codes.items():
        if given := keyword(call, name):
            edit.replace(given.value, code)
        elif _may_be_given_unseen(edit.source, call, name):
            raise NoPatch(f"The call at {edit.source.where(call)} may get `{name}` from `**` or by position.")
        else:
            added[name] = code

    def extended(new: cst.Call) -> cst.Call:
        for name, code in added.items():
            new = with_keyword(new, name, code)
        return new

    edit.replace(call, extended)


def _may_be_given_unseen(source: Source, call: cst.Call, name: str) -> bool:
    # Only the first place is commonly used: for `output_dir`, or for the module that is wrapped.
    positional = [arg for arg in call.args if arg.keyword is None and arg.star != "**"]
    if len(positional) > 1 or any(arg.star for arg in positional):
        return True
    tables = (_keys(source, arg.value) for arg in call.args if arg.star == "**")
    return any(keys is None or name in keys for keys in tables)


def _keys(source: Source, node: cst.CSTNode) -> list[str] | None:
    """Return the keys of a dict that is written out, in place or for a variable that nothing else uses."""
    if isinstance(node, cst.Name):
        others = [name for name in source.mentions(node) if name is not node]
        statement = source.statement_of(others[0]) if len(others) == 1 else None
        match statement:
            case cst.SimpleStatementLine(body=[cst.Assign(value=value)]) if flow.partner(source, value) is others[0]:
                return _keys(source, value)
    elif isinstance(node, cst.Dict):
        keys = [getattr(element, "key", None) for element in node.elements]
        names = [key.raw_value for key in keys if isinstance(key, cst.SimpleString)]
        return names if len(names) == len(keys) else None
    elif isinstance(node, cst.Call) and source.imported_name(node.func) == "builtins.dict":
        names = [arg.keyword.value for arg in node.args if arg.keyword]
        return names if len(names) == len(node.args) else None
    return None
