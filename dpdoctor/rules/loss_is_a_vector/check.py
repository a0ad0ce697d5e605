"""The loss comes back as one number a GPU."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from dpdoctor.analysis.advice.pass_code import PassCode
from dpdoctor.analysis.advice.statements import source_at
from dpdoctor.analysis.batch import as_sum
from dpdoctor.record.basics import Site
from dpdoctor.record.trace import Trace
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.dp.inspected import InspectedPass, inspected_passes


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for each in sorted(inspected_passes(evidence.run), key=lambda each: -each.record.call):
        error, replicas = each.trace.error, each.record.replicas
        if error is None or replicas < 2 or _numbers_refused(each.trace, error.message) != replicas:
            continue
        if any(all(shape and math.prod(shape.sizes) == 1 for shape in result.shapes) for result in each.record.results):
            site = Site(error.file, error.line) if error.file and error.line else each.record.site
            message = (
                f"Each of the {replicas} replicas returns its own loss, for {as_sum(each.chunks) or 'its'} samples, "
                f"and gather makes a vector of {replicas}. This line needs a single number."
            )
            yield Diagnosis("error", site, message, _fix(each, site))


def _numbers_refused(trace: Trace, message: str) -> int | None:
    root = trace.observations.backward_root
    if "only for scalar outputs" in message and root is not None:
        return math.prod(root.sizes)
    converted = re.search(r"a Tensor with (\d+) elements cannot be converted to Scalar", message)
    return int(converted[1]) if converted else None


def _fix(each: InspectedPass, site: Site | None) -> str:
    code, source = PassCode(each), source_at(each.run, site) or ""
    named = re.search(r"([\w.]+)\)?\.(backward|item)\(", source)
    loss = named[1] if named and not named[1].startswith(".") else "loss"
    if len(set(each.chunks)) > 1 and each.batch is not None:
        rows = f"{code.name(each.batch.path)}.chunk(len({code.wrapper}.device_ids), {each.record.dim})"
        return (
            "# The chunks differ, so weight each loss by its rows.\n"
            f"rows = {loss}.new_tensor([chunk.size({each.record.dim}) for chunk in {rows}])\n"
            f"{loss} = ({loss} * rows).sum() / rows.sum()"
        )
    if code.call is not None and f"{code.called}.backward(" in source:
        return source.replace(f"{code.called}.backward(", f"{code.called}.mean().backward(")
    return f"# Before this line:\n{loss} = {loss}.mean()"


RULE = Rule("loss-is-a-vector", "correctness", check)
