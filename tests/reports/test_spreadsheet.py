import csv
import io
import re

from dpdoctor.reports.spreadsheet import COLUMNS, csv_text
from tests.reports import saved_runs
from tests.support import ROOT


def rows_of(run, section):
    return [row for row in csv.DictReader(io.StringIO(csv_text(run))) if row["section"] == section]


def test_holdings_add_up_to_each_peak():
    run = saved_runs.measured()
    peaks = [int(row["bytes"]) for row in rows_of(run, "peak") if row["name"] == "allocated"]
    held = [sum(int(row["bytes"]) for row in rows_of(run, "holding") if row["gpu"] == gpu) for gpu in "0123"]
    assert peaks == held == [device.peak_allocated_bytes for device in run.devices]
    (finding,) = rows_of(run, "finding")
    assert (finding["name"], finding["line"]) == ("loss-on-output-device", "42")


def test_every_figure_names_its_basis():
    for run, memory, time in (
        (saved_runs.measured(), "measured", "shared-card"),
        (saved_runs.predicted(), "predicted", "estimated"),
    ):
        assert {row["basis"] for row in rows_of(run, "peak") + rows_of(run, "holding")} == {memory}
        assert {row["basis"] for row in rows_of(run, "phase") + rows_of(run, "gpu-phase")} == {time}


def test_the_users_text_is_inert():
    run = saved_runs.hostile()
    text = csv_text(run)
    rows = list(csv.reader(io.StringIO(text)))
    assert len(rows) == len(text.splitlines())
    assert {len(row) for row in rows} == {len(COLUMNS)}
    assert not any(cell.startswith(("=", "+", "-", "@")) for row in rows for cell in row)
    assert not re.search("[\x1b\r\udc80]", text)
    assert rows_of(run, "finding")[0]["message"] == f"'{saved_runs.SPELLED_OUT}"
    assert "ValueError" in rows_of(run, "failure")[0]["message"]


def test_the_manual_has_every_column():
    manual = (ROOT / "docs" / "sharing.md").read_text(encoding="utf-8")
    assert [column for column in COLUMNS if f"`{column}`" not in manual] == []
