"""Changed files as a unified diff, byte for byte. A notebook's diff is by cell."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable, Iterator, Mapping

from dpdoctor.notebook.code import changed_cells, is_notebook
from dpdoctor.record.basics import cell_name


def folder_for(paths: Iterable[str]) -> str:
    """Return the folder where the diff applies: the working one, or else the one that holds all these files."""
    here, folders = os.path.realpath(os.getcwd()), [os.path.dirname(path) for path in paths]
    return here if os.path.commonpath([here, *folders]) == here else os.path.commonpath(folders)


def unified_diff(old: Mapping[str, bytes], new: Mapping[str, bytes]) -> str:
    """Return the diff of the new files. Bytes that are not UTF-8 are kept as `surrogateescape` keeps them."""
    folder = folder_for(new)
    paths = sorted(new, key=lambda path: (path not in old, path))
    return "".join(line for path in paths for line in _lines(os.path.relpath(path, folder), old.get(path), new[path]))


def _lines(path: str, old: bytes | None, new: bytes) -> Iterator[str]:
    """`old` is None for a file that the patch adds."""
    if old is not None and is_notebook(path):
        for cell, (before, after) in changed_cells(old.decode(), new.decode()).items():
            yield from _lines(cell_name(path, cell), f"{before}\n".encode(), f"{after}\n".encode())
        return
    name = path.replace(os.sep, "/")
    old_name = "/dev/null" if old is None else _quoted(f"a/{name}")
    for line in difflib.unified_diff(_split(old or b""), _split(new), old_name, _quoted(f"b/{name}")):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def _split(content: bytes) -> list[str]:
    *whole, rest = content.decode("utf-8", "surrogateescape").split("\n")
    return [f"{line}\n" for line in whole] + [rest] * bool(rest)


def _quoted(name: str) -> str:
    """Return the name as git writes it."""
    if name.isprintable() and not {'"', "\\"}.intersection(name):
        return name + "\t" * (" " in name)
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in os.fsencode(name)) + '"'
