"""Imports go one way, and private names stay where they belong."""

import ast
import functools
import graphlib
import importlib.util
import sys

import pytest

from tests.support import ROOT

LEAVES = {"errors", "units", "hardware", "record"}
ALLOWED = {
    **{leaf: set() for leaf in sorted(LEAVES)},
    "record": {"msgspec"},
    "compat": set(),
    "backends": {"compat", "torch"},
    "tracker": {"compat", "backends", "torch"},
    "launch": {"psutil", "pynvml"},
    "analysis": {"numpy", "pandas"},
    "rules": {"analysis", "numpy", "pandas"},
    "reports": {"analysis", "rules", "rich", "jinja2", "markupsafe"},
    "codemod": {"analysis", "libcst"},
    "commands": {"launch", "analysis", "rules", "codemod", "psutil", "tomli", "tomllib"},
    "api": {"analysis", "commands", "launch", "tracker", "rules", "reports", "rich", "pandas"},
    "cli": {"commands", "reports", "rich", "typer"},
}
# Each part of `analysis` may import these others, and the modules at its top. Those import no part.
ANALYSIS_PARTS = {
    "memory": set(),
    "correctness": set(),
    "speed": {"memory"},
    "advice": {"memory", "correctness"},
    "decisions": {"memory", "speed", "advice"},
}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / "dpdoctor").rglob("*.py"))
}


@functools.cache
def nodes_of(module):
    return list(ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))))


def is_type_checking(test):
    return isinstance(test, ast.Name) and test.id == "TYPE_CHECKING"


def imports_of(module, at_run_time=False):
    """The name that each import binds and the full name of what it imports, inside functions too."""
    package = module if FILES[module].name == "__init__.py" else module.rpartition(".")[0]
    guards = [node for node in nodes_of(module) if isinstance(node, ast.If) and is_type_checking(node.test)]
    skipped = {node for guard in guards for node in guard.body} if at_run_time else set()
    for node in (node for node in nodes_of(module) if node not in skipped):
        if isinstance(node, ast.Import):
            yield from ((alias.asname or alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((alias.asname or alias.name, f"{source}.{alias.name}") for alias in node.names)


def imported_by(module):
    return {name for _, name in imports_of(module)}


@functools.cache
def reached_by(module):
    """The full names of its imports, and of the attributes that it takes from them."""
    bound, found = dict(imports_of(module)), imported_by(module)
    for node in nodes_of(module):
        attributes = []
        while isinstance(node, ast.Attribute):
            node, attributes = node.value, [node.attr, *attributes]
        if attributes and isinstance(node, ast.Name):
            found.add(".".join([bound.get(node.id, node.id), *attributes]))
    return found


def private_names(module, library):
    names = (name for name in reached_by(module) if name.startswith(f"{library}."))
    return {name for name in names if any(part.startswith("_") and not part.endswith("__") for part in name.split("."))}


def modules_in(package):
    return [module for module in FILES if f"{module}.".startswith(f"dpdoctor.{package}.")]


@pytest.mark.parametrize("package", ALLOWED)
def test_a_package_imports_only_what_lies_below_it(package):
    assert modules_in(package)
    for module in modules_in(package):
        used = {name.removeprefix("dpdoctor.").partition(".")[0] for name in imported_by(module)}
        assert used - sys.stdlib_module_names <= {package, "dpdoctor", *LEAVES, *ALLOWED[package]}, module


def test_every_package_is_listed():
    names = {path.stem for path in (ROOT / "dpdoctor").iterdir() if not path.name.startswith(("_", "py."))}
    assert names == set(ALLOWED)
    assert {path.parent.name for path in ROOT.glob("dpdoctor/analysis/*/__init__.py")} == set(ANALYSIS_PARTS)


def test_the_parts_of_analysis_import_one_way():
    def parts(names):
        return {name.split(".")[2] for name in names if name.startswith("dpdoctor.analysis.")} & ANALYSIS_PARTS.keys()

    for module in modules_in("analysis"):
        own = parts([module])
        assert parts(imported_by(module)) <= own.union(*map(ANALYSIS_PARTS.get, own)), module


def test_no_modules_import_each_other_in_a_circle():
    def home(name):
        return name if name in FILES else name.rpartition(".")[0]

    graph = {module: {home(name) for _, name in imports_of(module, at_run_time=True)} for module in FILES}
    graphlib.TopologicalSorter(graph).prepare()


def test_no_module_uses_anothers_private_names():
    assert {module: names for module in FILES if (names := private_names(module, "dpdoctor"))} == {}


def test_torchs_private_names_appear_only_where_the_manual_says():
    users = {module.split(".")[1] for module in FILES if private_names(module, "torch")}
    assert users == {"tracker", "backends"}
    paragraphs = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").split("\n\n")
    said = " ".join(paragraph for paragraph in paragraphs if "private" in paragraph)
    assert all(f"`{package}/`" in said for package in users)
