"""dpdoctor rules"""

import sys
from typing import Annotated

import typer

from dpdoctor.cli.output import show


def command(name: Annotated[str | None, typer.Argument(help="A rule to explain.")] = None) -> None:
    """List the rules, or explain one."""
    # Imported late: the rules load pandas, which `--help` and `report` can do without.
    from dpdoctor.reports import rule_docs

    show(rule_docs.listing() if name is None else rule_docs.explanation(name), sys.stdout)
