"""Finds the strategies, each a folder whose `__init__.py` defines STRATEGY."""

from __future__ import annotations

import importlib
import importlib.util
import os
from types import ModuleType

from dpdoctor.strategies.base import Stage, Strategy


def _discover() -> dict[str, Strategy]:
    # Not pkgutil, which is slow to import, and this runs in every process of the script.
    folders = [
        entry.name for entry in os.scandir(os.path.dirname(__file__)) if os.path.isfile(f"{entry.path}/__init__.py")
    ]
    found = (importlib.import_module(f"{__package__}.{folder}").STRATEGY for folder in folders)
    return {strategy.name: strategy for strategy in sorted(found, key=lambda strategy: strategy.order)}


STRATEGIES = _discover()
PHASES = {phase.name: phase for strategy in STRATEGIES.values() for phase in strategy.phases}
NARROWER_ROLES = {own: common for strategy in STRATEGIES.values() for own, common in strategy.narrower_roles.items()}
# The one that speed-ups are given over.
REFERENCE = next(iter(STRATEGIES.values()))
SOURCE, TARGET = (next(s for s in STRATEGIES.values() if s.in_compare == role) for role in ("source", "target"))


def phases_of(*stages: Stage) -> tuple[str, ...]:
    """Return the names of all strategies' phases of these stages, in the order of the stages."""
    return tuple(name for stage in stages for name, phase in PHASES.items() if phase.stage == stage)


# In these a wrapper runs the model, so the module calls and backward passes there are not the script's own.
MODEL_PHASES = phases_of("model")


def modules_named(name: str) -> dict[str, ModuleType]:
    """Import the module of this name from each strategy that has one."""
    paths = {strategy: f"{__package__}.{strategy}.{name}" for strategy in STRATEGIES}
    return {
        strategy: importlib.import_module(path) for strategy, path in paths.items() if importlib.util.find_spec(path)
    }
