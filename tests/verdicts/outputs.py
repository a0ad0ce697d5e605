"""Every text that is made of one run."""

import html
import io
import re

from dpdoctor.analysis.gate import Limits, judge
from dpdoctor.api.result import Result
from dpdoctor.cli.output import show_report
from dpdoctor.reports import formats, gate
from tests.support import ROOT

NO_UPDATE = ROOT / "tests" / "verdicts" / "scripts" / "no_update.py"
CLEAN = re.compile("needs a GPU of|balanced\\.|No findings")


def one_line(text):
    return " ".join(text.split())


def shown(report):
    screen = io.StringIO()
    show_report(report, screen)
    return one_line(screen.getvalue())


def outputs(run):
    result = judge(run, Limits(), None)
    texts = {
        "terminal": repr(Result(run)),
        "markdown": formats.text_of(run, "markdown").replace("\\", "").replace("\u200b", ""),
        "html": html.unescape(formats.text_of(run, "html")),
        "csv": formats.text_of(run, "csv"),
        "json": formats.text_of(run, "json"),
        "check": shown(gate.report(result)),
        "junit": html.unescape(gate.junit([result])),
    }
    return {name: one_line(text) for name, text in texts.items()}
