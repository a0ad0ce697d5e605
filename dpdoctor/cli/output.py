"""Prints reports, progress and errors, and writes the output files."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TextIO

from rich.console import Console, RenderableType
from rich.text import Text

from dpdoctor.errors import BadInput, DpdoctorError
from dpdoctor.record.cells import name_cells
from dpdoctor.record.encoding import write_whole
from dpdoctor.record.results import Planning, Repair, Saved
from dpdoctor.reports import contents, formats, terminal
from dpdoctor.reports.terminal import plain_text
from dpdoctor.reports.text import as_encodable, escape_ci_commands
from dpdoctor.reports.view import Part

_WIDEST = 100
_SECONDS_BETWEEN_STEP_LINES = 2.0

# An output that cannot be written stops no other, and is reported as the command ends.
undelivered: list[DpdoctorError] = []


def _console(stream: TextIO) -> Console:
    console = Console(file=stream, highlight=False, markup=False, emoji=False)
    console.width = min(console.width, _WIDEST) if stream.isatty() or "COLUMNS" in os.environ else 80
    return console


def show(parts: Iterable[RenderableType], stream: TextIO, wrap: bool = True) -> None:
    console = _console(stream)
    # Rich touches the stream even while it captures.
    with _writing_to(stream):
        with console.capture() as captured:
            for part in parts:
                console.print(part, soft_wrap=not wrap, crop=False)
        lines = (line.replace("\xa0", " ").rstrip(" ") for line in captured.get().split("\n"))
        stream.write(as_encodable("\n".join(map(escape_ci_commands, lines)), console.encoding))


def show_report(parts: Sequence[Part], stream: TextIO) -> None:
    show(terminal.draw(parts, _console(stream).width), stream)


def write(stream: TextIO, text: str | bytes) -> None:
    with _writing_to(stream):
        if isinstance(text, bytes):
            stream.buffer.write(text)
        else:
            stream.write(text)


@contextlib.contextmanager
def _writing_to(stream: TextIO) -> Iterator[None]:
    try:
        # The script shared the stream, and may have changed this. A stream in memory has no descriptor.
        with contextlib.suppress(io.UnsupportedOperation):
            os.set_blocking(stream.fileno(), True)
        yield
        stream.flush()
    except OSError as error:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        # A reader that has seen enough, or lost progress lines, leave the run's exit code standing.
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            undelivered.append(DpdoctorError(f"Cannot write to standard output: {error.strerror}."))


def print_error(cause: str, way_out: str) -> None:
    show(
        [Text("dpdoctor: ", "bold red") + plain_text(cause), *([plain_text(way_out)] if way_out else [])],
        sys.stderr,
        wrap=False,
    )


class ProgressLines:
    """Prints progress as whole lines. A redrawn bar would clash with the script's own output."""

    def __init__(self) -> None:
        self._next_step_line = 0.0

    def __call__(self, text: str) -> None:
        if text.startswith("step"):
            if time.monotonic() < self._next_step_line:
                return
            self._next_step_line = time.monotonic() + _SECONDS_BETWEEN_STEP_LINES
        show([plain_text(f"dpdoctor: {text}", "dim")], sys.stderr, wrap=False)


def check_writable(path: str, inputs: Iterable[str]) -> None:
    """Raise BadInput if `path` cannot be written, so that a long run is not lost to a typing mistake."""
    if path == "-":
        return
    folder = os.path.dirname(os.path.realpath(path))
    if os.path.isdir(path) or path.endswith(os.sep) or not path:
        raise BadInput(f"Cannot write {path}: it is a folder.", "Name a file inside it.")
    if not os.path.isdir(folder):
        raise BadInput(f"Cannot write {path}: there is no folder {folder}.", "Create it, or choose another place.")
    if path.endswith((".py", ".ipynb")) or any(
        os.path.exists(path) and os.path.exists(i) and os.path.samefile(path, i) for i in inputs
    ):
        raise BadInput(
            f"Writing {path} would overwrite a script or its input.",
            "Put a file name after the option, as in --json run.json.",
        )
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise BadInput(f"Cannot write {path}: it is read-only.", "Choose another file.")
    if os.path.isfile(path) or not os.path.exists(path):
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise BadInput(f"Cannot write {path}: {error.strerror}.", "Choose another place.") from None


@dataclass(frozen=True)
class Outputs:
    """The files asked for, by format. One of them may be `-`, standard output."""

    paths: dict[str, str]

    @classmethod
    def checked(cls, inputs: Sequence[str], **given: str | None) -> Outputs:
        paths = {name: path for name, path in given.items() if path is not None}
        for path in paths.values():
            check_writable(path, inputs)
        places = [path if path == "-" else os.path.realpath(path) for path in paths.values()]
        if len(set(places)) < len(places):
            raise BadInput("Two outputs would go to the same place.", "Give each its own file.")
        return cls(paths)

    @property
    def takes_stdout(self) -> bool:
        return "-" in self.paths.values()

    @property
    def screen(self) -> TextIO:
        return sys.stderr if self.takes_stdout else sys.stdout

    @property
    def script_output(self) -> Literal["stderr", "inherit"]:
        return "stderr" if self.takes_stdout else "inherit"

    @contextlib.contextmanager
    def saving(self, text_of: Callable[[str], str]) -> Iterator[None]:
        """Write the files, and then run the block. That prints, and so may wait on a slow reader."""
        for name, path in self.paths.items():
            try:
                if path == "-":
                    write(sys.stdout, as_encodable(text_of(name), sys.stdout.encoding))
                else:
                    write_whole(path, text_of(name))
            except OSError as error:
                undelivered.append(
                    DpdoctorError(f"Cannot write {path}: {error.strerror}.", "Any earlier file there is intact.")
                )
        yield


def _show_diff(patch: str, stream: TextIO) -> None:
    """Print a patch. A file or a pipe gets its exact bytes for `git apply`, which skips the report after them."""
    if stream.isatty():
        show(terminal.diff_lines(patch), stream, wrap=False)
    else:
        write(stream, patch.encode("utf-8", "surrogateescape"))


def deliver(result: Saved, outputs: Outputs, with_traceback: bool = False) -> None:
    name_cells(result)
    with outputs.saving(lambda name: formats.text_of(result, name)):
        if isinstance(result, Repair | Planning):
            _show_diff(result.patch, outputs.screen)
        show_report(contents.for_terminal(result, with_traceback), outputs.screen)
