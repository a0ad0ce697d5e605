"""The terminal shows code as it is."""

import io

import pytest
from rich.console import Console

from dpdoctor.reports.terminal import draw
from dpdoctor.reports.view import Entry


@pytest.mark.parametrize("width", [50, 100])
def test_a_deeply_nested_diff_keeps_its_indents(width):
    code = [f"+{' ' * indent}x{indent}" for indent in (20, 24, 28, 32)]
    console = Console(file=io.StringIO(), width=width)
    for part in draw([Entry("patched", "good", "rule", "a.py:1", "", [], code=code, language="diff")], width):
        console.print(part, crop=False)
    shown = console.file.getvalue().replace("\xa0", " ").splitlines()
    assert [line.strip() for line in shown[-4:]] == code
