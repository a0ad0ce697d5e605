"""A module's private names are its own. import-linter sees only whole modules, so it cannot hold this."""

import ast

from tests.support import ROOT


def private_names_taken(source):
    nodes = list(ast.walk(ast.parse(source)))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and str(node.module).startswith("dpdoctor")]
    bound = {alias.asname or alias.name for node in imports for alias in node.names}
    names = [alias.name for node in imports for alias in node.names]
    names += [node.attr for node in nodes if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in bound]
    return [name for name in names if name.startswith("_") and not name.endswith("__")]


def test_no_module_uses_anothers_private_names():
    assert private_names_taken("from dpdoctor.a import _b, c\nc._d, c.__name__") == ["_b", "_d"]
    for path in (ROOT / "dpdoctor").rglob("*.py"):
        assert not private_names_taken(path.read_text(encoding="utf-8")), path
