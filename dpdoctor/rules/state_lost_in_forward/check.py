"""What a replica stores on `self` is thrown away with the replica."""

from __future__ import annotations

import re
from collections.abc import Iterator

from dpdoctor.analysis.fix_text import at, with_example
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.dp.inspected import inspected_passes
from dpdoctor.strategies.dp.record import LostState, ReplicaObservations

_RETURN_FEATURES = """\
def forward(self, inputs):
    ...
    return outputs, features
# In the training loop:
outputs, features = model(inputs)
"""
_PENALTY_EXAMPLE = _RETURN_FEATURES + "penalty = features.abs().mean()"
_AVERAGE_EXAMPLE = _RETURN_FEATURES + "model.module.average = model.module.average.lerp(features.detach().mean(0), 0.1)"
_COUNTER_EXAMPLE = """\
outputs = model(inputs)
model.module.steps += 1"""
_STATE_EXAMPLE = """\
def forward(self, inputs, state):
    ...
    return outputs, state
# In the training loop:
outputs, state = model(inputs, state)"""


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for inspected in inspected_passes(evidence.run):
        for lost in inspected.trace.observations.of(ReplicaObservations).lost_state:
            if lost.wrapper != inspected.record.wrapper:
                continue
            reader = f"the script reads that{at(lost.read_at)}" if lost.read_at else "every pass starts again from it"
            message = (
                f"Each of the {inspected.record.replicas} replicas sets its own `{lost.path}` to {lost.new}, and is "
                f"then thrown away. The original's is still {lost.old}, and {reader}."
            )
            yield Diagnosis("error", lost.site or lost.read_at, message, _fix(lost))


def _fix(lost: LostState) -> str:
    start = f"Take out the assignment to `{lost.path}`{at(lost.site)}."
    if re.match(r"-?\d", lost.new):
        prose = f"{start} Update it in the training loop. If it depends on the batch, return that part as a tensor."
        return with_example(prose, _COUNTER_EXAMPLE)
    returned = f"{start} Return the values that it is computed from, and compute it in the training loop."
    if lost.is_buffer or (lost.read_at is None and lost.old == lost.new and "tensor" in lost.old):
        prose = f"{returned} An in-place update of a buffer would be kept too, but sees only the first GPU's samples."
        return with_example(prose, _AVERAGE_EXAMPLE)
    if lost.read_at is None:
        prose = f"{start} Let forward take it and return it, with its batch first, and keep it in the training loop."
        return with_example(prose, _STATE_EXAMPLE)
    return with_example(returned, _PENALTY_EXAMPLE)


RULE = Rule("state-lost-in-forward", "correctness", check)
