"""How the chunks' losses can be joined, given the terms that each is the sum of."""

from __future__ import annotations

import re

from dpdoctor.codemod.base import Case
from dpdoctor.record.proof import Reduction
from dpdoctor.strategies.dp.record import ReplicaObservations

DEFAULT_IGNORED = -100
# The number, but not as in "CIFAR-100".
_SIGNS_OF_IGNORING = re.compile(rb"(?<!\w)-100|ignore_index|transformers")
DEPENDS_ON_DATA = (
    "The loss is not a plain mean or sum over the samples. The patch agrees on the batches that were checked, "
    "and may not on others, such as those with more padding."
)


def ways_to_join(case: Case, terms: list[Reduction]) -> list[Reduction] | None:
    """Return the ways to join the chunks' losses, the likeliest first. None if no weighting is always right."""
    kinds = {term.kind for term in terms}
    ignored = {term.ignored_target for term in terms if term.kind == "targets"}
    if kinds == {"targets"} and len(ignored) == 1:
        return [terms[0]]
    kinds = {without_targets(case, term).kind for term in terms}
    if kinds == {"scaled-sum"}:
        return [Reduction("mean"), Reduction("sum")]
    if kinds and kinds <= {"mean", "scaled-sum"}:
        return [Reduction("mean")]
    return [Reduction("sum")] if kinds and kinds <= {"sum", "scaled-sum"} else None


def without_targets(case: Case, term: Reduction) -> Reduction:
    """Return a plain mean in place of one over the targets, if none of them can be ignored."""
    is_plain = term.ignored_target == DEFAULT_IGNORED and not _may_ignore_targets(case)
    return Reduction("mean") if is_plain else term


def _may_ignore_targets(case: Case) -> bool:
    """Return whether the script, or a library of text models, may write torch's `ignore_index` into the targets."""
    seen = (
        result.ignored_target
        for trace in case.run.processes
        for p in trace.observations.of(ReplicaObservations).passes
        for result in p.results
    )
    return DEFAULT_IGNORED in seen or any(_SIGNS_OF_IGNORING.search(source.content) for source in case.sources)
