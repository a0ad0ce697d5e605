"""Creates a run's folder, and removes it with all that the script left there."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator

from dpdoctor.errors import DpdoctorError
from dpdoctor.record.exchange import MAKE_ROOM, Exchange, Settings

PREFIX = "dpdoctor-"


@contextlib.contextmanager
def run_folder(settings: Settings) -> Iterator[Exchange]:
    with temporary_folder() as folder:
        exchange = Exchange(folder)
        with explained("Cannot make a scratch folder"):
            exchange.create(settings)
        yield exchange


@contextlib.contextmanager
def temporary_folder(parent: str | None = None) -> Iterator[str]:
    with explained("Cannot make a scratch folder"):
        folder = tempfile.TemporaryDirectory(prefix=PREFIX, dir=parent, ignore_cleanup_errors=True)
    with folder as path:
        yield os.path.realpath(path)


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DpdoctorError(f"{what}: {error}.", MAKE_ROOM) from None
