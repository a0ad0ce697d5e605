"""What an op's schema says about it, in the form that the generic kernel needs."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

_MUTATES_UNDECLARED = dict.fromkeys(
    ["native_batch_norm", "batch_norm_gather_stats_with_counts"], ("running_mean", "running_var")
)
_FILLS = {"fill_", "zero_", "masked_fill_", "uniform_", "normal_", "bernoulli_", "random_", "exponential_"}
# Tagged as such, though their results' shapes are known before they run.
_NOT_DATA_DEPENDENT = {"index", "_ctc_loss", "linalg_lstsq"}
_DATA_DEPENDENT = {"nms", "equal", "unique_dim_consecutive", "_unique", "_nested_tensor_from_mask_left_aligned"}


@functools.cache
def _structured_ops() -> frozenset[str]:
    key = "CompositeExplicitAutogradNonFunctional"
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return frozenset(name.partition("::")[2].partition(".")[0] for name in names)


@dataclass(frozen=True)
class Signature:
    op: Any
    # Without namespace or overload, as in `add_`.
    name: str
    parameters: tuple[str, ...]
    defaults: tuple[Any, ...]
    positional: int
    tensor_slots: tuple[int, ...]
    # Slots that the op changes, and those among them that are `out=` arguments.
    written: tuple[int, ...]
    outs: tuple[int, ...]
    # For each return value: the slot that it is, or None if it is new.
    returns: tuple[int | None, ...]
    # C++ works out the result's shape and allocates it, then calls the `out=` form.
    structured: bool
    pointwise: bool
    random: bool
    data_dependent: bool

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Return one value for each parameter, with the defaults filled in."""
        given = len(args)
        return [*args, *map(kwargs.get, self.parameters[given:], self.defaults[given:])]

    def call(self, values: Sequence[Any]) -> Any:
        keywords = dict(zip(self.parameters[self.positional :], values[self.positional :], strict=True))
        return self.op(*values[: self.positional], **keywords)

    def named(self, values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.parameters, values, strict=True))


@functools.cache
def signature_of(op: Any) -> Signature:
    schema = op._schema
    name, arguments = schema.name.partition("::")[2], schema.arguments
    written = tuple(
        slot
        for slot, argument in enumerate(arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in _MUTATES_UNDECLARED.get(name, ())
    )
    aliases = {frozenset(a.alias_info.before_set): slot for slot, a in enumerate(arguments) if a.alias_info}
    dependent = torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags
    return Signature(
        op=op,
        name=name,
        parameters=tuple(argument.name for argument in arguments),
        defaults=tuple(_default(argument) for argument in arguments),
        positional=sum(not argument.kwarg_only for argument in arguments),
        tensor_slots=tuple(slot for slot, argument in enumerate(arguments) if "Tensor" in str(argument.type)),
        written=written,
        outs=tuple(slot for slot in written if arguments[slot].kwarg_only),
        returns=tuple(
            aliases.get(frozenset(r.alias_info.before_set)) if r.alias_info else None for r in schema.returns
        ),
        structured=name in _structured_ops(),
        pointwise=torch.Tag.pointwise in op.tags or name in _FILLS or name == "where",
        random=torch.Tag.nondeterministic_seeded in op.tags,
        data_dependent=(dependent and name not in _NOT_DATA_DEPENDENT) or name in _DATA_DEPENDENT,
    )


def _default(argument: Any) -> Any:
    value = argument.default_value if argument.has_default_value() else None
    # Schemas give enumerations as numbers.
    if isinstance(value, int) and argument.name in ("dtype", "memory_format", "layout"):
        return {"dtype": torch.int64, "memory_format": torch.contiguous_format}.get(argument.name, torch.strided)
    return value


def tensors_among(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_among(item)


def map_tensors(value: Any, change: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map_tensors(item, change) for item in value)
    return value
