"""The rules' pages, for the terminal and for the manual."""

from __future__ import annotations

import inspect
import re

from rich.console import RenderableType
from rich.markdown import Markdown
from rich.table import Table

from dpdoctor.rules.base import Rule
from dpdoctor.rules.engine import all_rules, find_rule


def _by_kind() -> list[Rule]:
    return sorted(all_rules(), key=lambda rule: (rule.kind, rule.name))


def _doc(rule: Rule) -> tuple[str, str]:
    summary = inspect.getdoc(inspect.getmodule(rule.check)) or ""
    return summary, (rule.folder / "page.md").read_text(encoding="utf-8").strip()


def listing() -> list[RenderableType]:
    table = Table(box=None, pad_edge=False, show_header=False)
    table.add_column(style="bold", no_wrap=True)
    table.add_column(style="dim")
    for rule in _by_kind():
        table.add_row(rule.name, rule.kind, _doc(rule)[0])
    return [table]


def explanation(name: str) -> list[RenderableType]:
    rule = find_rule(name)
    summary, body = _doc(rule)
    bold_headings = re.sub(r"^## (.*)$", r"**\1**\n", body, flags=re.MULTILINE)
    return [Markdown(f"**{rule.name}** ({rule.kind}): {summary}\n\n{bold_headings}", code_theme="ansi_dark")]


def manual_page() -> str:
    parts = [
        "# Rules\n\n<!-- Written by `make docs` from the pages in dpdoctor/rules/. -->\n\n"
        "A rule fires on evidence from the run, never on how the source looks. "
        "`dpdoctor rules NAME` prints the same text."
    ]
    for rule in _by_kind():
        summary, body = _doc(rule)
        parts.append(f"## {rule.name}\n\n*{rule.kind.capitalize()}.* {summary}\n\n{re.sub('(?m)^## ', '### ', body)}")
    return "\n\n".join(parts) + "\n"
