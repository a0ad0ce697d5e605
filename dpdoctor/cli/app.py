"""Gathers the commands, and turns every failure into a message and an exit code."""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

import dpdoctor
from dpdoctor.cli import calibrate, check, compare, fit, fix, plan, profile, report, rules
from dpdoctor.cli.invocation import with_run_options
from dpdoctor.cli.output import print_error, undelivered, write
from dpdoctor.cli.target import CommandGroup, TargetCommand
from dpdoctor.commands.interruption import was_interrupted
from dpdoctor.errors import BadInput, DpdoctorError, ExitCode, is_debugging, most_severe

app = typer.Typer(
    cls=CommandGroup, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
_RUN_A_SCRIPT = {"profile": profile, "compare": compare, "fit": fit, "fix": fix, "plan": plan, "check": check}
for _name, _module in _RUN_A_SCRIPT.items():
    app.command(_name, cls=TargetCommand, options_metavar="[OPTIONS] TARGET")(with_run_options(_module.command))
app.command("calibrate")(calibrate.command)
app.command("report")(report.command)
app.command("rules")(rules.command)


def _show_version(asked: bool) -> None:
    if asked:
        write(sys.stdout, f"dpdoctor {dpdoctor.__version__}\n")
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


def run() -> ExitCode:
    code = _run_command()
    _flush()
    for error in undelivered:
        print_error(error.cause, error.way_out)
    return most_severe([code, *(error.exit_code for error in undelivered)])


def _run_command() -> ExitCode:
    try:
        _check_working_folder()
        app(prog_name="dpdoctor")
    except SystemExit as ended:
        # Typer exits with 1, which is the gate's, when its help meets a closed pipe.
        return ExitCode.DONE if isinstance(ended.__context__, BrokenPipeError) else ExitCode(int(ended.code or 0))
    except DpdoctorError as error:
        print_error(error.cause, error.way_out)
        return error.exit_code
    except Exception as error:
        if is_debugging() or was_interrupted():
            raise
        _flush()
        if not (isinstance(error, OSError) and undelivered):
            print_error(f"dpdoctor itself failed: {error!r}", "Set DPDOCTOR_DEBUG=1 for a traceback to report.")
        return ExitCode.NOT_MEASURED
    return ExitCode.DONE


def _flush() -> None:
    """Flush what Typer printed. Python would exit with 120 if it could not write that buffer itself."""
    if not was_interrupted():
        for stream in filter(None, [sys.__stdout__, sys.__stderr__]):
            write(stream, "")


def _check_working_folder() -> None:
    try:
        os.getcwd()
    except FileNotFoundError:
        raise BadInput("The working folder has been removed.", "Change to one that exists.") from None
