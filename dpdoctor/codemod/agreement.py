"""Says whether two runs computed the same, within rounding."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dpdoctor.record.proof import Digest, Values

# Relative differences. A sum in another order moves a float32 gradient by about 1e-6, and a half-precision one by
# about the type's own step. A wrong weighting of the chunks moves it by tenths.
_TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 4e-2}
# A gradient that is zero but for rounding, such as a bias's before BatchNorm, is judged beside the largest.
_NOISE_FLOOR = 1e-2


@dataclass(frozen=True)
class Agreement:
    # The largest relative difference.
    difference: float = 0.0
    # What differs by more than rounding.
    mismatch: str | None = None


def has_substance(processes: Sequence[Values]) -> bool:
    """Return whether any gradient shows something.

    Two runs that compute only zeros or NaNs agree, and prove nothing.
    """
    gradients = [digest for values in processes for found in values.gradients for digest in found.values()]
    outputs = [digest for values in processes for digest in values.outputs]
    return any(any(digest.sketch) and not digest.not_finite for digest in gradients or outputs)


def compare(
    old: Sequence[Values], new: Sequence[Values], outputs_too: bool, same_gpus: bool, on_cpu: bool = False
) -> Agreement:
    if len(old) != len(new):
        return Agreement(math.inf, "the number of processes differs")
    worst = Agreement()
    for first, second in zip(old, new, strict=True):
        tolerance = max(_TOLERANCES[first.precision], _TOLERANCES[second.precision])
        if on_cpu and same_gpus and first.precision == second.precision == "float32":
            # The same kernels on the same chunks, and no atomic additions.
            tolerance /= 10
        for label, difference in _differences(first, second, outputs_too, same_gpus):
            if difference > tolerance:
                return Agreement(difference, f"{label} differs" + f" by {difference:.1%}" * math.isfinite(difference))
            worst = Agreement(max(worst.difference, difference))
    return worst


def _differences(old: Values, new: Values, outputs_too: bool, same_gpus: bool) -> Iterator[tuple[str, float]]:
    if len(old.gradients) != len(new.gradients):
        yield "the number of backward passes", math.inf
    yield from _in_turn("losses", old.losses, new.losses, same_gpus)
    for first, second in zip(old.gradients, new.gradients, strict=False):
        floor = _NOISE_FLOOR * max((math.hypot(*digest.sketch) for digest in first.values()), default=0.0)
        for place in sorted(first.keys() | second.keys()):
            # A wrapper gives zeros to the parameters that one GPU leaves without a gradient.
            one, other = first.get(place), second.get(place)
            known = one or other
            assert known is not None
            zeros = Digest(known.label, known.shape, [0.0] * len(known.sketch))
            yield known.label, _distance(one or zeros, other or zeros, floor)
    yield from _in_turn("values read", old.reads, new.reads, same_gpus)
    if outputs_too:
        yield from _in_turn("outputs", old.outputs, new.outputs, same_gpus)


def _in_turn(what: str, old: list[Digest], new: list[Digest], same_gpus: bool) -> Iterator[tuple[str, float]]:
    if len(old) != len(new):
        yield f"the number of {what}", math.inf
    for one, other in zip(old, new, strict=False):
        # Where a script keeps one number a GPU, one GPU has nothing to set beside them.
        if same_gpus or math.prod(one.shape.sizes) == math.prod(other.shape.sizes):
            if what == "outputs" and one.shape.dtype != other.shape.dtype:
                yield f"the type of {one.label}", math.inf
            yield one.label, _distance(one, other, 0.0)


def _distance(one: Digest, other: Digest, floor: float) -> float:
    if len(one.sketch) != len(other.sketch) or bool(one.not_finite) != bool(other.not_finite):
        return math.inf
    # After an overflow a scaler skips the step, whichever values overflowed.
    gap = 0.0 if one.not_finite else math.dist(one.sketch, other.sketch)
    return gap and gap / max(math.hypot(*one.sketch), math.hypot(*other.sketch), floor)
