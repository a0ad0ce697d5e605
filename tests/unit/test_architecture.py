"""Imports go one way."""

import ast
import sys

import pytest

from tests.support import ROOT

LEAVES = {"errors", "units", "hardware", "record"}
ALLOWED = {
    **{leaf: set() for leaf in sorted(LEAVES)},
    "hooks": set(),
    "backends": {"hooks", "torch"},
    "probe": {"hooks", "backends", "torch"},
    "launch": {"psutil", "pynvml"},
    "analysis": {"numpy", "pandas"},
    "rules": {"analysis", "numpy", "pandas"},
    "reports": {"analysis", "rules", "rich"},
    "fixes": {"analysis", "libcst"},
    "workflows": {"launch", "analysis", "rules", "fixes", "psutil", "tomli", "tomllib"},
    "api": {"workflows", "launch", "probe", "rules", "reports", "rich", "pandas"},
    "cli": {"workflows", "reports", "rich", "typer"},
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", ALLOWED)
def test_a_package_imports_only_what_lies_below_it(package):
    files = [*(ROOT / "dpdoctor" / package).rglob("*.py"), *(ROOT / "dpdoctor").glob(f"{package}.py")]
    assert files
    for path in files:
        used = {name.removeprefix("dpdoctor.").partition(".")[0] for name in imported_by(path)}
        assert used - sys.stdlib_module_names <= {package, "dpdoctor", *LEAVES, *ALLOWED[package]}, path


def test_every_package_is_listed():
    names = {path.stem for path in (ROOT / "dpdoctor").iterdir() if not path.name.startswith(("_", "py."))}
    assert names == set(ALLOWED)
