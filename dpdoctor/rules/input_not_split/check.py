"""Part of the batch is not split, so every replica receives all of it."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.batch import as_sum
from dpdoctor.analysis.fix_text import at, with_example
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.dp.inspected import InspectedPass, inspected_passes
from dpdoctor.strategies.dp.split_faults import (
    UnsplitInput,
    unsplit_input,
)
from dpdoctor.units import format_shape

_NUMBERS_EXAMPLE = "outputs = model(inputs, torch.as_tensor(lengths))"
_TENSORS_EXAMPLE = "outputs = model(torch.stack(samples))"
_INDICES_EXAMPLE = """\
def forward(self, inputs, names, indices):
    names = [names[index] for index in indices.tolist()]
    ...
# In the training loop:
outputs = model(inputs, names, torch.arange(len(names)))"""
_ARRAY_EXAMPLE = "outputs = model(torch.as_tensor(inputs))"
_MAPPING_EXAMPLE = "outputs = model(dict(batch))"
_OBJECT_EXAMPLE = """\
def forward(self, fields):
    batch = Batch(**fields)
    ...
# In the training loop:
outputs = model(vars(batch))"""


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for inspected in inspected_passes(evidence.run):
        found = unsplit_input(inspected)
        if found is not None:
            name = inspected.argument_name(found.argument.path)
            describe = _list_message if found.member is None else _object_message
            yield Diagnosis(
                "error", inspected.record.site, describe(inspected, found, name), _fix(inspected, found, name)
            )


def _list_message(inspected: InspectedPass, found: UnsplitInput, name: str) -> str:
    argument, replicas, chunks = found.argument, inspected.record.replicas, inspected.chunks
    start = (
        f"The argument `{name}` is a {argument.type} of {argument.length}, and all {replicas} replicas get all of it."
    )
    if argument.read_from_start:
        return (
            f"{start} The batch is split {as_sum(chunks)}, and each replica reads the {argument.type} from its start, "
            f"so {sum(chunks[1:])} of the {argument.length} samples are paired with another sample's entry."
        )
    if inspected.crash:
        return f"{start} The batch is split {as_sum(chunks)}, so the two no longer match, and the replica fails."
    return f"{start} Each returns {argument.length} rows, so the output has {replicas * (argument.length or 0)}."


def _object_message(inspected: InspectedPass, found: UnsplitInput, name: str) -> str:
    shape = format_shape(found.shape.sizes if found.shape else ())
    outcome = "It is not moved either, and a replica fails on it." if inspected.crash else "Each computes all of it."
    return (
        f"The argument `{name}` is of type {found.argument.type}, which DataParallel does not split, so all "
        f"{inspected.record.replicas} replicas get the whole of `{name}{found.member}` ({shape}). {outcome}"
    )


def _fix(inspected: InspectedPass, found: UnsplitInput, name: str) -> str:
    start, item_type = f"In the call{at(inspected.record.site)}, pass `{name}`", found.argument.item_type
    if found.member == "" or item_type in ("int", "float", "bool"):
        example = _NUMBERS_EXAMPLE if item_type else _ARRAY_EXAMPLE
        return with_example(f"{start} as a tensor, which is split with the batch.", example)
    if item_type == "Tensor":
        return with_example(f"{start} as one tensor. Pad the entries first if their shapes differ.", _TENSORS_EXAMPLE)
    if found.member is None:
        prose = f"{start} with a tensor of its indices, and let {inspected.forward_name} select its own entries."
        return with_example(prose, _INDICES_EXAMPLE)
    if found.member.startswith("["):
        return with_example(f"{start} as a plain dict, whose tensors are split.", _MAPPING_EXAMPLE)
    prose = f"{start} as a plain dict of its fields, and rebuild the {found.argument.type} in {inspected.forward_name}."
    return with_example(prose, _OBJECT_EXAMPLE)


RULE = Rule("input-not-split", "correctness", check)
