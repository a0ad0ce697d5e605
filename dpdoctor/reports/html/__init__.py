"""Draws a report as one HTML page that holds everything it needs, and so works offline.

The templates are in this folder. Jinja2 escapes every value that they print.
"""

from __future__ import annotations

import base64
import functools
import hashlib
from importlib import resources

import jinja2
from markupsafe import Markup

from dpdoctor.record.results import Comparison, Saved
from dpdoctor.reports import contents, wording
from dpdoctor.reports.groups import GROUPS, by_group
from dpdoctor.reports.html import charts, history, scatter, speed_up
from dpdoctor.reports.text import visible
from dpdoctor.reports.view import Failure, Verdict
from dpdoctor.units import format_seconds, format_shape, format_size


def page(result: Saved) -> str:
    run, parts = contents.main_run(result), contents.for_document(result)
    style, script = (resources.files(__name__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    return _template("page.html").render(
        run=run,
        heading=contents.heading(result),
        parts=parts,
        headline=next((part for part in parts if isinstance(part, Verdict | Failure)), None),
        buckets=history.BUCKETS // (len(result.runs) if isinstance(result, Comparison) else 1),
        style=Markup(style),
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    )


def fragment(result: Saved) -> str:
    """Return the page in a frame, which keeps its styles and script apart from a notebook's."""
    return _template("frame.html").render(page=page(result))


def _without_controls(value: object) -> object:
    return visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@functools.cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, ""),
        autoescape=True,
        finalize=_without_controls,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(size=format_size, seconds=format_seconds, shape=format_shape, percent=charts.percent)
    environment.globals.update(
        GROUPS=GROUPS,
        by_group=by_group,
        charts=charts,
        history=history,
        scatter=scatter,
        speed_up=speed_up,
        wording=wording,
    )
    return environment.get_template(name)
