"""Gathers the commands, and turns every failure into a message and an exit code."""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

import dpdoctor
from dpdoctor.cli import check, compare, fit, fix, profile, report, rules
from dpdoctor.cli.invocation import with_run_options
from dpdoctor.cli.output import complain
from dpdoctor.cli.target import TargetCommand
from dpdoctor.errors import DpdoctorError, ExitCode

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for _name, _module in {"profile": profile, "compare": compare, "fit": fit, "fix": fix, "check": check}.items():
    app.command(_name, cls=TargetCommand, options_metavar="[OPTIONS] TARGET")(with_run_options(_module.command))
app.command("report")(report.command)
app.command("rules")(rules.command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"dpdoctor {dpdoctor.__version__}")
        raise typer.Exit


@app.callback()
def _describe(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Find out which GPU holds what in an unchanged PyTorch script, and what to change.

    With real GPUs it measures. With none, it predicts on simulated ones.
    """


def main() -> None:
    try:
        app(prog_name="dpdoctor")
    except DpdoctorError as error:
        complain(error.cause, error.way_out)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(ExitCode.INTERRUPTED)
    except Exception as error:
        if os.environ.get("DPDOCTOR_DEBUG"):
            raise
        complain(f"dpdoctor itself failed: {error!r}", "Set DPDOCTOR_DEBUG=1 for a traceback to report.")
        sys.exit(ExitCode.NOT_MEASURED)
