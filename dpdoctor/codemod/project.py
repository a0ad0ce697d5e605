"""The user's files: as they were when the script ran, and as some patches leave them."""

from __future__ import annotations

import contextlib
import io
import os
import sysconfig
import time
import tokenize
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from dpdoctor.codemod.syntax.source import NoPatch, Source
from dpdoctor.notebook.code import is_notebook
from dpdoctor.notebook.document import code_of, with_code
from dpdoctor.record.installed import is_from_installer
from dpdoctor.record.proof import Answers
from dpdoctor.record.run import Run
from dpdoctor.record.writes import is_inside


def texts_of(contents: Mapping[str, bytes]) -> dict[str, str]:
    return {
        path: data.decode(tokenize.detect_encoding(io.BytesIO(data).readline)[0]) for path, data in contents.items()
    }


def imported_files(run: Run, answers: Sequence[Answers]) -> list[str]:
    """Return the user's files that the run imported, without libraries that are installed from their source trees."""
    names = [excerpt.file for excerpt in run.excerpts]
    folders = {os.path.abspath(folder) for folder in (".", *map(os.path.dirname, names))}
    names += (site.file for trace in run.processes for call in trace.all_calls for site in call.stack)
    names += (os.path.relpath(path) for found in answers for path in found.files if is_inside(path, folders))
    unique: dict[str, str] = {}
    for name in dict.fromkeys(names):
        unique.setdefault(os.path.realpath(name), name)
    return list(unique.values())


class Project:
    """The user's files as they are on disk, by real path. The codemods see a notebook as its Python text."""

    def __init__(self, started_ns: int | None = None) -> None:
        """`started_ns` is when the first run began, which by default is still to come."""
        self._started = started_ns or time.time_ns()
        self.originals: dict[str, bytes] = {}
        self.on_disk: dict[str, bytes] = {}
        # Each run of the notebook writes these anew.
        self.written_by_cells: set[str] = set()
        # Changed between the start and their first reading, so the run may have seen other text.
        self.stale: set[str] = set()

    def original(self, path: str) -> bytes:
        if path not in self.originals:
            content = self.on_disk[path] = Path(path).read_bytes()
            self.originals[path] = code_of(path, content).encode() if is_notebook(path) else content
            if self._started < os.stat(path).st_ctime_ns <= time.time_ns():
                self.stale.add(path)
        return self.originals[path]

    def note_written_files(self, run: Run) -> None:
        self.written_by_cells.update(map(os.path.realpath, run.notebook.written if run.notebook else ()))

    def to_save(self, path: str, patched: bytes) -> bytes:
        """Return what the file holds once it has this patched text."""
        if not is_notebook(path):
            return patched
        return with_code(self.on_disk[path], self.originals[path].decode(), patched.decode())


class Files:
    """One version of the project, parsed as it is asked for."""

    def __init__(self, project: Project, patched: Mapping[str, bytes]) -> None:
        self._project, self._patched = project, patched
        self._parsed: dict[str, Source] = {}

    def changed(self, changes: Mapping[str, bytes]) -> Files:
        """Return the version with these contents too. Files that are the same are not parsed again."""
        files = Files(self._project, {**self._patched, **changes})
        files._parsed = {path: source for path, source in self._parsed.items() if path not in changes}
        return files

    def source(self, file: str) -> Source:
        path = os.path.realpath(file)
        if is_from_installer(path) or Path(path).is_relative_to(sysconfig.get_path("stdlib")):
            raise NoPatch(f"{file} belongs to an installed package, which is never patched.")
        if path in self._project.written_by_cells:
            raise NoPatch(f"A %%writefile cell writes {file}, and such cells are not patched.")
        if path not in self._parsed:
            try:
                content = self._patched.get(path) or self._project.original(path)
            except OSError as error:
                raise NoPatch(f"{file} cannot be read: {error.strerror}.") from None
            self._parsed[path] = Source(path, file, content)
        return self._parsed[path]

    def sources(self, files: Iterable[str]) -> list[Source]:
        """Return the parsed files, without those that cannot be patched."""
        found = []
        for file in files:
            with contextlib.suppress(NoPatch):
                found.append(self.source(file))
        return list(dict.fromkeys(found))
