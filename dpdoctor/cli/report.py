"""dpdoctor report"""

from typing import Annotated

import typer

from dpdoctor.cli import options as opt
from dpdoctor.cli.output import check_writable, deliver
from dpdoctor.record.files import load, load_run


def command(
    files: Annotated[
        list[str], typer.Argument(metavar="RUN.json...", help="A saved run, or one from each node of a job.")
    ],
    json_path: opt.Json = None,
) -> None:
    """Show a saved run again, or merge the nodes of one job."""
    check_writable(json_path, files)
    if len(files) == 1:
        deliver(load(files[0]), json_path, with_traceback=True)
    else:
        from dpdoctor.workflows.merge import merge_nodes

        deliver(merge_nodes([load_run(file) for file in files]), json_path, with_traceback=True)
