"""The replicas return something that DataParallel cannot gather."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.fix_text import at, comment, with_example
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.dp.inspected import InspectedPass, inspected_passes
from dpdoctor.strategies.dp.record import ReplicaOutput
from dpdoctor.strategies.dp.split_faults import (
    non_batch_split,
    too_few_samples,
)
from dpdoctor.units import format_shape

_NUMBER_EXAMPLE = """\
def forward(self, inputs):
    ...
    return outputs, torch.tensor([count], device=inputs.device)
# In the training loop:
outputs, counts = model(inputs)
count = counts.sum().item()"""
_CPU_EXAMPLE = """\
def forward(self, inputs):
    ...
    return torch.as_tensor(outputs, device=inputs.device)"""
_OBJECT_EXAMPLE = """\
def forward(self, inputs):
    ...
    return vars(outputs)
# In the training loop:
outputs = Outputs(**model(inputs))"""
_PADDING_EXAMPLE = """\
outputs, _ = torch.nn.utils.rnn.pad_packed_sequence(
    packed, batch_first=True, total_length=inputs.size(1))"""


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for inspected in inspected_passes(evidence.run):
        crashed = inspected.crash is not None and inspected.crash.phase == "gather"
        if too_few_samples(inspected) or non_batch_split(inspected):
            continue
        # A string does not fail, so it is blamed last.
        for output in sorted(inspected.record.results, key=lambda output: output.types[0] == "str"):
            fault = _describe(inspected, output) if crashed or output.types[0] == "str" else None
            if fault is not None:
                yield Diagnosis("error", inspected.record.site, *fault)


def _describe(inspected: InspectedPass, output: ReplicaOutput) -> tuple[str, str] | None:
    """Return the message and the fix, if this output cannot be gathered."""
    kind, subject = output.types[0], f"`output{output.path}`" if output.path else "The output"
    start = f"In {inspected.forward_name},"
    if len(set(output.types)) > 1 or output.lengths:
        forms = ", ".join(map(str, output.lengths or output.types))
        return (
            f"{subject} differs from one replica to the next, in {'length' if output.lengths else 'type'}: {forms}.",
            comment(f"{start} return the same structure on every GPU. Stack a list of samples into one tensor."),
        )
    if kind == "Tensor":
        return _describe_tensor(inspected, output, subject, start)
    if kind == "str":
        return (
            f"{subject} is a string. Gather takes it for a sequence, and returns '<map object at 0x...>' in its place.",
            comment(f"{start} leave it out of the output. Add it after the call{at(inspected.record.site)}."),
        )
    if kind in ("bool", "ndarray") or kind.startswith(("float", "int")):
        return (
            f"{subject} is of type {kind} in each of the {len(output.types)} replicas, and gather needs tensors.",
            with_example(
                f"{start} return it as a tensor on the replica's GPU.",
                _CPU_EXAMPLE if kind == "ndarray" else _NUMBER_EXAMPLE,
            ),
        )
    return (
        f"{subject} is of type {kind}. Gather can rebuild only tuples, named tuples, lists and dicts.",
        with_example(
            f"{start} return its fields as a dict. Rebuild the {kind} after the call{at(inspected.record.site)}.",
            _OBJECT_EXAMPLE,
        ),
    )


def _describe_tensor(
    inspected: InspectedPass, output: ReplicaOutput, subject: str, start: str
) -> tuple[str, str] | None:
    dim, shapes = inspected.record.dim, [shape.sizes for shape in output.shapes if shape]
    if output.on_host:
        return (
            f"{subject} ({format_shape(shapes[0])}) is on the CPU, and gather needs tensors on a GPU.",
            with_example(f"{start} return it on the replica's GPU.", _CPU_EXAMPLE),
        )
    if len({(*sizes[:dim], *sizes[dim + 1 :]) for sizes in shapes}) == 1:
        return None
    listed = ", ".join(map(format_shape, shapes))
    message = f"{subject} has the shapes {listed} in the replicas, and only dimension {dim} may differ."
    if dim == 0 and [sizes[1:2] for sizes in shapes] == [(rows,) for rows in inspected.chunks]:
        return message, comment(
            f"{start} put its batch first with `.transpose(0, 1)`. Transpose it back after the call."
        )
    return message, with_example(
        f"{start} pad it to the same size on every GPU, such as the input's.", _PADDING_EXAMPLE
    )


RULE = Rule("output-not-gatherable", "correctness", check)
