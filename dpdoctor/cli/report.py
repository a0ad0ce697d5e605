"""dpdoctor report"""

from typing import Annotated

import typer

from dpdoctor.cli import options as opt
from dpdoctor.cli.output import Outputs, deliver
from dpdoctor.record.files import load, load_run


def command(
    files: Annotated[
        list[str], typer.Argument(metavar="RUN.json", help="A saved run, or one from each node of a job.")
    ],
    json_path: opt.Json = None,
    html: opt.Html = None,
    markdown: opt.Markdown = None,
    csv: opt.Csv = None,
    trace: opt.Trace = None,
) -> None:
    """Show a saved run again, or merge the nodes of one job."""
    outputs = Outputs.checked(files, json=json_path, html=html, markdown=markdown, csv=csv, trace=trace)
    if len(files) == 1:
        deliver(load(files[0]), outputs, with_traceback=True)
    else:
        # Imported late: it loads pandas, which showing one run can do without.
        from dpdoctor.commands.merge import merge_nodes

        deliver(merge_nodes([load_run(file) for file in files]), outputs, with_traceback=True)
