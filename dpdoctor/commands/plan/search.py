"""Chooses the few set-ups that are run, and puts those that fit in order."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from dpdoctor.analysis.headroom import TIGHT, fill_of, fullest, is_tight
from dpdoctor.codemod.syntax.source import NoPatch
from dpdoctor.commands.plan.recipes import Recipe, kind_of
from dpdoctor.record.results import Rejection, SetUp

# Steps that differ by less than this are about equally fast. The estimates are no better.
_ABOUT_EQUAL = 1.1
_MAX_RUNS = 8
_MAX_RUNS_FOR_A_GOAL = 2
# Once something fits, a further set-up is run only if all the runs together should take no longer than this.
_MAX_SECONDS = 110.0
# Of the room. The estimates leave out fragmentation.
_LIKELY_TO_FIT = 0.9
# While nothing fits, the leanest set-ups are run even if their estimates are this far over.
_WORTH_A_TRY = 1.25
# After a set-up ran out of memory, the next with the same changes must promise this much less.
_STEP_DOWN = 0.9
# The likeliest cause of a failure comes first.
_SUSPECTS = ("compile", "checkpointing", "accumulate", "fp16", "bf16")


class Estimates(Protocol):
    def fill(self, recipe: Recipe) -> float: ...
    def seconds(self, recipe: Recipe) -> float: ...
    def cost(self, recipe: Recipe) -> float: ...


@dataclass(frozen=True)
class Failed:
    """A set-up that was run, and is not offered."""

    reason: str
    is_out_of_memory: bool = False


@dataclass(frozen=True)
class Wrong:
    """The part of a set-up that computes something else."""

    part: Recipe
    reason: str
    # It is a port, and all ports are now written in another way.
    is_mended: bool = False


class Trials(Protocol):
    def effects(self, recipe: Recipe) -> list[str]: ...
    def check(self, recipe: Recipe) -> None:
        """Raise NoPatch if the set-up cannot be written."""

    def run(self, recipe: Recipe) -> SetUp | Failed: ...
    def prove(self, recipe: Recipe, set_up: SetUp) -> Wrong | None:
        """Add to the set-up's proofs, unless its values differ from the script's."""


class Search:
    def __init__(self, recipes: Iterable[Recipe], estimates: Estimates, trials: Trials) -> None:
        self._estimates, self._trials = estimates, trials
        # Those that have been neither run nor ruled out.
        self._open = sorted(recipes, key=estimates.seconds)
        self._ceilings: dict[frozenset[str], float] = {}
        self._runs, self._spent = 0, 0.0
        # The choices that would have taken too long to simulate.
        self.skipped: list[Recipe] = []
        self.fitting: dict[Recipe, SetUp] = {}
        self.ran_out: list[Recipe] = []
        self.rejected: list[Rejection] = []

    def work(self) -> None:
        """Look for the fastest set-up, the fastest that changes nothing, the first compiled, and the smallest."""
        if Recipe() in self._open:
            self._try(Recipe())
        self._find_one()
        if self.fitting:
            compiled = self.ranked()[0].kinds - {"accumulate"} | {"compile"}
            self._pursue(lambda recipe: not self._trials.effects(recipe), self._fastest)
            self._pursue(lambda recipe: recipe.kinds - {"accumulate"} == compiled, self._fastest)
            self._pursue(_is_eager, lambda recipes: self._smallest(recipes, 1.0))
        self._prove_the_best()

    def _find_one(self) -> None:
        self._pursue(_is_eager, self._fastest, _MAX_RUNS - 2 * _MAX_RUNS_FOR_A_GOAL)
        while not self.fitting and self._runs < _MAX_RUNS and (last := self.leanest()):
            if last in self.ran_out or self._estimates.fill(last) > _WORTH_A_TRY:
                break
            self._try(last)

    def _pursue(
        self,
        allows: Callable[[Recipe], bool],
        choose: Callable[[list[Recipe]], Recipe | None],
        most: int = _MAX_RUNS_FOR_A_GOAL,
    ) -> None:
        end = min(self._runs + most, _MAX_RUNS)
        while self._runs < end:
            settled = [recipe for recipe, found in self.fitting.items() if not is_tight(found.run)]
            recipe = choose(sorted(filter(allows, [*settled, *self._open]), key=self._estimates.seconds))
            if recipe and recipe not in settled and not self._can_afford(recipe):
                self.skipped += [recipe] * (recipe not in self.skipped)
                affordable = filter(allows, [*settled, *filter(self._can_afford, self._open)])
                recipe = choose(sorted(affordable, key=self._estimates.seconds))
            if recipe is None or recipe in settled:
                return
            if self._can_be_written(recipe) and (found := self._try(recipe)) and not is_tight(found.run):
                return

    def _can_afford(self, recipe: Recipe) -> bool:
        # One other set-up is worth the wait, if it costs no more than the first did.
        most = max(_MAX_SECONDS - self._spent, self._spent if self._runs == 1 else 0.0)
        return not self.fitting or self._estimates.cost(recipe) <= most

    def _may_fit(self, recipe: Recipe, fill: float = _LIKELY_TO_FIT) -> bool:
        ceiling = min(fill, self._ceilings.get(recipe.kinds - {"accumulate"}, 1.0))
        return recipe in self.fitting or self._estimates.fill(recipe) <= ceiling

    def _fastest(self, recipes: list[Recipe]) -> Recipe | None:
        """Return the smallest among the fastest that may fit. Few timelines are replayed, since the order is given."""
        if (first := next(filter(self._may_fit, recipes), None)) is None:
            return None
        slowest = _ABOUT_EQUAL**0.5 * self._estimates.seconds(first)
        alike = [recipe for recipe in recipes[recipes.index(first) :] if self._estimates.seconds(recipe) <= slowest]
        return self._smallest(alike)

    def _smallest(self, recipes: list[Recipe], fill: float = _LIKELY_TO_FIT) -> Recipe | None:
        by_size = sorted(recipes, key=lambda recipe: recipe.size)
        return next((recipe for recipe in by_size if self._may_fit(recipe, fill)), None)

    def leanest(self) -> Recipe | None:
        """Return the set-up that can be written and should need the least memory. The compiler is not counted on."""
        while True:
            pool = filter(_is_eager, (*self._open, *self.ran_out))
            # More micro-batches never need more.
            last = {(recipe.base, recipe.kinds): recipe for recipe in sorted(pool, key=lambda r: r.micro_batches)}
            recipe = min(last.values(), key=lambda r: (round(self._estimates.fill(r), 2), r.size), default=None)
            if recipe is None or self._can_be_written(recipe):
                return recipe

    def _can_be_written(self, recipe: Recipe) -> bool:
        """If it cannot, rule out the smallest part of it that cannot be written either."""
        if (reason := self._refusal(recipe)) is None:
            return True
        parts = [Recipe(recipe.fixes), Recipe(port=recipe.port), recipe.base]
        parts += [dataclasses.replace(recipe, changes=(change,)) for change in recipe.changes]
        part, reason = next(((part, why) for part in parts if (why := self._refusal(part))), (recipe, reason))
        self._rule_out(part, reason, dataclasses.replace(part, fixes=(), port=None) if part.changes else part)
        return False

    def _refusal(self, recipe: Recipe) -> str | None:
        try:
            self._trials.check(recipe)
        except NoPatch as refusal:
            return str(refusal)
        return None

    def _try(self, recipe: Recipe) -> SetUp | None:
        self._open.remove(recipe)
        # The script as it stands has been run already.
        if recipe != Recipe():
            self._runs, self._spent = self._runs + 1, self._spent + self._estimates.cost(recipe)
        outcome = self._trials.run(recipe)
        if isinstance(outcome, SetUp):
            self.fitting[recipe] = outcome
            if is_tight(outcome.run):
                self._step_down(recipe, TIGHT / fill_of(fullest(outcome.run)))
            return outcome
        if outcome.is_out_of_memory:
            self.ran_out.append(recipe)
            if recipe != Recipe():
                self._step_down(recipe, _STEP_DOWN)
                self.rejected.append(Rejection(recipe.title, outcome.reason))
        else:
            self._rule_out(self._suspect_in(recipe), outcome.reason, recipe)
        return None

    def _step_down(self, recipe: Recipe, factor: float) -> None:
        key = recipe.kinds - {"accumulate"}
        self._ceilings[key] = min(self._ceilings.get(key, 1.0), factor * self._estimates.fill(recipe))

    def _suspect_in(self, recipe: Recipe) -> Recipe:
        """Return the part that is likeliest to have broken the script, among those that no good run had."""
        good = [*self.fitting]
        known = {kind for other in good if other.base == recipe.base for kind in other.kinds}
        new = [change for change in recipe.changes if kind_of(change) not in known]
        if new and (recipe.port != "fsdp2" or any(other.base == recipe.base for other in good)):
            return dataclasses.replace(recipe, changes=(min(new, key=lambda c: _SUSPECTS.index(kind_of(c))),))
        return recipe if any(other.base == recipe.base for other in good) else recipe.base

    def _rule_out(self, part: Recipe, reason: str, named: Recipe) -> None:
        self._open = [recipe for recipe in self._open if not _holds(recipe, part)]
        self.ran_out = [recipe for recipe in self.ran_out if not _holds(recipe, part)]
        self.fitting = {recipe: found for recipe, found in self.fitting.items() if not _holds(recipe, part)}
        if all(found.reason != reason for found in self.rejected):
            self.rejected.append(Rejection(named.title, reason))

    def _prove_the_best(self) -> None:
        """Compare values for the set-up that --write applies. If they differ, search on without the wrong part."""
        while self.fitting:
            best = self.ranked()[0]
            if (wrong := self._trials.prove(best, self.fitting[best])) is None:
                return
            if wrong.is_mended:
                self._open += [recipe for recipe in self.fitting if recipe.port]
                self.fitting = {recipe: found for recipe, found in self.fitting.items() if not recipe.port}
            else:
                self._rule_out(wrong.part, wrong.reason, wrong.part)
            self._runs = min(self._runs, _MAX_RUNS - _MAX_RUNS_FOR_A_GOAL)
            self._find_one()

    def ranked(self) -> list[Recipe]:
        """Return what fits, the best first. Among those of about equal speed, exact and small changes come first."""
        left, order = dict(self.fitting), []
        while left:
            roomy = {recipe: found for recipe, found in left.items() if not is_tight(found.run)} or left
            seconds = {recipe: found.step_seconds or 0.0 for recipe, found in roomy.items()}
            alike = [recipe for recipe in roomy if seconds[recipe] <= _ABOUT_EQUAL * min(seconds.values())]
            order.append(min(alike, key=lambda recipe: (len(left[recipe].effects), recipe.size, seconds[recipe])))
            del left[order[-1]]
        return order


def _is_eager(recipe: Recipe) -> bool:
    return "compile" not in recipe.kinds


def _holds(recipe: Recipe, part: Recipe) -> bool:
    """Return whether ruling out the part rules out the recipe."""
    if not part.changes:
        port = "ddp" if part.port == "ddp" and recipe.port == "zero" else recipe.port
        return part.fixes in ((), recipe.fixes) and part.port in (None, port) and part != Recipe()
    return recipe.base == part.base and part.kinds <= recipe.kinds and part.micro_batches <= recipe.micro_batches
