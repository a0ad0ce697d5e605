"""dpdoctor fit"""

import typer

from dpdoctor.cli.invocation import Invocation
from dpdoctor.cli.output import ProgressLines, deliver


def command(given: Invocation) -> None:
    """Find the largest batch that fits and splits evenly.

    Put {batch} where the whole batch's size goes, as in `train.py --batch {batch}`. It simulates unless
    --backend cuda is given.
    """
    # Imported late: it loads pandas, which `--help` and `report` can do without.
    from dpdoctor.commands.fit import exit_code_of, fit

    result = fit(given.request, given.options, ProgressLines())
    given.check_usage(result.run)
    deliver(result, given.outputs)
    raise typer.Exit(exit_code_of(result))
