"""Keeps a rule from saying the same thing for each pass or each rank."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from dpdoctor.record.basics import Site
from dpdoctor.rules.base import Diagnosis, Evidence

Check = Callable[[Evidence], Iterable[Diagnosis]]


def once_a_line(check: Check) -> Check:
    """Keeps the first diagnosis for each line, unless a later one is an error and it is not."""

    @functools.wraps(check)
    def checked(evidence: Evidence) -> Iterable[Diagnosis]:
        first: dict[Site | None, Diagnosis] = {}
        for diagnosis in sorted(check(evidence), key=lambda found: found.severity != "error"):
            first.setdefault(diagnosis.site, diagnosis)
        return first.values()

    return checked
