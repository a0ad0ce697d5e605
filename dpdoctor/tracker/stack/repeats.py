"""Finds the loop of the user's that calls one thing again and again."""

from __future__ import annotations

import ast

from dpdoctor.compat import frames
from dpdoctor.record.basics import Site
from dpdoctor.tracker.stack.source import loop_frames, loops_around
from dpdoctor.tracker.stack.variables import local_variables

# For each running loop, the innermost first: the ids of its variables' values. A `while` has none.
Iterations = dict[Site, list[int]]


def current_iterations() -> Iterations:
    found: Iterations = {}
    for frame in loop_frames():
        for loop in reversed(loops_around(frame)):
            targets = ast.walk(loop.target) if isinstance(loop, ast.For) else ()
            if site := frames.first_user_site([(frame.f_code.co_filename, loop.lineno)]):
                with local_variables(frame) as names:
                    found.setdefault(site, [id(names.get(x.id)) for x in targets if isinstance(x, ast.Name)])
    return found


def loop_that_advanced(before: Iterations, after: Iterations) -> Site | None:
    """Return the innermost loop all of whose variables changed. One over stacked cells is at the same cell again."""
    shared = (site for site in after if site in before)
    return next((site for site in shared if all(a != b for a, b in zip(before[site], after[site], strict=False))), None)
