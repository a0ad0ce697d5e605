"""Redirects functions that hand a path to native code."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from dpdoctor.tracker.guard.diversion import changes, real, view
from dpdoctor.tracker.guard.diversion.table import table
from dpdoctor.tracker.guard.wrapping import Function, errors_about, wrap_on_import

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# Turns the script's path into the one for native code, given all the call's arguments.
Redirect = Callable[[str, Arguments], str]


def _read(path: str, _: Arguments) -> str:
    actual: str = view.for_reading(path)
    if actual is path or actual.startswith(table.mirror + "/"):
        return actual
    return view.ALREADY_REAL + actual[1:]


def _write(path: str, _: Arguments) -> str:
    return changes.for_writing(path, contents=False)


def _update(path: str, _: Arguments) -> str:
    return changes.for_writing(path, contents=True)


def _by_mode(position: int) -> Redirect:
    def redirect(path: str, call: Arguments) -> str:
        mode = _argument(call, position, "mode") or "r"
        return (_read if mode in ("r", "rb") else _write if mode in ("w", "wb") else _update)(path, call)

    return redirect


def _if_shared(path: str, call: Arguments) -> str:
    return (_update if _argument(call, 1, "shared") else _read)(path, call)


def _database(name: str, call: Arguments) -> str:
    if not (name.startswith("file:") and _argument(call, 7, "uri")):
        return name if name == ":memory:" else _database_file(name, call)
    from urllib.parse import parse_qs, quote, unquote, urlsplit

    parts = urlsplit(name)
    mode = parse_qs(parts.query).get("mode")
    if parts.path in ("", ":memory:") or mode == ["memory"]:
        return name
    actual = (_read if mode == ["ro"] else _database_file)(unquote(parts.path), call)
    return f"file:{quote(actual)}?{parts.query}"


def _database_file(path: str, call: Arguments) -> str:
    with table.locked():
        # The database is whole only together with these.
        for companion in (view.locate(path).path + suffix for suffix in ("-wal", "-journal")):
            if os.path.isfile(companion):
                _update(companion, call)
        return _update(path, call)


# Module, name, the path's position and keyword, and what is done with it.
_FUNCTIONS: list[tuple[str, str, int, str, Redirect]] = [
    ("torch", "_C.PyTorchFileWriter.__init__", 1, "", _write),
    ("torch", "_C.PyTorchFileReader.__init__", 1, "", _read),
    ("torch", "_C.ScriptModule.save", 1, "filename", _write),
    ("torch", "_C.ScriptModule._save_for_mobile", 1, "filename", _write),
    ("torch", "_C.ScriptFunction.save", 1, "filename", _write),
    ("torch", "_C.import_ir_module", 1, "", _read),
    ("torch", "UntypedStorage.from_file", 0, "filename", _if_shared),
    ("torch", "from_file", 0, "filename", _if_shared),
    ("torch.autograd.profiler", "profile.export_chrome_trace", 1, "path", _write),
    ("safetensors", "serialize_file", 1, "filename", _write),
    ("safetensors", "safe_open", 0, "filename", _read),
    ("sqlite3", "connect", 0, "database", _database),
    ("sqlite3", "dbapi2.connect", 0, "database", _database),
    ("subprocess", "Popen.__init__", 10, "cwd", _read),
    ("h5py", "File.__init__", 1, "name", _by_mode(2)),
    ("cv2", "imwrite", 0, "filename", _write),
    ("cv2", "imread", 0, "filename", _read),
    ("tokenizers", "Tokenizer.save", 1, "path", _write),
    ("tokenizers", "Tokenizer.from_file", 0, "path", _read),
    ("pyarrow", "OSFile", 0, "path", _by_mode(1)),
    ("pyarrow", "memory_map", 0, "path", _by_mode(1)),
    ("pyarrow.parquet", "ParquetWriter.__init__", 1, "where", _write),
    ("pyarrow.parquet", "ParquetFile.__init__", 1, "source", _read),
    ("pyarrow.parquet", "read_table", 0, "source", _read),
    ("huggingface_hub.file_download", "xet_get", 0, "incomplete_path", _update),
]


def install() -> None:
    for module, name, position, keyword, redirect in _FUNCTIONS:
        wrap_on_import(module, name, partial(_redirecting, position, keyword, redirect))


def _redirecting(position: int, keyword: str, redirect: Redirect, function: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        given = _argument((args, kwargs), position, keyword)
        actual = _translate(given, redirect, (args, kwargs))
        if actual is given:
            return function(*args, **kwargs)
        if position < len(args):
            args = (*args[:position], actual, *args[position + 1 :])
        else:
            kwargs[keyword] = actual
        try:
            return function(*args, **kwargs)
        except Exception as error:
            error.args = tuple(_without_mirror(part) for part in error.args)
            if isinstance(error, OSError) and error.filename is not None:
                error.filename = _without_mirror(error.filename)
            raise

    return call


def _translate(given: Any, redirect: Redirect, call: Arguments) -> Any:
    if not isinstance(given, (str, bytes, os.PathLike)):
        return given
    path = os.fsdecode(given)
    if not path or ("://" in path and redirect is not _database):
        return given
    try:
        with errors_about(given):
            actual = redirect(path, call)
    except (FileNotFoundError, NotADirectoryError):
        if real.kind(os.path.dirname(path) or "."):
            raise
        return given  # the folder is missing on the real disk too, so the library gives its own error
    if actual == path:
        return given
    if isinstance(given, bytes):
        return os.fsencode(actual)
    return type(given)(actual) if hasattr(given, "with_suffix") else actual  # type: ignore[call-arg]


def _argument(call: Arguments, position: int, keyword: str) -> Any:
    args, kwargs = call
    return args[position] if position < len(args) else kwargs.get(keyword)


def _without_mirror(text: Any) -> Any:
    return text.replace(table.mirror, "") if isinstance(text, str) else text
