"""What a patch must know of a script that starts ranks."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from dpdoctor.codemod.base import Case
from dpdoctor.codemod.syntax.source import Source, last_name
from dpdoctor.record.basics import Framework
from dpdoctor.strategies.ddp.record import RankObservations


def framework_of(case: Case) -> Framework | None:
    return next(filter(None, (trace.observations.of(RankObservations).framework for trace in case.run.processes)), None)


def is_conditional(source: Source, node: cst.CSTNode) -> bool:
    """Return whether its function can run without it."""
    choices = (outer for outer in source.around_in_body(node) if isinstance(outer, cst.If | cst.IfExp | cst.Try))
    return any("__name__" not in source.code(getattr(choice, "test", cst.Name("x"))) for choice in choices)


def always_has_ranks(source: Source, node: cst.CSTNode) -> bool:
    """Return whether the process group has begun wherever the node runs. Many scripts can run as one process too."""
    return any(
        source.body_of(call) is source.body_of(node) and source.start(call) < source.start(node)
        for call in _starts(source)
    )


def _starts(source: Source) -> Iterator[cst.Call]:
    calls = (call for call in source.calls if last_name(call) == "init_process_group")
    return (call for call in calls if not is_conditional(source, call))
