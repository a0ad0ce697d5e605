"""Rewrites a script's `torch.load` so that it loads to the host."""

from __future__ import annotations

import ast

from dpdoctor.analysis.advice.statements import calls_in, statement_at
from dpdoctor.record.basics import Site
from dpdoctor.record.run import Run


def load_on_host(run: Run, site: Site) -> str:
    """The line's statement, with `map_location="cpu"`."""
    statement = statement_at(run, site)
    loads = [call for call in calls_in(statement) if ast.unparse(call.func) in ("torch.load", "load")]
    if statement is None or not loads:
        return f'# line {site.line}: have it load to the host\ntorch.load(..., map_location="cpu")'
    for call in loads:
        others = [keyword for keyword in call.keywords if keyword.arg != "map_location"]
        call.args, call.keywords = call.args[:1], [ast.keyword("map_location", ast.Constant("cpu")), *others]
    return f"# line {site.line}\n{ast.unparse(statement)}"
