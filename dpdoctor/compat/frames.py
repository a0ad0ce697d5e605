"""Tells the user's code from libraries' and from ours, in stacks and tracebacks."""

from __future__ import annotations

import functools
import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import FrameType, TracebackType

from dpdoctor.errors import is_debugging
from dpdoctor.record.basics import Site
from dpdoctor.record.collectives import Frame
from dpdoctor.record.installed import INSTALLED_FOLDERS, installed_on_python_path

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
# A module that Inductor generates, in its cache.
_GENERATED = re.compile(r"[a-z2-7]{52}\.py")

_user_paths: list[str] = []
_notebooks: list[str] = []
_library_paths = [os.path.dirname(os.__file__) + os.sep, sysconfig.get_path("scripts") + os.sep]
_start_folder = os.getcwd()
# Read now, since the hooks on reading files call `user_file` themselves.
_installed = installed_on_python_path()


def count_as_users(paths: Iterable[str]) -> None:
    _user_paths.extend(paths)
    user_file.cache_clear()


def count_as_imported(notebook: str) -> None:
    """List the notebook that this process runs among the user's files. No module has it as its file."""
    _notebooks.append(notebook)


def count_as_library(folder: str) -> None:
    """Treat the files in `folder` as a library's, even if it is installed from a source tree."""
    _library_paths.append(folder + os.sep)
    user_file.cache_clear()


def is_ours(filename: str) -> bool:
    return filename.startswith(_PACKAGE)


@functools.cache
def user_file(filename: str) -> str | None:
    """Return the absolute path of `filename` if it is the user's code, or else None."""
    if filename.startswith("<") or filename in ("", "??") or is_ours(filename):
        return None
    if _GENERATED.fullmatch(os.path.basename(filename)):
        return None
    path = os.path.normpath(os.path.join(_start_folder, filename))
    if any(path == root or path.startswith(root + os.sep) for root in _user_paths):
        return path
    if path.startswith(tuple(_library_paths)) or not INSTALLED_FOLDERS.isdisjoint(path.split(os.sep)):
        return None
    return None if path in _installed else path


def imported_user_files() -> list[str]:
    """Return the source files of the user's modules that are loaded now."""
    # Statically, or a lazy module would load.
    paths = (inspect.getattr_static(module, "__file__", None) for module in list(sys.modules.values()))
    files = {user_file(path) or "" for path in paths if isinstance(path, str) and path.endswith(".py")}
    return sorted(files.union(_notebooks) - {""})


def user_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and user_file(frame.f_code.co_filename) is None:
        frame = frame.f_back
    return frame


def user_site() -> Site | None:
    """Return the innermost line of the user's code on this thread's stack."""
    frame = user_frame()
    return None if frame is None else first_user_site([(frame.f_code.co_filename, frame.f_lineno)])


def user_stack() -> list[Site]:
    """Return the lines of the user's code on this thread's stack, the innermost first."""
    sites = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if path := user_file(frame.f_code.co_filename):
            sites.append(Site(path, frame.f_lineno or 0))
        frame = frame.f_back
    return sites


def library_frames() -> Iterator[FrameType]:
    """Yield the frames between the caller and the user's code."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and user_file(frame.f_code.co_filename) is None:
        yield frame
        frame = frame.f_back


def calling_libraries() -> Iterator[str]:
    """Yield the module of each of `library_frames`."""
    return (str(frame.f_globals.get("__name__")) for frame in library_frames())


def whole_stack(frame: FrameType | None) -> list[Frame]:
    """Return the user's and the libraries' frames from this one outwards, without dpdoctor's."""
    stack = []
    while frame is not None:
        code, line = frame.f_code, frame.f_lineno or 0
        if path := user_file(code.co_filename):
            stack.append(Frame(code.co_name, Site(path, line)))
        elif not is_ours(code.co_filename) and not _runs_our_context(frame):
            root = max((root for root in sys.path if code.co_filename.startswith(root + os.sep)), key=len, default="")
            stack.append(Frame(code.co_name, None, f"{code.co_filename.removeprefix(root + os.sep)}:{line}"))
        frame = frame.f_back
    return stack


def _runs_our_context(frame: FrameType) -> bool:
    caller = frame.f_back
    return frame.f_globals.get("__name__") == "contextlib" and caller is not None and is_ours(caller.f_code.co_filename)


def first_user_site(lines: Iterable[tuple[str, int]]) -> Site | None:
    for filename, line in lines:
        path = user_file(filename)
        if path is not None:
            return Site(path, line or 0)
    return None


def stack_signature() -> int:
    """Return a hash of the stack, which is equal whenever the same calls lead to the same line."""
    places = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        # Lines, not instructions: the interpreter rewrites hot code, which moves the latter.
        places.append((id(frame.f_code), frame.f_lineno))
        frame = frame.f_back
    return hash(tuple(places))


def without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    """Return the traceback that Python would print without dpdoctor, unless dpdoctor itself is being debugged."""
    if is_debugging():
        return traceback
    kept = []
    while traceback is not None:
        if not is_ours(traceback.tb_frame.f_code.co_filename):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
