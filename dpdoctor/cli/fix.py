"""dpdoctor fix"""

from typing import Annotated

import typer

from dpdoctor.cli.invocation import Invocation
from dpdoctor.cli.output import ProgressLines, deliver
from dpdoctor.commands.profile import exit_code
from dpdoctor.errors import ExitCode


def command(
    given: Invocation,
    write: Annotated[bool, typer.Option("--write", help="Change the files.")] = False,
    unsafe: Annotated[bool, typer.Option("--unsafe", help="Take unsafe and unverified patches too.")] = False,
    ddp: Annotated[bool, typer.Option("--ddp", help="Port the script from DataParallel to DDP.")] = False,
    zero: Annotated[bool, typer.Option("--zero", help="With --ddp: shard the optimizer's state too.")] = False,
) -> None:
    """Write a patch, prove it, and print it as a diff.

    --model and --allow-writes do not apply. Each patch is tried without touching your files: the script is
    profiled again, and both versions must compute the same losses and gradients.
    """
    # Imported late: it loads LibCST and pandas, which `--help` and `report` can do without.
    from dpdoctor.commands.fix import NotWritten, fix

    try:
        repair = fix(given.request, given.options, ProgressLines(), write, unsafe, ddp, zero)
    except NotWritten as refusal:
        deliver(refusal.repair, given.outputs)
        raise refusal.error from None
    given.check_usage(repair.before)
    deliver(repair, given.outputs)
    raise typer.Exit(ExitCode.INTERRUPTED if repair.interrupted else exit_code(repair.after))
