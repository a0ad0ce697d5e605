"""What holds for a report in every format."""

import html
import io
import re
from dataclasses import replace

import pytest

from dpdoctor.api.result import Result
from dpdoctor.cli.output import show_report
from dpdoctor.record.basics import Site
from dpdoctor.record.writes import DivertedWrite
from dpdoctor.reports import changes, contents, formats
from dpdoctor.reports.view import Table
from tests.reports import saved_runs


def on_80_columns(parts):
    screen = io.StringIO()
    show_report(parts, screen)
    return screen.getvalue()


def with_all_code_in(file):
    run = saved_runs.measured()
    for located in *run.findings, *(row for device in run.devices for row in device.at_peak):
        located.file, located.line = file, 41
    trace = run.processes[0]
    trace.calls = [replace(call, site=Site(file, 41)) for call in trace.calls]
    return run


@pytest.mark.parametrize("folders", [0, 1, 2, 3, 8])
def test_a_source_location_is_never_wrapped_or_cut_in_a_table(folders):
    location = "my models-2/" * folders + "train.py:41"
    run = with_all_code_in(location.removesuffix(":41"))
    parts = [*contents.for_terminal(run), *changes.report("a", run, "b", run)]
    tables = [getattr(part, "table", part) for part in parts]
    tables = [table for table in tables if isinstance(table, Table) and table.location_column is not None]
    assert len(tables) == 3
    for table in tables:
        lines = on_80_columns([table]).splitlines()
        expected = sum(row[table.location_column] == location for row in table.rows)
        assert sum(location in line for line in lines) == expected > 0
        assert all(len(line) <= 80 or line == f"    at {location}" for line in lines)
        assert all(cell in "\n".join(lines) for row in table.rows for cell in row)
    assert repr(Result(run)).count(location) >= len(tables[0].rows)


def test_columns_stay_aligned_when_locations_get_lines_of_their_own():
    rows = [["loss", "1,000 MiB", "x" * 70 + ".py:1"], ["all else", "5 MiB", ""]]
    lines = on_80_columns([Table("Title", ["", "GPU 0", "line"], rows, range(1, 2), 2)]).splitlines()
    assert lines[2:] == [
        "                GPU 0",
        "  loss      1,000 MiB",
        f"    at {rows[0][2]}",
        "  all else      5 MiB",
    ]


def test_every_format_says_the_same():
    run = saved_runs.predicted()
    run.diverted_writes, run.notes = [DivertedWrite("/data/best.pt", "write", True)], ["A note."]
    texts = [
        on_80_columns(contents.for_terminal(run)),
        formats.text_of(run, "markdown").replace("\\", ""),
        html.unescape(re.sub("<.*?>", " ", formats.text_of(run, "html"))),
    ]
    for text in texts:
        for said in run.findings[0].message, "overwrite /data/best.pt", "A note.", "How the inputs were split":
            assert said in " ".join(text.split())


def test_a_hosts_name_in_a_tables_header_is_only_text():
    assert not re.search("[\x1b\r\udc80]", repr(Result(saved_runs.hostile())))
