"""dpdoctor report"""

from typing import Annotated

import typer

from dpdoctor.cli import options as opt
from dpdoctor.cli.output import check_writable, deliver
from dpdoctor.record.files import load_run


def command(
    files: Annotated[
        list[str], typer.Argument(metavar="RUN.json...", help="A saved run, or one from each node of a job.")
    ],
    json_path: opt.Json = None,
) -> None:
    """Show a saved run again, or merge the nodes of one job."""
    check_writable(json_path, files)
    runs = [load_run(file) for file in files]
    if len(runs) > 1:
        from dpdoctor.workflows.merge import merge_nodes

        runs = [merge_nodes(runs)]
    deliver(runs[0], json_path, with_traceback=True)
