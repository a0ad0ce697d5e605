"""Opens a run file as the result that it holds, or says what is wrong with it."""

from __future__ import annotations

import os

from dpdoctor.errors import BadInput
from dpdoctor.record.consistency import check_consistency
from dpdoctor.record.decoding import decode
from dpdoctor.record.limits import MAX_EVENTS
from dpdoctor.record.results import Comparison, Fit, Planning, Repair, Saved, runs_in
from dpdoctor.record.run import FORMAT, Run
from dpdoctor.record.unpacking import MAKE_ONE, read_json
from dpdoctor.strategies.registry import STRATEGIES

# Each kind of result, by a key that only it has.
_KINDS: dict[str, type[Saved]] = {"runs": Comparison, "plans": Planning, "patch": Repair, "run": Fit, "backend": Run}


def is_run_file_name(word: str) -> bool:
    """Tell a saved run from a script, for commands that take either."""
    return word.lower().endswith((".json", ".json.gz"))


def load_run(path: str | os.PathLike[str]) -> Run:
    saved = load(path)
    if isinstance(saved, Comparison):
        raise BadInput(f"{path} holds a comparison, not one run.", f"Show it with `dpdoctor report {path}`.")
    return saved.run if isinstance(saved, Fit | Planning) else saved.after if isinstance(saved, Repair) else saved


def load(path: str | os.PathLike[str]) -> Saved:
    data = read_json(os.fspath(path))
    version = data.get("format") if isinstance(data, dict) else None
    if type(version) is int and version > FORMAT:
        raise BadInput(f"{path} has format {version}, and this dpdoctor reads up to {FORMAT}.", "Upgrade dpdoctor.")
    if type(version) is not int or version < 1 or not _KINDS.keys() & data.keys():
        raise BadInput(f"{path} is JSON, but not a run file.", MAKE_ONE)
    try:
        saved = decode(next(kind for key, kind in _KINDS.items() if key in data), data)
        check_consistency(saved)
    except ValueError as error:
        raise BadInput(f"{path} is damaged: {error}.", MAKE_ONE) from None
    events = sum(len(trace.spans) + len(trace.blocks) for run in runs_in(saved).values() for trace in run.processes)
    if events > MAX_EVENTS:
        raise BadInput(f"{path} has {events:,} blocks and spans, and the limit is {MAX_EVENTS:,}.")
    if isinstance(saved, Comparison):
        # A pretty-printer may have sorted the keys.
        saved.runs = {name: saved.runs[name] for name in STRATEGIES if name in saved.runs}
        saved.arms = {name: saved.arms[name] for name in STRATEGIES if name in saved.arms}
    return saved
