"""Turns a run file into the result that it holds, or says what is wrong with it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from dpdoctor.errors import BadInput
from dpdoctor.record import codec
from dpdoctor.record.limits import MOST_EVENTS, MOST_GPUS_IN_A_RUN
from dpdoctor.record.results import STRATEGIES, Comparison, Fit, Repair, Saved
from dpdoctor.record.run import FORMAT, Run
from dpdoctor.record.unpacking import MAKE_ONE, read_json
from dpdoctor.record.validation import validate

# By a key that only it has.
_KINDS: dict[str, type[Saved]] = {"runs": Comparison, "patch": Repair, "run": Fit, "backend": Run}


def read_saved(path: str) -> Saved:
    data = read_json(path)
    version = _at(data, "format")
    if type(version) is int and version > FORMAT:
        raise BadInput(f"{path} has format {version}, and this dpdoctor reads up to {FORMAT}.", "Upgrade dpdoctor.")
    if type(version) is not int or version < 1 or not _KINDS.keys() & data.keys():
        raise BadInput(f"{path} is JSON, but not a run file.", MAKE_ONE)
    _check_limits(data, path)
    kind = next(kind for key, kind in _KINDS.items() if key in data)
    try:
        saved = codec.decode(kind, data)
        validate(saved)
    except codec.Malformed as error:
        raise BadInput(f"{path} is damaged: {error}.", MAKE_ONE) from None
    if isinstance(saved, Comparison):
        # A pretty-printer may have sorted the keys.
        saved.runs = {name: saved.runs[name] for name in STRATEGIES if name in saved.runs}
        saved.arms = {name: saved.arms[name] for name in STRATEGIES if name in saved.arms}
    return saved


def _check_limits(data: Any, path: str) -> None:
    """Before decoding, which takes far longer than parsing did."""
    runs = list(_runs_in(data))
    gpus = max((len(_list_at(run, "devices")) for run in runs), default=0)
    if gpus > MOST_GPUS_IN_A_RUN:
        raise BadInput(f"{path} has {gpus:,} GPUs, and the limit is {MOST_GPUS_IN_A_RUN:,}.")
    traces = [trace for run in runs for trace in _list_at(run, "processes")]
    events = sum(len(_list_at(trace, "spans")) + len(_list_at(_at(trace, "blocks"), "born")) for trace in traces)
    if events > MOST_EVENTS:
        raise BadInput(f"{path} has {events:,} blocks and spans, and the limit is {MOST_EVENTS:,}.")


def _runs_in(data: dict[str, Any]) -> Iterator[Any]:
    yield from (data, data.get("run"), data.get("before"), data.get("after"))
    if isinstance(data.get("runs"), dict):
        yield from data["runs"].values()


def _at(data: Any, key: str) -> Any:
    return data.get(key) if isinstance(data, dict) else None


def _list_at(data: Any, key: str) -> list[Any]:
    found = _at(data, key)
    return found if isinstance(found, list) else []
