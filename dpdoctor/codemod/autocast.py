"""Makes DataParallel's replicas compute in the type that the caller's autocast asks for."""

from __future__ import annotations

from collections.abc import Sequence

import libcst as cst

from dpdoctor.codemod.syntax.editing import Edit

SUBCLASS_NAME = "AutocastDataParallel"
_SUBCLASS = '''\
class {name}({base}):
    """Hands the caller's autocast type to the replicas' threads, which would take float16."""

    def parallel_apply(self, replicas, inputs, kwargs):
        dtype, enabled = {torch}.get_autocast_dtype({cuda}), {torch}.is_autocast_enabled()
        replicas = [{torch}.autocast({cuda}, dtype, enabled)(replica) for replica in replicas]
        return super().parallel_apply(replicas, inputs, kwargs)
'''


def hand_on_dtype(edit: Edit, constructions: Sequence[cst.Call]) -> None:
    """Have these calls, which are in the order of the text, build a subclass of their wrapper."""
    names: dict[str, str] = {}
    for call in constructions:
        if (base := edit.source.code(call.func)) not in names:
            names[base] = edit.name(SUBCLASS_NAME)
            code = _SUBCLASS.format(name=names[base], base=base, torch=edit.library("torch"), cuda=edit.literal("cuda"))
            edit.define(cst.parse_statement(code), call)
        edit.replace(call.func, names[base])
