"""Runs or opens each target of the CI gate, and checks it against its limits."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dpdoctor.analysis.gate import Limits, judge
from dpdoctor.commands.baseline import refuse_unlike, settings_of
from dpdoctor.commands.config import find_config
from dpdoctor.commands.profile import Progress, Runner, check_rule_names
from dpdoctor.commands.settings import Options
from dpdoctor.commands.targets import Request
from dpdoctor.errors import BadInput, DpdoctorError
from dpdoctor.launch.process import Output
from dpdoctor.record.cells import name_cells
from dpdoctor.record.files import is_run_file_name, load_run
from dpdoctor.record.results import CheckResult
from dpdoctor.record.run import Run


@dataclass(frozen=True)
class Check:
    """One target and its limits. Both have been validated before any script runs."""

    get_run: Callable[[], Run]
    limits: Limits
    baseline: Run | None

    def judge(self) -> CheckResult:
        return judge(name_cells(self.get_run()), self.limits, self.baseline)


def plan_checks(
    request: Request, options: Options, given: Mapping[str, Any], progress: Progress, output: Output
) -> list[Check]:
    """Return a check for each target. Ignored rules add up.

    The command line wins over a target's own settings, those over the project's, and all over the baseline's.
    """
    config = find_config()
    requests: list[tuple[Request, dict[str, Any]]] = [(request, {})]
    given = {**given, **({"baseline": os.path.abspath(given["baseline"])} if "baseline" in given else {})}
    if not request.words and request.model is None:
        if not config.targets:
            raise BadInput(
                "There is nothing to check.",
                "Name a script or a run file, or list targets under [tool.dpdoctor] in pyproject.toml.",
            )
        os.chdir(config.folder)
        requests = [(Request.from_words(words), own) for words, own in config.targets]
    asked = {name: value for name, value in vars(options).items() if value != getattr(Options(), name)}
    checks = []
    for one, own in requests:
        layers = [config.settings, own, asked, given]
        settings = {name: value for layer in layers for name, value in layer.items()}
        settings["ignore"] = tuple(name for layer in layers for name in layer.get("ignore", ()))
        if "max_growth" in given and "baseline" not in settings:
            raise BadInput("--max-growth needs a baseline.", "Give --baseline RUN.json.")
        if "baseline" in settings and not os.path.exists(settings["baseline"]):
            raise BadInput(
                f"There is no baseline {settings['baseline']}.", "Save one with `dpdoctor profile --json FILE`."
            )
        baseline = load_run(settings["baseline"]) if "baseline" in settings else None
        settings = {**(settings_of(baseline) if baseline else {}), **settings}
        source = _source(one, Options(**_fields(Options, settings)), baseline, progress, output)
        checks.append(Check(source, Limits(**_fields(Limits, settings)), baseline))
    return checks


def _fields(kind: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: settings[field.name] for field in dataclasses.fields(kind) if field.name in settings}


def _source(
    request: Request, options: Options, baseline: Run | None, progress: Progress, output: Output
) -> Callable[[], Run]:
    check_rule_names(options.ignore)
    if len(request.words) == 1 and is_run_file_name(request.words[0]):
        run = load_run(request.words[0])
        run.silenced += [finding for finding in run.findings if finding.rule in options.ignore]
        run.findings = [finding for finding in run.findings if finding.rule not in options.ignore]
        return lambda: run
    target = request.target(options)
    try:
        runner = Runner.prepare(target, options, progress)
    except DpdoctorError as error:
        if baseline is None or baseline.backend != "cuda" or options.backend != "cuda":
            raise
        cause = f"The baseline was measured on real GPUs, and that cannot be repeated. {error.cause}"
        raise BadInput(cause, "Check it on such GPUs, or save a baseline with --backend simulated.") from None
    if baseline is not None:
        refuse_unlike(baseline, runner, target)
    job = runner.job(target, output)
    return lambda: runner.diagnose(runner.observe(job), job)
