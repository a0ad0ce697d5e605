"""Reads the file that `dpdoctor calibrate` writes."""

from __future__ import annotations

import os

from dpdoctor.errors import BadInput
from dpdoctor.record.calibration import CALIBRATION_FORMAT, Calibration
from dpdoctor.record.decoding import decode
from dpdoctor.record.unpacking import read_json

_MAKE_ONE = "Make one with `dpdoctor calibrate`."


def load_calibration(path: str) -> Calibration:
    try:
        data = read_json(path)
    except BadInput as error:
        raise BadInput(error.cause.replace("a run file", "a calibration"), _MAKE_ONE) from None
    version = data.get("calibration_format") if isinstance(data, dict) else None
    if not isinstance(version, int):
        raise BadInput(f"{path} is not a calibration.", _MAKE_ONE)
    if version > CALIBRATION_FORMAT:
        raise BadInput(f"{path} is from a newer dpdoctor.", "Upgrade this one.")
    try:
        return decode(Calibration, data)
    except ValueError as error:
        raise BadInput(f"{path} is damaged: {error}.", _MAKE_ONE) from None


def refuse_other_file(path: str) -> None:
    """Raise `BadInput` if writing a calibration there would replace anything but an earlier one."""
    if os.path.isfile(path) and os.path.getsize(path):
        try:
            load_calibration(path)
        except BadInput:
            raise BadInput(f"{path} exists, and is not a calibration.", "Give another name.") from None
