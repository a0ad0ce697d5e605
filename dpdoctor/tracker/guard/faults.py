"""Tells a bug in the guard from the errors that it raises on the disk's behalf.

After a bug the call can neither be left to the real disk nor fail as if the script were wrong, so the run ends.
"""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator

from dpdoctor.errors import print_if_debugging

# Each is given the reason, and is expected not to return.
handlers: list[Callable[[str], object]] = []

_GUARD = __name__.rpartition(".")[0]
# These hand the script's other arguments, unchecked, to the real functions.
_PASSES_ARGUMENTS = (f"{_GUARD}.diversion.stdlib.", f"{_GUARD}.diversion.view.descriptor_path")
_BAD_ARGUMENT = (TypeError, ValueError, OverflowError, NotImplementedError)


def check(error: BaseException | None, paths: Iterable[object] = ()) -> None:
    """End the run if `error`, raised for the script's `paths`, comes from a bug in the guard."""
    if isinstance(error, Exception) and _is_bug(error, paths):
        print_if_debugging(error)
        for handler in handlers:
            handler(f"The write guard failed, which is a bug in dpdoctor: {error!r}.")


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """Apply `check` to work that takes no path from the script. This can also decorate a function."""
    try:
        yield
    except Exception as error:
        check(error)
        raise


def _is_bug(error: Exception, paths: Iterable[object]) -> bool:
    if isinstance(error, (OSError, StopIteration, MemoryError, RecursionError, Warning)) or not all(
        map(_is_path, paths)
    ):
        return False
    stack = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    functions = [f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" for frame in stack]
    functions = [name for name in functions if name.partition(".")[0] not in sys.stdlib_module_names]
    # A signal handler, an audit hook or a `__fspath__` raises in the middle of our code.
    if not functions or not all(name.startswith("dpdoctor.") for name in functions):
        return False
    return not (isinstance(error, _BAD_ARGUMENT) and functions[-1].startswith(_PASSES_ARGUMENTS))


def _is_path(given: object) -> bool:
    try:
        return b"\0" not in os.fsencode(given)  # type: ignore[arg-type]
    except Exception:
        return False
