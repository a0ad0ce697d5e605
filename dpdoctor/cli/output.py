"""Where reports, progress and complaints are printed."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Iterable
from typing import TextIO

from rich.console import Console, RenderableType
from rich.text import Text

from dpdoctor.errors import BadInput, DpdoctorError
from dpdoctor.record.files import to_json, write_whole
from dpdoctor.record.results import Comparison, Fit
from dpdoctor.record.run import Run
from dpdoctor.reports import comparison, fit, terminal
from dpdoctor.reports.text import as_encodable, inert

_WIDEST = 100
_SECONDS_BETWEEN_STEP_LINES = 2.0


def _console(stream: TextIO) -> Console:
    console = Console(file=stream, highlight=False, markup=False, emoji=False)
    console.width = min(console.width, _WIDEST) if stream.isatty() or "COLUMNS" in os.environ else 80
    return console


def show(parts: Iterable[RenderableType], stream: TextIO, wrap: bool = True) -> None:
    console = _console(stream)
    with console.capture() as captured:
        for part in parts:
            console.print(part, soft_wrap=not wrap)
    lines = (line.replace("\xa0", " ").rstrip(" ") for line in captured.get().split("\n"))
    _write(stream, as_encodable("\n".join(lines), console.encoding))


def _write(stream: TextIO, text: str) -> None:
    try:
        stream.write(text)
        stream.flush()
    except BrokenPipeError:
        # The reader has seen enough. The run's exit code still stands.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def complain(cause: str, way_out: str) -> None:
    show(
        [Text("dpdoctor: ", "bold red") + inert(cause), *([inert(way_out)] if way_out else [])], sys.stderr, wrap=False
    )


class ProgressLines:
    """Whole lines, never a redrawn bar: the script is writing to the same terminal."""

    def __init__(self) -> None:
        self._next_step_line = 0.0

    def __call__(self, text: str) -> None:
        if text.startswith("step"):
            if time.monotonic() < self._next_step_line:
                return
            self._next_step_line = time.monotonic() + _SECONDS_BETWEEN_STEP_LINES
        show([inert(f"dpdoctor: {text}", "dim")], sys.stderr, wrap=False)


def check_writable(path: str | None, inputs: Iterable[str] = ()) -> None:
    """Before the run, so that a long one is not lost to a typing slip."""
    if path is None or path == "-":
        return
    folder = os.path.dirname(os.path.realpath(path))
    if os.path.isdir(path) or path.endswith(os.sep) or not path:
        raise BadInput(f"Cannot write {path}: it is a folder.", "Name a file inside it.")
    if not os.path.isdir(folder):
        raise BadInput(f"Cannot write {path}: there is no folder {folder}.", "Create it, or choose another place.")
    if path.endswith(".py") or any(
        os.path.exists(path) and os.path.exists(i) and os.path.samefile(path, i) for i in inputs
    ):
        raise BadInput(
            f"--json {path} would overwrite a script or its input.", "Put a file name after --json, such as run.json."
        )
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise BadInput(f"Cannot write {path}: it is read-only.", "Choose another file.")
    if os.path.isfile(path) or not os.path.exists(path):
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise BadInput(f"Cannot write {path}: {error.strerror}.", "Choose another place.") from None


def deliver(result: Run | Comparison | Fit, json_path: str | None, with_traceback: bool = False) -> None:
    """The file is written first, so that it is there even if printing fails."""
    failure = None
    if json_path == "-":
        _write(sys.stdout, to_json(result))
    elif json_path is not None:
        try:
            write_whole(json_path, to_json(result))
        except OSError as error:
            failure = DpdoctorError(f"Cannot write {json_path}: {error.strerror}.", "Any earlier file there is intact.")
    stream = sys.stderr if json_path == "-" else sys.stdout
    width = _console(stream).width
    if isinstance(result, Comparison):
        show(comparison.render(result, width), stream)
    elif isinstance(result, Fit):
        show(fit.render(result, width), stream)
    else:
        show(terminal.render(result, width, with_traceback), stream)
    if failure:
        raise failure
