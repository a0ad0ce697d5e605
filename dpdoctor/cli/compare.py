"""dpdoctor compare"""

import dataclasses
import sys
from typing import Annotated

import typer

from dpdoctor.cli.invocation import Invocation
from dpdoctor.cli.output import ProgressLines, deliver, show_report
from dpdoctor.errors import BadInput
from dpdoctor.record.files import is_run_file_name, load_run
from dpdoctor.reports import changes

_DEFAULT_SCRIPT = "train.py"


def command(
    given: Invocation,
    dp: Annotated[bool, typer.Option("--dp", help="Run the script as it is, with DataParallel.")] = False,
    ddp: Annotated[bool, typer.Option("--ddp", help="Run it as one DDP process per GPU.")] = False,
    single: Annotated[bool, typer.Option("--single", help="Run it on one GPU. With none of the three: all.")] = False,
    batch: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The whole batch, for {batch} in the script's arguments.")
    ] = None,
    ddp_script: Annotated[str | None, typer.Option(metavar="FILE", help="Your own DDP port, to run instead.")] = None,
) -> None:
    """Run a script under each strategy, and say which to take.

    TARGET is a DataParallel script, as for `profile`, and is train.py if left out. `compare A.json B.json` shows what
    changed between two saved runs.
    """
    request, progress = given.request, ProgressLines()
    if request.words and is_run_file_name(request.words[0]):
        if len(request.words) != 2 or given.outputs.paths or dp or ddp or single:
            raise BadInput("Saved runs are compared two at a time, with no options.", "Write: compare A.json B.json")
        first, second = request.words
        show_report(changes.report(first, load_run(first), second, load_run(second)), sys.stdout)
        return
    # Imported late: it loads pandas, which `--help` and `report` can do without.
    from dpdoctor.commands.compare.runs import Choices, compare, exit_code

    if not request.words and request.model is None:
        progress(f"no script was named, so taking {_DEFAULT_SCRIPT}")
        request = dataclasses.replace(request, words=[_DEFAULT_SCRIPT])
    chosen = {name for name, asked in {"dp": dp, "ddp": ddp or ddp_script, "single": single}.items() if asked}
    strategies = chosen if dp or ddp or single else None
    comparison = compare(request, given.options, Choices(strategies, batch, ddp_script), progress)
    given.check_usage(*comparison.runs.values())
    deliver(comparison, given.outputs)
    raise typer.Exit(exit_code(comparison))
