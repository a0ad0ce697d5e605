"""The replicas return something that cannot be joined."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.advice.pass_code import PassCode
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.dp.inspected import InspectedPass, inspected_passes
from dpdoctor.strategies.dp.record import ReplicaOutput
from dpdoctor.strategies.dp.split_faults import non_batch_split, too_few_samples
from dpdoctor.units import format_shape


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for each in inspected_passes(evidence.run):
        crashed = each.crash is not None and each.crash.phase == "gather"
        if too_few_samples(each) or non_batch_split(each):
            continue
        # A string does not fail, so it is blamed last.
        for result in sorted(each.record.results, key=lambda result: result.types[0] == "str"):
            fault = _fault(each, result) if crashed or result.types[0] == "str" else None
            if fault is not None:
                yield Diagnosis("error", each.record.site, *fault)


def _fault(each: InspectedPass, result: ReplicaOutput) -> tuple[str, str] | None:
    """The message and the cure."""
    name, kind, tensor = f"output{result.path}", result.types[0], PassCode(each).first_input
    subject = f"`{name}`" if result.path else "The output"
    inside = f"# In {each.module_type}.forward"
    if len(set(result.types)) > 1 or result.lengths:
        forms = ", ".join(map(str, result.lengths or result.types))
        return (
            f"{subject} differs from one replica to the next, in {'length' if result.lengths else 'type'}: {forms}.",
            f"{inside}, return the same form on every GPU, with one row a sample:\nreturn torch.stack(rows)",
        )
    if kind == "Tensor":
        return _tensor_fault(each, result, subject, inside)
    if kind == "str":
        return (
            f"{subject} is a string. Gather takes it for a sequence, and returns '<map object at 0x...>' in its place.",
            f"{inside}, leave it out of what is returned, and set it in the training loop:\n{name} = ...",
        )
    if kind in ("int", "float", "bool", "ndarray") or kind.startswith(("float", "int")):
        value = "value" if kind == "ndarray" else "[value]"
        return (
            f"{subject} is of type {kind} in each of the {len(result.types)} replicas, and only tensors can be joined.",
            f"{inside}, return it as a tensor, and add the replicas' values up outside:\n"
            f"torch.as_tensor({value}, device={tensor}.device)",
        )
    return (
        f"{subject} is of type {kind}. Gather can rebuild only tuples, named tuples, lists and dicts.",
        f"{inside}, return its fields:\nreturn vars(output)\n"
        f"# In the training loop:\noutput = {kind}(**{PassCode(each).called})",
    )


def _tensor_fault(each: InspectedPass, result: ReplicaOutput, subject: str, inside: str) -> tuple[str, str] | None:
    tensor, dim = PassCode(each).first_input, each.record.dim
    shapes = [shape.sizes for shape in result.shapes if shape]
    if result.on_host:
        return (
            f"{subject} ({format_shape(shapes[0])}) is on the host, and only tensors on a GPU can be joined.",
            f"{inside}, return it on the replica's GPU:\nvalue.to({tensor}.device)",
        )
    if len({(*sizes[:dim], *sizes[dim + 1 :]) for sizes in shapes}) == 1:
        return None
    listed = ", ".join(map(format_shape, shapes))
    message = f"{subject} has the shapes {listed} in the replicas, and only dimension {dim} may differ."
    if dim == 0 and [sizes[1:2] for sizes in shapes] == [(rows,) for rows in each.chunks]:
        return message, f"{inside}, return it with its batch first:\noutput.transpose(0, 1)"
    return message, (
        f"{inside}, pad to the length of the whole batch:\n"
        f"pad_packed_sequence(packed, batch_first={dim == 0}, total_length={tensor}.size({1 - dim}))"
    )


RULE = Rule("output-not-gatherable", "correctness", check)
