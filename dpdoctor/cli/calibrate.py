"""dpdoctor calibrate"""

import sys
from typing import Annotated

import typer

from dpdoctor.cli.output import ProgressLines, check_writable, show_report
from dpdoctor.commands.calibrate import calibrate
from dpdoctor.commands.config import read_settings
from dpdoctor.errors import BadInput, DpdoctorError, ExitCode
from dpdoctor.record.calibration_files import refuse_other_file
from dpdoctor.record.encoding import to_json, write_whole
from dpdoctor.reports.calibration import parts


def command(
    path: Annotated[str, typer.Argument(metavar="[FILE.json]", help="Where to save it.")] = "calibration.json",
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="For the copies of one pair of GPUs.")] = 20,
) -> None:
    """Measure this machine's kernels, host and links for later simulations, and check the copies between its GPUs."""
    read_settings({"timeout": timeout}, "--")
    if timeout < 1:
        raise BadInput("A --timeout under 1 s would take sound copies for hung ones.", "Give 1 or more.")
    refuse_other_file(path)
    check_writable(path, ())
    calibration = calibrate(timeout, ProgressLines())
    try:
        write_whole(path, to_json(calibration))
    except OSError as error:
        raise DpdoctorError(f"Cannot write {path}: {error.strerror}.") from None
    show_report(parts(calibration, path), sys.stdout)
    raise typer.Exit(ExitCode.GATE_FAILED if calibration.is_broken else ExitCode.DONE)
