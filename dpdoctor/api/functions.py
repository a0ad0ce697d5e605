"""Runs a command from Python, or opens a saved run.

Bad input raises `DpdoctorError`. A script that fails is a result, with its `error` set.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from dpdoctor.api.options import CheckKeywords, Path, RunKeywords, Script, request_for, settings_from
from dpdoctor.api.result import CheckResult, ComparisonResult, FitResult, Result
from dpdoctor.commands.check import plan_checks
from dpdoctor.commands.compare import runs as comparing
from dpdoctor.commands.fit import fit as find_largest_batch
from dpdoctor.commands.interruption import unless_interrupted
from dpdoctor.commands.profile import profile_with_patches
from dpdoctor.commands.settings import Options
from dpdoctor.commands.targets import refuse_bad_model
from dpdoctor.errors import BadInput
from dpdoctor.record.files import load_run
from dpdoctor.record.run import Run
from dpdoctor.strategies.registry import modules_named

if TYPE_CHECKING:
    from typing_extensions import Unpack


def profile(script: Script, args: Sequence[object] = (), **options: Unpack[RunKeywords]) -> Result:
    """Run a script, a notebook or a command in a process of its own, as `dpdoctor profile` does."""
    settings = Options(**settings_from(options))
    run = profile_with_patches(request_for(script, args).target(settings), settings, _quiet)
    _raise_unless_usable(run)
    return Result(run)


def check(script: Script, args: Sequence[object] = (), **options: Unpack[CheckKeywords]) -> CheckResult:
    """Hold a script or a run file to limits, as `dpdoctor check` does. The result is true if it passed."""
    request = request_for(script, args)
    if not request.words and request.model is None:
        raise BadInput("There is nothing to check.", "Name a script or a run file.")
    (planned,) = plan_checks(request, Options(), settings_from(options, CheckKeywords), _quiet, "inherit")
    checked = planned.judge()
    _raise_unless_usable(checked.run)
    return CheckResult(checked)


def fit(script: Script, args: Sequence[object] = (), **options: Unpack[RunKeywords]) -> FitResult:
    """Find the largest batch that fits, as `dpdoctor fit` does. `"{batch}"` marks its place in the arguments."""
    found = find_largest_batch(request_for(script, args), Options(**settings_from(options)), _quiet)
    _raise_unless_usable(found.run)
    return FitResult(found)


def compare(
    script: Script,
    args: Sequence[object] = (),
    *,
    strategies: Collection[str] | None = None,
    batch: int | None = None,
    ddp_script: Path | None = None,
    **options: Unpack[RunKeywords],
) -> ComparisonResult:
    """Run a DataParallel script under each strategy, as `dpdoctor compare` does."""
    known = list(modules_named("compare"))
    if strategies is not None and not (strategies and set(strategies) <= set(known)):
        raise BadInput(f"strategies: {strategies!r} is not a list of strategies.", f"There are {known}.")
    if batch is not None and (not isinstance(batch, int) or batch < 1):
        raise BadInput(f"batch: {batch!r} is not a whole number of 1 or more.")
    if strategies is not None and ddp_script is not None:
        strategies = {*strategies, "ddp"}
    choices = comparing.Choices(strategies, batch, None if ddp_script is None else str(ddp_script))
    comparison = comparing.compare(request_for(script, args), Options(**settings_from(options)), choices, _quiet)
    _raise_unless_usable(*comparison.runs.values())
    return ComparisonResult(comparison)


def load(path: Path) -> Result:
    """Open a run file."""
    return Result(load_run(path))


def _quiet(progress: str) -> None:
    pass


def _raise_unless_usable(*runs: Run) -> None:
    for run in runs:
        refuse_bad_model(unless_interrupted(run))
