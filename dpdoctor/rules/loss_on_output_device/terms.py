"""Writes each reduction as a sum and a count, so that the chunks add up to the whole batch's loss exactly."""

from __future__ import annotations

from dataclasses import dataclass, field

import libcst as cst

from dpdoctor.codemod.base import Case
from dpdoctor.codemod.reductions import DEPENDS_ON_DATA, ways_to_join, without_targets
from dpdoctor.codemod.syntax.editing import Edit, with_keyword
from dpdoctor.codemod.syntax.source import NoPatch, keyword, last_name, root_of
from dpdoctor.record.proof import ValueInfo
from dpdoctor.rules.loss_on_output_device.carrying import Carrier

_CLASSIFYING = {"cross_entropy", "nll_loss", "CrossEntropyLoss", "NLLLoss"}
_ELEMENTWISE = {
    *"mse_loss l1_loss smooth_l1_loss huber_loss kl_div poisson_nll_loss soft_margin_loss".split(),
    *"binary_cross_entropy binary_cross_entropy_with_logits".split(),
    *"MSELoss L1Loss SmoothL1Loss HuberLoss KLDivLoss PoissonNLLLoss SoftMarginLoss BCELoss BCEWithLogitsLoss".split(),
}
_OLD_ARGUMENTS = ("size_average", "reduce")
# With `weight`, these divide by its sum.
_WEIGHTED_MEANS = ("mse_loss", "l1_loss", "huber_loss")
_COUNT_TARGETS = '''\
def {name}(targets, weight=None, ignore_index=-100):
    """What a classification loss divides its sum by."""
    if targets.is_floating_point():
        return {torch}.tensor(targets.numel() // targets.size(1), device=targets.device)
    counted = targets != ignore_index
    return counted.sum() if weight is None else weight[targets[counted]].sum()
'''


@dataclass
class Term:
    """Lines for the helper's `forward`, which leave a chunk's sum, and its count if the loss is a mean."""

    # Tells its names from those of other terms.
    prefix: str
    total: str
    count: str | None = None
    lines: list[str] = field(default_factory=list)
    unsafe: str | None = None
    # It is not taken apart, so its count rests on what its graph was in this run.
    is_inferred: bool = False


class Terms:
    def __init__(self, case: Case, edit: Edit, carrier: Carrier, attempt: int) -> None:
        self._case, self._edit, self._source, self._carrier = case, edit, edit.source, carrier
        self._attempt = attempt
        self._term = Term("", "")

    def of(self, call: cst.Call, prefix: str) -> Term:
        info = self._case.seen(call.func)
        assert info is not None
        if info.varies and info.reduction is None:
            raise NoPatch(f"The loss at {self._source.where(call)} is not always the same.")
        self._term = Term(prefix, self._carrier.local(f"{prefix}loss"))
        library, _, name = info.name.rpartition(".")
        if library in ("torch.nn.functional", "torch.nn.modules.loss") and name in _CLASSIFYING | _ELEMENTWISE:
            self._torch_loss(call, info, name)
        elif name in ("mean", "sum") and info.code_at is None and library != "builtins":
            self._mean_or_sum(call, name)
        elif info.code_at is not None or info.kind == "module" or library == "torch.nn.functional":
            self._whole_function(call, info)
        else:
            raise NoPatch(f"`{last_name(call)}` at {self._source.where(call)} is not a mean or a sum over the samples.")
        return self._term

    def _code(self, node: cst.BaseExpression, bare: bool = False) -> str:
        """Return the code as a replica runs it.

        `bare` leaves out its parentheses, unless they hold its lines together.
        """
        inside = self._carrier.inside(node)
        is_bare = bare and len(self._source.lines(node)) == 1
        return self._source.code(inside.with_changes(lpar=[], rpar=[]) if is_bare else inside)

    def _named(self, node: cst.BaseExpression, *wanted: str) -> cst.BaseExpression:
        """Return a name for a value that the count needs too, so that it is evaluated once."""
        inside: cst.BaseExpression = self._carrier.inside(node)
        if root_of(inside):
            return inside
        name = self._carrier.local(*wanted)
        self._term.lines.append(f"{name} = {self._code(node, bare=True)}")
        return cst.Name(name)

    def _set(self, total: str, count: str | None, *before_count: str) -> None:
        term = self._term
        term.lines += [f"{term.total} = {total}", *before_count]
        if count is not None:
            term.count = self._carrier.local(f"{term.prefix}count")
            term.lines.append(f"{term.count} = {count}")

    def _number(self, code: str) -> str:
        return f"{self._edit.library('torch')}.tensor({code}, device={self._term.total}.device)"

    def _mean_or_sum(self, call: cst.Call, name: str) -> None:
        owner = self._case.seen(call.func.value) if isinstance(call.func, cst.Attribute) else None
        values = call.func.value if owner and owner.kind == "tensor" else call.args[0].value  # type: ignore[attr-defined]
        if name == "sum":
            self._set(self._code(call, bare=True), None)
        elif keyword(call, "dtype"):
            raise NoPatch(f"The mean at {self._source.where(call)} has a type of its own.")
        else:
            code = self._source.code(self._named(values, "losses"))
            self._set(f"{code}.sum()", self._number(f"{code}.numel()"))

    def _torch_loss(self, call: cst.Call, info: ValueInfo, name: str) -> None:
        is_object = info.kind == "module"
        reduction = info.reduction if is_object else "mean"
        if given := keyword(call, "reduction"):
            if not isinstance(given.value, cst.SimpleString):
                raise NoPatch(f"The reduction of the loss at {self._source.where(call)} is not written out.")
            reduction = given.value.raw_value
        scores, targets = keyword(call, "input", 0), keyword(call, "target", 1)
        is_plain = not any(arg.star for arg in call.args) and not any(keyword(call, old) for old in _OLD_ARGUMENTS)
        is_plain = is_plain and not (name in _WEIGHTED_MEANS and keyword(call, "weight"))
        if scores is None or targets is None or not is_plain or keyword(call, "", 3) or info.does_more:
            self._whole_function(call, info)
            return
        if reduction == "sum":
            self._set(self._code(call), None)
            return
        counted = targets if name in _CLASSIFYING else scores
        value = self._named(counted.value, *(("targets", "labels") if counted is targets else ("outputs", "scores")))
        inside: cst.Call = self._carrier.inside(call)
        arguments = [
            new.with_changes(value=value) if old is counted else new
            for old, new in zip(call.args, inside.args, strict=True)
        ]
        total = self._source.code(self._summing(call, inside.with_changes(args=arguments), is_object))
        code = self._source.code(value)
        if name in _CLASSIFYING:
            self._set(total, self._count_of_targets(code, call, is_object))
        else:
            self._set(total, self._number(f"{code}.size(0)" if reduction == "batchmean" else f"{code}.numel()"))

    def _summing(self, call: cst.Call, inside: cst.Call, is_object: bool) -> cst.Call:
        word = self._edit.literal("sum")
        if not is_object:
            return with_keyword(inside, "reduction", word)
        member = self._carrier.member_for(call.func)
        # The copy lasts for one call, and leaves the script's criterion as it is.
        member.setup = [
            f"self.{member.name} = {self._edit.library('copy.copy')}({member.name})",
            f"self.{member.name}.reduction = {word}",
        ]
        return inside

    def _count_of_targets(self, targets: str, call: cst.Call, is_object: bool) -> str:
        if is_object:
            settings = [f"{self._code(call.func)}.{name}" for name in ("weight", "ignore_index")]
        else:
            given = {"weight": keyword(call, "weight", 2), "ignore_index": keyword(call, "ignore_index")}
            settings = [f"{name}={self._code(arg.value)}" for name, arg in given.items() if arg]
        count = self._edit.helper("count_targets", _COUNT_TARGETS, call, torch=self._edit.library("torch"))
        return f"{count}({', '.join([targets, *settings])})"

    def _whole_function(self, call: cst.Call, info: ValueInfo) -> None:
        """Write a loss that is not taken apart. Its graph says what it is a mean over."""
        where, result = self._source.where(call), self._case.seen(call)
        ways = ways_to_join(self._case, result.reductions.get("", []) if result else [])
        self._term.is_inferred = True
        if ways is None:
            self._term.unsafe = DEPENDS_ON_DATA
        integers = [
            arg.value for arg in call.args if (s := self._case.seen(arg.value)) and s.shape and s.shape.dtype == "int64"
        ]
        way = ways[min(self._attempt, len(ways) - 1)] if ways else None
        if way is not None and not integers:
            way = without_targets(self._case, way)
        mean, total = self._code(call), self._term.total
        if way is not None and way.kind == "sum":
            self._set(mean, None)
            return
        if way is not None and way.kind == "targets" and integers:
            self._set(mean, f"({self._code(integers[0])} != {way.ignored_target}).sum()")
            weighed = f"{self._edit.library('torch')}.where({self._term.count} > 0, {total} * {self._term.count}, 0)"
        elif self._carrier.batch is not None and (way is None or way.kind == "mean"):
            assert self._case.usage is not None
            self._set(mean, self._number(f"{self._carrier.batch}.size({self._case.usage.wrapper.dim})"))
            weighed = f"{total} * {self._term.count}"
        else:
            raise NoPatch(f"There is no telling what the loss at {where} is a mean over.")
        self._term.lines.append(f"{total} = {weighed}")
