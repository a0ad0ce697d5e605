"""Damages saved results, and puts them through every command that reads one."""

import copy
import functools
import gzip
import io
import json
from collections import defaultdict
from contextlib import suppress

from dpdoctor.analysis.gate import Limits, judge
from dpdoctor.cli.output import show_report
from dpdoctor.commands.merge import merge_nodes
from dpdoctor.errors import BadInput
from dpdoctor.record.files import load, load_run
from dpdoctor.record.results import Comparison, Fit, Repair
from dpdoctor.record.run import Run
from dpdoctor.reports import changes, contents, formats, gate
from tests.support import DATA

KINDS = {"run": Run, "compare": Comparison, "fit": Fit, "fix": Repair}
REMOVED = object()

# A value of the same type gets furthest.
_ALIKE = {
    bool: [True, False],
    int: [0, -1, 1, 99, 2**61],
    float: [0, -1.0, 5e-324, 1e308],
    str: ["", "\n", "other\udc80"],
    list: [[]],
    dict: [{}],
    type(None): [0, -1, "", 2**61],
}
UNLIKE = [2**70, 1.5, "text", [[]], {"x": 1}, True, float("nan")]


def sample_path(kind):
    return DATA / "runs" / f"format1_simulated_{kind}.json.gz"


def sample(kind):
    return json.loads(gzip.decompress(sample_path(kind).read_bytes()))


def places(data):
    """The paths into `data`, grouped by key, so that a long list weighs no more than a single value."""
    groups = defaultdict(list)
    pending = [((), data)]
    while pending:
        path, node = pending.pop()
        groups[tuple(key for key in path if isinstance(key, str))].append(path)
        items = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
        pending += [((*path, key), item) for key, item in items]
    del groups[()]
    return list(groups.values())


def at(data, path):
    return functools.reduce(lambda node, key: node[key], path, data)


def replacements(value):
    doubled = [value + value] if isinstance(value, list) else []
    return [*_ALIKE[type(value)], *doubled, None, REMOVED]


def changed(data, path, value):
    """Shares all else with `data`."""
    key, *rest = path
    data = copy.copy(data)
    if rest or value is not REMOVED:
        data[key] = changed(data[key], rest, value) if rest else value
    else:
        del data[key]
    return data


def use_in_every_way(path, sound):
    """Raises BadInput only if the file is refused as it is read. `sound` is a run to set beside it."""
    saved, screen = load(path), io.StringIO()
    _report(saved, screen)
    if isinstance(saved, Comparison):
        return
    run = load_run(path)
    for one, other in (run, sound), (sound, run):
        show_report(changes.report("a", one, "b", other), screen)
        result = judge(one, Limits(max_peak=1, fail_on="warning"), other)
        show_report(gate.report(result), screen)
        gate.junit([result]), gate.step_summary(result), gate.github_annotations(result, "")


def merge_with_itself(path):
    nodes = [load_run(path), load_run(path)]
    for rank, trace in enumerate(trace for node in nodes for trace in node.processes):
        trace.rank = rank
    with suppress(BadInput):
        _report(merge_nodes(nodes), io.StringIO())


def _report(saved, screen):
    show_report(contents.for_terminal(saved), screen)
    for name in "json", "html", "markdown", "csv", "trace":
        formats.text_of(saved, name).encode()
