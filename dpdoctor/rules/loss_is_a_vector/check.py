"""The wrapper returns one loss for each GPU, where the script needs a scalar."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from dpdoctor.analysis.batch import as_sum
from dpdoctor.analysis.fix_text import at, with_example
from dpdoctor.record.basics import Site
from dpdoctor.record.trace import Trace
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.dp.inspected import inspected_passes

_EXAMPLE = """\
losses = model(inputs, targets).flatten()
chunks = inputs.chunk(len(model.device_ids), model.dim)
sizes = losses.new_tensor([chunk.size(model.dim) for chunk in chunks])
loss = (losses * sizes).sum() / sizes.sum()"""


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for inspected in sorted(inspected_passes(evidence.run), key=lambda inspected: -inspected.record.call):
        record, error = inspected.record, inspected.trace.error
        if error is None or record.replicas < 2 or _rejected_size(inspected.trace, error.message) != record.replicas:
            continue
        if any(all(shape and math.prod(shape.sizes) == 1 for shape in output.shapes) for output in record.results):
            site = Site(error.file, error.line) if error.file and error.line else record.site
            message = (
                f"Each of the {record.replicas} replicas returns its own loss, for {as_sum(inspected.chunks) or 'its'} "
                f"samples, and gather makes a vector of {record.replicas}. This line needs a scalar."
            )
            prose = (
                f"Reduce the losses that the call{at(record.site)} returns. Add up losses that are sums. Weight "
                f"means by the chunks' sizes: `.mean()` is right only while the chunks are equal."
            )
            yield Diagnosis("error", site, message, with_example(prose, _EXAMPLE))


def _rejected_size(trace: Trace, message: str) -> int | None:
    """Return the number of elements in the tensor that `backward()` or `item()` rejected."""
    root = trace.observations.backward_root
    if "only for scalar outputs" in message and root is not None:
        return math.prod(root.sizes)
    converted = re.search(r"a Tensor with (\d+) elements cannot be converted to Scalar", message)
    return int(converted[1]) if converted else None


RULE = Rule("loss-is-a-vector", "correctness", check)
