"""Says how much each micro-batch's loss must count for the sum to be the whole batch's."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

import libcst as cst

from dpdoctor.changes.across_samples import check_per_sample
from dpdoctor.changes.batch_parts import BatchParts
from dpdoctor.changes.segments import Backward, Segment, variables_in
from dpdoctor.changes.statements import value_of
from dpdoctor.changes.training import is_model, is_torch_loss, strategy_of, training_calls
from dpdoctor.codemod.base import Case
from dpdoctor.codemod.reductions import DEFAULT_IGNORED, without_targets
from dpdoctor.codemod.syntax.editing import Edit
from dpdoctor.codemod.syntax.origins import origins
from dpdoctor.codemod.syntax.source import NoPatch, Source, keyword, last_name, walk
from dpdoctor.record.proof import Reduction
from dpdoctor.record.trace import Call

_ROWS = re.compile(r"len\(\w+\)|\w+\.size\(0\)|\w+\.shape\[0\]")
_CLASSIFICATION = {"CrossEntropyLoss", "NLLLoss", "cross_entropy", "nll_loss"}


@dataclass(frozen=True)
class Weighting:
    # By the micro-batch's rows, by its targets that are not ignored, or not at all.
    kind: Literal["mean", "targets", "sum"]
    # The code of the number of those targets.
    count: str = ""


def weighting_of(
    case: Case, edit: Edit, backward: Backward, segment: Segment, parts: BatchParts, count: int
) -> Weighting:
    """Raise NoPatch unless one weighting is exact for the loss, and for each of its terms that is logged."""
    source, where = backward.source, backward.source.where(segment.forwards[0])
    calls = [call for node in (*segment.repeated, backward.loss) for call in walk(node, cst.Call)]
    check_per_sample(case, source, [*segment.repeated, backward.loss], parts.rows)
    terms = _terms(case, backward, segment, calls)
    terms += [term for info in parts.scalars.values() for term in info.reductions.get("", [Reduction("other")])]
    if inner := _terms_in_replicas(case, calls):
        gpus = max(len(call.devices) for call in training_calls(case.run) if isinstance(call, Call))
        if strategy_of(case) == "dp" and parts.rows % (count * gpus):
            raise NoPatch(f"Each GPU averages its own chunk, and {parts.rows} rows make no {count * gpus} equal ones.")
        # The script's own mean is over the replicas.
        terms = inner if len(terms) == 1 + len(parts.scalars) and terms[0].kind == "mean" else [*terms, *inner]
    if _is_only_smoothed(case, source, calls, terms):
        terms = [Reduction("targets", DEFAULT_IGNORED)]
    kinds = {_plain_kind(case, source, calls, term) for term in terms}
    if kinds == {"mean"} or kinds == {"sum"}:
        return Weighting("mean" if "mean" in kinds else "sum")
    ignored = {term.ignored_target for term in terms}
    can_count = kinds == {"targets"} and len(ignored) == 1 and not (inner and strategy_of(case) == "dp")
    if can_count and (targets := _targets(case, edit, segment, calls, parts)):
        return Weighting("targets", f"({targets} != {ignored.pop()}).sum()")
    if "targets" in kinds:
        raise NoPatch(
            f"The loss of {where} is a mean over the targets that it does not ignore, which cannot be counted."
        )
    raise NoPatch(
        f"The loss of {where} is no plain mean or sum over the samples. It may compare them, or weigh classes."
    )


def _terms(case: Case, backward: Backward, segment: Segment, calls: list[cst.Call]) -> list[Reduction]:
    """Return the loss's terms. Its last value in this branch counts, since another branch may have run first."""
    source, loss = backward.source, backward.loss
    stores = [n for s in segment.repeated for n in variables_in(source, s) if source.is_stored(n)]
    values = [value_of(source, name) for name in stores if isinstance(loss, cst.Name) and name.value == loss.value]
    candidates = [*filter(None, values[-1:]), loss]
    info = next((info for info in map(case.seen, candidates) if info and info.reductions), None)
    return list(info.reductions.get("", [Reduction("other")])) if info else [Reduction("other")]


def _terms_in_replicas(case: Case, calls: list[cst.Call]) -> list[Reduction]:
    """Return the terms of the losses that DataParallel's replicas return, one number for each GPU."""
    gathered = {
        output.path
        for call in training_calls(case.run)
        if isinstance(call, Call)
        for output in call.outputs
        if output.requires_grad and output.shape.sizes == (len(call.devices),) and set(output.chunks.values()) == {1}
    }
    if not gathered:
        return []
    infos = [info for call in calls if is_model(case, call.func) and (info := case.seen(call))]
    found = [terms for info in infos for path, terms in info.reductions.items() if path in gathered]
    return [term for terms in found for term in terms] or [Reduction("other")]


def _is_only_smoothed(case: Case, source: Source, calls: list[cst.Call], terms: list[Reduction]) -> bool:
    """Return whether the loss is CrossEntropyLoss with label smoothing, whose graph divides by a count on the GPU."""
    losses = [call for call in calls if is_torch_loss(case, source, call)]
    if len(losses) != 1 or [term.kind for term in terms[:2]] != ["targets", "other"] or len(set(map(repr, terms))) > 2:
        return False
    is_function = last_name(losses[0]) == "cross_entropy"
    made = [losses[0]] if is_function else [origin for _, origin in origins(case.sources, source, losses[0].func)]
    is_alone = isinstance(source.parent(losses[0]), cst.Assign) and terms[0].ignored_target == DEFAULT_IGNORED
    return is_alone and any(isinstance(call, cst.Call) and keyword(call, "label_smoothing") for call in made)


def _plain_kind(case: Case, source: Source, calls: list[cst.Call], term: Reduction) -> str:
    if term.kind != "scaled-sum":
        return without_targets(case, term).kind
    # The graph does not show whether a sum's factor is the batch's size, so the text must, for every sum.
    sums = [call for call in calls if _is_a_whole_sum(case, call)]
    return "mean" if sums and all(_is_divided_by_rows(source, call) for call in sums) else "other"


def _is_a_whole_sum(case: Case, call: cst.Call) -> bool:
    info = case.seen(call)
    kinds = (
        {term.kind for term in info.reductions.get("", ())} if info and info.shape and not info.shape.sizes else set()
    )
    return not kinds.isdisjoint({"sum", "scaled-sum"})


def _is_divided_by_rows(source: Source, call: cst.Call) -> bool:
    divisions = (
        outer
        for outer in source.around_in_body(call)
        if isinstance(outer, cst.BinaryOperation) and isinstance(outer.operator, cst.Divide)
    )
    divisors = [source.code(found.right) for found in divisions if source.holds(found.left, call)]
    return "batchmean" in source.code(call) or sum(bool(_ROWS.fullmatch(code)) for code in divisors) == 1


def _targets(case: Case, edit: Edit, segment: Segment, calls: list[cst.Call], parts: BatchParts) -> str | None:
    """Return the code of the targets, if it needs only the batch as it is before the forward pass."""
    source = edit.source
    changed = {n.value for s in segment.repeated for n in variables_in(source, s) if source.is_stored(n)}
    codes = set()
    for call in calls:
        info = case.seen(call.func)
        if info is not None and info.short_name in _CLASSIFICATION and (target := keyword(call, "target", 1)):
            if not changed.isdisjoint(name.value for name in variables_in(source, target.value)):
                return None
            codes.add(source.code(target.value))
        elif is_model(case, call.func) and (labels := _labels_of_transformers(case, edit, call)):
            codes.add(labels)
    return codes.pop() if len(codes) == 1 else None


def _labels_of_transformers(case: Case, edit: Edit, call: cst.Call) -> str | None:
    kinds = [calls[0].kind for calls in case.module_calls if calls[0].kind.startswith("transformers.")]
    if len(kinds) != 1:
        return None
    given, table = keyword(call, "labels"), next((arg for arg in call.args if arg.star == "**"), None)
    if given is None and table is None:
        return None
    code = edit.source.code((given or table).value) + ("" if given else f"[{edit.literal('labels')}]")  # type: ignore[union-attr]
    # A causal model predicts each label from the token before it.
    return f"{code}[:, 1:]" if kinds[0].endswith(("ForCausalLM", "LMHeadModel")) else code
