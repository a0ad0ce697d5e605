"""Tells whether a script's error came from the write guard."""

from __future__ import annotations

import errno
import os
import re

from dpdoctor.record.run import Run

# Native libraries pass on the system's words for an error, and seldom its number.
_OVERLAY_ERRORS = [os.strerror(code) for code in (errno.EROFS, errno.EOVERFLOW, errno.EBUSY, errno.EXDEV)]
# Python's own file functions are diverted, so their errors are the ones that the real disk would give.
_FROM_PYTHON = re.compile(r"\[Errno \d+\] (Permission denied|No such file or directory): b?['\"]")
# How a script fails when a command that it counted on did nothing.
_AFTER_A_COMMAND = re.compile(r"\[Errno \d+\]|returned non-zero exit status|^exit status")


def is_refused(run: Run) -> bool:
    """Return whether the script's error tells of a write that the guard refused, or of a file that it hid."""
    tier = run.setup.guard
    if tier is None or run.script.error is None:
        return False
    # A launcher's error only passes on a rank's.
    errors = filter(None, [run.script.error, *(trace.error for trace in run.processes)])
    message = "\n".join(error.message for error in errors)
    if tier == "overlay":
        return any(words in message for words in _OVERLAY_ERRORS)
    if run.refused_commands and _AFTER_A_COMMAND.search(message):
        return True
    if tier == "landlock" and _failed_outside_python(run):
        return True
    if _FROM_PYTHON.search(message):
        return False
    if tier == "landlock" and "permission denied" in message.lower():
        return True
    if not re.search("no such file or directory|returned non-zero exit status", message, re.IGNORECASE):
        return False
    # Other programs find neither a diverted file nor a folder that the script made. Rust's errors name no path.
    made = [write for write in run.diverted_writes if not write.existed]
    return any("(os error 2)" in message or os.path.basename(write.path) in message for write in made)


def _failed_outside_python(run: Run) -> bool:
    """Return whether a shell script failed although none of its Python processes did."""
    is_shell = any(re.fullmatch(r"(.*/)?(ba|z|da)?sh|.*\.sh", word) for word in run.script.argv[:2])
    return is_shell and not any(trace.error for trace in run.processes)
