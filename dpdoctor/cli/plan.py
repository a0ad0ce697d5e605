"""dpdoctor plan"""

from typing import Annotated

import typer

from dpdoctor.cli.invocation import Invocation
from dpdoctor.cli.output import ProgressLines, deliver


def command(
    given: Invocation,
    write: Annotated[bool, typer.Option("--write", help="Apply the first set-up to the files.")] = False,
    without: Annotated[
        list[str] | None, typer.Option(metavar="CHANGE", help="Leave out a change, such as bf16. Repeat for more.")
    ] = None,
) -> None:
    """Find set-ups that fit the GPUs, with the same batch, and print the best as a diff.

    It searches memory patches, DDP, ZeRO, FSDP2, mixed precision, gradient accumulation, activation checkpointing
    and torch.compile. It always simulates. --model and --allow-writes do not apply.
    """
    # Imported late: it loads LibCST and pandas, which `--help` and `report` can do without.
    from dpdoctor.commands.plan.command import NotWritten, exit_code_of, plan

    names = [name.strip() for words in without or () for name in words.split(",") if name.strip()]
    try:
        planning = plan(given.request, given.options, ProgressLines(), write, names)
    except NotWritten as refusal:
        deliver(refusal.planning, given.outputs)
        raise refusal.error from None
    given.check_usage(planning.before)
    deliver(planning, given.outputs)
    raise typer.Exit(exit_code_of(planning))
