"""Makes the folder of a run, and clears it away with all that the script left."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator

from dpdoctor.errors import DpdoctorError
from dpdoctor.record.exchange import MAKE_ROOM, Exchange, Settings
from dpdoctor.record.writes import read_temporary


@contextlib.contextmanager
def run_folder(settings: Settings) -> Iterator[Exchange]:
    with explained("Cannot make a scratch folder"):
        exchange = Exchange(os.path.realpath(tempfile.mkdtemp(prefix="dpdoctor-")))
    try:
        with explained("Cannot make a scratch folder"):
            exchange.create(settings)
        yield exchange
    finally:
        # A stopped script never reaches the code that would remove its temporary files.
        temporary = [path for rank in range(settings.copies) for path in read_temporary(exchange.scratch(rank))]
        for path in [*temporary, exchange.folder]:
            _remove(path)


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DpdoctorError(f"{what}: {error}.", MAKE_ROOM) from None


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        if os.path.islink(path) or not os.path.isdir(path):
            os.remove(path)
            return
        for parent, folders, _ in os.walk(path):
            for folder in (os.path.join(parent, name) for name in folders):
                if not os.path.islink(folder):
                    os.chmod(folder, 0o700)
    shutil.rmtree(path, ignore_errors=True)
