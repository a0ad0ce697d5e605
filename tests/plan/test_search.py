"""The search's choices, with made-up estimates and runs."""

import itertools
import math
from types import SimpleNamespace

from dpdoctor.changes.catalog import Accumulation, Bf16, Checkpointing, Compile
from dpdoctor.codemod.syntax.source import NoPatch
from dpdoctor.commands.plan.recipes import Recipe
from dpdoctor.commands.plan.search import Failed, Search, Wrong
from dpdoctor.record.results import SetUp
from dpdoctor.record.run import Device

GROUPS = [[Bf16()], [Accumulation(2), Accumulation(4), Accumulation(8)], [Checkpointing()], [Compile()]]
RECIPES = [
    Recipe((), port, tuple(filter(None, chosen)))
    for port in (None, "ddp", "zero")
    for chosen in itertools.product(*([None, *group] for group in GROUPS))
]
MEMORY = {"bf16": 0.5, "checkpointing": 0.4, "accumulate-2": 1 / 2, "accumulate-4": 1 / 4, "accumulate-8": 1 / 8}
TIME = {"bf16": 0.5, "checkpointing": 1.3, "ddp": 0.8, "zero": 1.02, "compile": 0.95}


class World:
    """A script whose activations take `activations` GPUs' worth of memory, beside `fixed`."""

    def __init__(self, activations, fixed=0.2, time=TIME, error=1.0, refused=(), broken=(), wrong=(), seconds=10):
        vars(self).update(activations=activations, fixed=fixed, time=time, error=error, refused=refused)
        self.broken, self.wrong, self.seconds_a_run, self.runs, self.proved = broken, list(wrong), seconds, [], []
        self.search = Search(RECIPES, self, self)
        self.search.work()
        self.titles = [recipe.title for recipe in self.search.ranked()]

    def fill(self, recipe):
        return self.fixed + self.activations * math.prod(MEMORY.get(name, 1) for name in recipe.names)

    def seconds(self, recipe):
        return math.prod(self.time.get(name, 1) for name in recipe.names) * 1.01**recipe.micro_batches

    def cost(self, recipe):
        return self.seconds_a_run

    def effects(self, recipe):
        return [name for name in recipe.names if name in ("bf16", "compile")]

    def check(self, recipe):
        for name in set(self.refused) & {*recipe.names, *recipe.kinds}:
            raise NoPatch(f"No {name}.")

    def run(self, recipe):
        self.runs += [recipe.title] * bool(recipe.names)
        if set(self.broken) & set(recipe.names):
            return Failed("It crashed.")
        if (fill := self.error * self.fill(recipe)) > 1:
            return Failed("It ran out of memory.", is_out_of_memory=True)
        run = SimpleNamespace(devices=[Device(0, "", "", 1000, round(1000 * fill), 0)])
        return SetUp(recipe.names, "", [], run, recipe.title, self.seconds(recipe), self.effects(recipe))

    def prove(self, recipe, set_up):
        self.proved.append(recipe.title)
        return self.wrong.pop() if self.wrong else None


def test_it_offers_the_fastest_the_exact_and_the_smallest_after_a_handful_of_runs():
    world = World(1.2)
    # The compiler gains under a tenth, so the smaller change comes before it.
    assert world.titles == ["ddp + bf16", "ddp + bf16 + compile", "bf16", "ddp + accumulate-2"]
    assert len(world.runs) == 4 and world.proved == ["ddp + bf16"]


def test_the_unchanged_script_wins_among_equals():
    assert World(0.3, time={"bf16": 0.96, "ddp": 0.96}).titles[0] == "as it stands"


def test_an_exact_change_comes_before_one_that_is_a_little_faster():
    assert World(1.2, time={"bf16": 0.94, "checkpointing": 1.3}).titles[:2] == ["accumulate-2", "bf16"]


def test_estimates_that_are_too_low_cost_runs_and_never_give_a_wrong_answer():
    world = World(1.2, error=1.6)
    assert world.titles[0] == "ddp + bf16 + accumulate-2" and len(world.runs) <= 8
    assert all(world.error * world.fill(recipe) <= 1 for recipe in world.search.fitting)


def test_a_set_up_that_barely_fits_comes_last():
    titles = World(1.2, error=1.23).titles
    assert titles[0] == "ddp + bf16 + accumulate-2" and titles.index("ddp + bf16") > titles.index(titles[0])


def test_a_refused_change_is_named_once_and_never_run():
    world = World(1.2, refused=["ddp", "bf16"])
    assert world.titles[0] == "accumulate-2"
    assert {(found.title, found.reason) for found in world.search.rejected} >= {("bf16", "No bf16.")}
    assert len(world.search.rejected) == 2 and not any("ddp" in title or "bf16" in title for title in world.runs)


def test_a_change_that_crashes_is_given_up():
    world = World(1.2, broken=["bf16"])
    assert world.titles[0] == "ddp + accumulate-2" and not any("bf16" in title for title in world.titles)


def test_a_port_that_computes_something_else_takes_zero_with_it():
    world = World(1.2, wrong=[Wrong(Recipe(port="ddp"), "It differs.")])
    assert world.titles[0] == world.proved[-1] == "bf16" and not any("ddp" in title for title in world.titles)


def test_a_port_that_is_written_anew_is_run_and_proved_anew():
    world = World(1.2, wrong=[Wrong(Recipe(port="ddp"), "It differs.", is_mended=True)])
    assert world.proved == ["ddp + bf16"] * 2 and world.runs.count("ddp + bf16") == 2


def test_slow_runs_end_the_search_early_and_are_named():
    world = World(1.2, seconds=100)
    assert world.runs == ["ddp + bf16", "ddp + accumulate-2"]
    assert [recipe.title for recipe in world.search.skipped] == ["ddp + bf16 + compile", "bf16"]


def test_where_nothing_can_fit_nothing_is_run():
    world = World(1.0, fixed=2.0, refused=["checkpointing"])
    assert world.titles == world.runs == []
    assert world.search.leanest().title == "bf16 + accumulate-8"
