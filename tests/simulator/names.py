"""The names of a script's checks, read without running it."""

import ast
from pathlib import Path

SCRIPTS = Path(__file__).with_name("scripts")


def checks_in(script):
    """Its `check_...` functions, and the keys of its tables."""
    names = []
    for node in ast.parse((SCRIPTS / script).read_text(encoding="utf-8")).body:
        if isinstance(node, ast.FunctionDef) and node.name.startswith("check_"):
            names.append(node.name.removeprefix("check_"))
        elif isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "") in ("OPS", "LAYERS"):
            names += [key.value for key in node.value.keys]
    return names
