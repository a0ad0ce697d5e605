"""Writes a training script around a model that has none, so that it is profiled like any other."""

from __future__ import annotations

import importlib.util
import keyword
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from dpdoctor.errors import BadInput
from dpdoctor.launch.target import Target, check_script

SCRIPT_NAME = "synthetic_steps.py"
# The type of the script's error if `--model` names no model. Its message is a cause and, on a second line, advice.
BAD_MODEL = "BadModel"

_DTYPES = {
    **{name: name for name in "float32 float16 bfloat16 float64 int64 int32 uint8 bool".split()},
    "float": "float32",
    "fp32": "float32",
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "double": "float64",
    "long": "int64",
    "int": "int64",
}
_INPUT = re.compile(
    r"(?:(?P<name>[a-z_]\w*)=)?[(\[]?(?P<shape>\d{1,9}(?: *[x×,*] *\d{1,9})*)[)\]]?"
    r"(?::(?:torch\.)?(?P<dtype>\w+))?(?::(?P<high>\d{1,18}))?",
    re.ASCII | re.IGNORECASE,
)

OPTIMIZERS = {
    "sgd": "SGD(model.parameters(), lr=1e-3)",
    "momentum": "SGD(model.parameters(), lr=1e-3, momentum=0.9)",
    "adam": "Adam(model.parameters())",
    "adamw": "AdamW(model.parameters())",
}
LOSSES = {
    "mse": ["targets = torch.zeros(output.shape, dtype=output.dtype)", "loss = F.mse_loss(output, targets.cuda())"],
    "cross-entropy": [
        "if output.dim() < 2:",
        "    # No classes: one number a sample, or a loss already.",
        "    loss = output.mean()",
        "else:",
        "    # Images have their classes on the second axis; all else has them last.",
        "    output = output if output.dim() > 3 else output.flatten(0, -2)",
        "    targets = torch.randint(output.shape[1], (len(output), *output.shape[2:]))",
        "    loss = F.cross_entropy(output, targets.cuda())",
    ],
    "mean": ["loss = output.float().mean()"],
}

_SCRIPT = """\
import difflib
import importlib
import inspect
import sys

import torch
import torch.nn.functional as F
from torch import nn


class {bad_model}(Exception):
    pass


def build(source, module, attribute):
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{{module}}.".startswith(f"{{error.name}}."):
            raise
        raise {bad_model}(f"There is no module {{source}}.") from None
    for part in attribute.split("."):
        if not hasattr(found, part):
            hints = [f"Did you mean {{name}}?" for name in difflib.get_close_matches(part, dir(found), 1)]
            raise {bad_model}(f"{{source}} has no {{attribute}}.", *hints)
        found = getattr(found, part)
    if callable(found) and not isinstance(found, nn.Module):
        try:
            inspect.signature(found).bind()
        except TypeError as error:
            raise {bad_model}(f"{{attribute}} is {{error}}.", "Name a function that takes no arguments.") from None
        found = found()
    if not isinstance(found, nn.Module):
        raise {bad_model}(f"{{attribute}} should give an nn.Module, and gave: {{type(found).__name__}}.")
    return found


sys.path[:1] = {folders!r}
try:
    net = build({source!r}, {module!r}, {attribute!r})
except {bad_model} as error:
    # The tracker records the error that was being handled at the exit, and dpdoctor prints it.
    error.args = ("\\n".join(error.args),)
    sys.exit(2)


def first_tensor(value):
    if isinstance(value, torch.Tensor):
        return value if value.requires_grad else None
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    return next((tensor for tensor in map(first_tensor, items) if tensor is not None), None)


def make_batch(samples):
    rows = len(samples)
    return {expressions}


model = (net if isinstance(net, nn.DataParallel) else nn.DataParallel(net)).cuda().train()
optimizer = torch.optim.{optimizer}
for {names} in torch.utils.data.DataLoader(range({steps} * {batch}), {batch}, collate_fn=make_batch):
    optimizer.zero_grad()
    output = model({arguments})
    output = first_tensor(output)
    if output is None:
        sys.exit("The model returned no tensor that has a gradient, so there is nothing to train.")
{loss}
    loss.backward()
    optimizer.step()
"""


@dataclass(frozen=True)
class _Input:
    keyword: str | None
    shape: tuple[int, ...]
    dtype: str
    high: int

    @property
    def rows(self) -> int:
        return self.shape[0]

    def expression(self, is_batch: bool) -> str:
        shape = f"({''.join(f'{size}, ' for size in ['rows' if is_batch else self.rows, *self.shape[1:]])})"
        if "float" in self.dtype:
            return f"torch.randn({shape}, dtype=torch.{self.dtype})"
        if self.dtype == "bool":
            return f"torch.ones({shape}, dtype=torch.bool)"
        return f"torch.randint({self.high}, {shape}, dtype=torch.{self.dtype})"


def synthetic_target(model: str, inputs: Sequence[str], loss: str, optimizer: str, steps: int) -> Target:
    if not inputs:
        raise BadInput("--model needs --input.", "Give the whole batch's shape, such as --input 32x3x224x224.")
    for option, choice, choices in (("--loss", loss, LOSSES), ("--optimizer", optimizer, OPTIMIZERS)):
        if choice not in choices:
            raise BadInput(f"Unknown {option} {choice!r}.", f"The choices are {', '.join(choices)}.")
    source, _, attribute = model.rpartition(":")
    if not source or not all(part.isidentifier() for part in attribute.split(".")):
        raise BadInput(
            f"--model {model} names no function or class.", "Write it as net.py:build or package.module:Net."
        )
    folder, module, user_paths = _locate(source)
    parsed = sorted((_parse_input(text) for text in inputs), key=lambda found: found.keyword is not None)
    keywords = [found.keyword for found in parsed if found.keyword]
    if len(set(keywords)) < len(keywords) or any(map(keyword.iskeyword, keywords)):
        raise BadInput(f"--input cannot pass {', '.join(keywords)}.", "Name each of forward's parameters at most once.")
    names = [f"input_{number}" for number in range(1, len(parsed) + 1)]
    text = _SCRIPT.format(
        # As under `python FILE`, a link finds the modules beside the file that it points to.
        folders=[folder, *(os.path.dirname(os.path.realpath(path)) for path in user_paths), os.getcwd()],
        module=module,
        attribute=attribute,
        source=source,
        bad_model=BAD_MODEL,
        optimizer=OPTIMIZERS[optimizer],
        steps=steps,
        batch=parsed[0].rows,
        names=", ".join(names),
        # Through a loader, so that `compare` can give each rank its share.
        expressions=", ".join(found.expression(found.rows == parsed[0].rows) for found in parsed),
        arguments=", ".join(
            f"{found.keyword}={name}" if found.keyword else name for name, found in zip(names, parsed, strict=True)
        ),
        loss="\n".join(f"    {line}" for line in LOSSES[loss]),
    )
    argv = ["--model", model, *(word for text in inputs for word in ("--input", text))]
    return Target(argv, [sys.executable], user_paths, generated=text)


def _locate(source: str) -> tuple[str, str, list[str]]:
    """Return the folder to import from, the module's name, and the user's files."""
    if source.endswith(".py") or os.sep in source:
        if not os.path.isfile(source):
            raise BadInput(f"There is no file {source}.", f"The folder is {os.getcwd()}.")
        check_script(source)
        path = os.path.abspath(source)
        folder, module = os.path.split(path.removesuffix(".py"))
        if "." in module or not path.endswith(".py"):
            raise BadInput(f"Python cannot import {source}.", "Its name must end in .py, and have no other dot.")
        # A file in a package is imported as part of it, so that its relative imports work.
        while os.path.isfile(os.path.join(folder, "__init__.py")) and os.path.basename(folder).isidentifier():
            folder, package = os.path.split(folder)
            module = f"{package}.{module}"
        return folder, module, [path]
    top = source.partition(".")[0]
    if not top or not (os.path.exists(top) or os.path.exists(f"{top}.py") or importlib.util.find_spec(top)):
        raise BadInput(f"There is no module {source}.", "Name a file, as in net.py:build, or an installed module.")
    return os.getcwd(), source, []


def _parse_input(text: str) -> _Input:
    match = _INPUT.fullmatch(text.strip())
    shape = tuple(map(int, re.findall(r"\d+", match["shape"]))) if match else ()
    if match is None or 0 in shape:
        raise BadInput(
            f"--input {text!r} is not a shape.",
            "Write it as 32x3x224x224, 32x128:int64:50000 (values below 50000) or mask=32x128:bool.",
        )
    dtype = _DTYPES.get((match["dtype"] or "float32").lower())
    if dtype is None:
        raise BadInput(f"Unknown dtype {match['dtype']!r} in --input {text}.", f"Use {', '.join(list(_DTYPES)[:8])}.")
    # By default 0 and 1, which are valid rows of any embedding, and valid masks.
    return _Input(match["name"], shape, dtype, max(int(match["high"] or 2), 1))
