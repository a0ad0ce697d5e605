"""dpdoctor check"""

import os
from typing import Annotated

import typer

from dpdoctor.cli.invocation import Invocation
from dpdoctor.cli.output import Outputs, ProgressLines, print_error, show_report, write
from dpdoctor.commands.check import plan_checks
from dpdoctor.commands.config import read_settings
from dpdoctor.commands.targets import refuse_bad_model
from dpdoctor.errors import BadInput, ExitCode, most_severe
from dpdoctor.record.results import CheckResult
from dpdoctor.reports import formats, gate


def command(
    given: Invocation,
    max_imbalance: Annotated[
        str | None, typer.Option(metavar="RATIO", help="Default: 1.5. Gaps under 64 MiB never fail.")
    ] = None,
    max_peak: Annotated[str | None, typer.Option(metavar="SIZE", help="The most that any GPU may allocate.")] = None,
    fail_on: Annotated[
        str | None, typer.Option(metavar="error|warning|never", help="Findings that fail. Default: error.")
    ] = None,
    baseline: Annotated[str | None, typer.Option(metavar="RUN.json", help="An earlier run to compare with.")] = None,
    max_growth: Annotated[
        str | None, typer.Option(metavar="PERCENT", help="Over the baseline, on any GPU. Default: 5%.")
    ] = None,
    allow_guesses: Annotated[
        bool, typer.Option("--allow-guesses", help="Accept shapes that made-up values decided.")
    ] = False,
    junit: Annotated[str | None, typer.Option(metavar="FILE", help="Write JUnit XML.")] = None,
) -> None:
    """Fail a build when a GPU holds too much. Needs no GPU.

    TARGET is as for `profile`, or a saved RUN.json. With none, it checks the targets under [tool.dpdoctor] in
    pyproject.toml, where the limits can live too.
    """
    limits = {
        "max-imbalance": max_imbalance, "max-peak": max_peak, "fail-on": fail_on, "baseline": baseline,
        "max-growth": max_growth, "allow-guesses": allow_guesses or None,
    }  # fmt: skip
    # Absolute, since a project's targets run in the project's folder.
    paths = {
        name: path if path == "-" else os.path.abspath(path)
        for name, path in {**given.outputs.paths, "junit": junit}.items()
        if path
    }
    outputs = Outputs.checked([*given.request.words, *filter(None, [baseline])], **paths)
    settings = read_settings(limits, "--")
    # Even their defaults win over the project's settings, once they are typed.
    for option, name in {"--backend": "backend", "--values": "real_values"}.items():
        if option in given.typed_options:
            settings[name] = getattr(given.options, name)
    checks = plan_checks(given.request, given.options, settings, ProgressLines(), outputs.script_output)
    if len(checks) > 1 and given.outputs.paths:
        raise BadInput(
            f"--{next(iter(given.outputs.paths))} holds one run, and there are {len(checks)} targets.", "Name one."
        )

    results: list[CheckResult] = []
    for check in checks:
        results.append(check.judge())
        refuse_bad_model(results[-1].run)
        if results[-1].exit_code == ExitCode.INTERRUPTED:
            break
    with outputs.saving(lambda name: gate.junit(results) if name == "junit" else formats.text_of(results[0].run, name)):
        for result in results:
            show_report(gate.report(result), outputs.screen)
            if os.environ.get("GITHUB_ACTIONS") == "true":
                _tell_github(result, outputs)
    raise typer.Exit(most_severe(result.exit_code for result in results))


def _tell_github(result: CheckResult, outputs: Outputs) -> None:
    inside = os.path.relpath(os.getcwd(), os.environ.get("GITHUB_WORKSPACE", "."))
    write(outputs.screen, gate.github_annotations(result, "" if inside == "." else f"{inside}/"))
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(path, "a", encoding="utf-8") as summary:
                summary.write(gate.step_summary(result))
        except OSError as error:
            print_error(f"Cannot write the step summary: {error.strerror}.", "")
