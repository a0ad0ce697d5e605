"""Gives every command that runs a script the same options."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import typer

from dpdoctor.cli import options as opt
from dpdoctor.cli.output import Outputs, ProgressLines
from dpdoctor.cli.target import OWN_OPTIONS, TARGET, TYPED_OPTIONS
from dpdoctor.commands.config import read_settings
from dpdoctor.commands.settings import Options
from dpdoctor.commands.targets import Request, hint_at_misplaced_options, refuse_bad_model
from dpdoctor.record.run import Run

# Few scripts have options of these names, and many ignore the arguments that they do not know.
_UNMISTAKABLE = {
    "--gpu-model", "--gpu-memory", "--allow-writes", "--write", "--max-imbalance", "--max-peak", "--fake-missing",
}  # fmt: skip


@dataclass(frozen=True)
class Invocation:
    request: Request
    options: Options
    outputs: Outputs
    option_names: set[str]
    typed_options: set[str]

    def check_usage(self, *runs: Run) -> None:
        """Report the command-line mistakes that show only once the script has started."""
        for run in runs:
            refuse_bad_model(run)
            hint_at_misplaced_options(run, self.option_names)


def _read(
    context: typer.Context,
    backend: opt.Backend = opt.BackendChoice.auto,
    gpus: opt.Gpus = None,
    ranks: opt.Ranks = None,
    gpu_model: opt.GpuModel = None,
    gpu_memory: opt.GpuMemory = None,
    link: opt.Link = None,
    network: opt.Network = None,
    calibration: opt.Calibration = None,
    steps: opt.Steps = None,
    shorten: opt.Shorten = None,
    ignore: opt.Ignore = None,
    values: opt.Values = opt.ValuesChoice.plausible,
    timeout: opt.Timeout = None,
    json_path: opt.Json = None,
    html: opt.Html = None,
    markdown: opt.Markdown = None,
    csv: opt.Csv = None,
    trace: opt.Trace = None,
    allow_writes: opt.AllowWrites = False,
    fake_missing: opt.FakeMissing = False,
    assume: opt.Assume = None,
    model: opt.Model = None,
    inputs: opt.Input = None,
    loss: opt.Loss = None,
    optimizer: opt.Optimizer = None,
) -> Invocation:
    options = Options(
        backend=backend.value,
        gpus=gpus,
        ranks=ranks,
        gpu_model=gpu_model,
        link=link,
        calibration=calibration,
        ignore=tuple(name.strip() for given in ignore or () for name in given.split(",") if name.strip()),
        allow_writes=allow_writes,
        fake_missing=fake_missing,
        assume=tuple(assume or ()),
        real_values=values is opt.ValuesChoice.real,
        **read_settings({"gpu-memory": gpu_memory, "steps": steps, "shorten": shorten, "timeout": timeout}, "--"),
        **read_settings({"network": network}, "--"),
    )
    words = context.meta[TARGET]
    outputs = Outputs.checked(words, json=json_path, html=html, markdown=markdown, csv=csv, trace=trace)
    own = context.meta[OWN_OPTIONS]
    for name in sorted(_UNMISTAKABLE & own & {word.partition("=")[0] for word in words}):
        ProgressLines()(f"{name} goes to the script; if you meant it for dpdoctor, put it before {words[0]}")
    return Invocation(
        Request(words, model, inputs or (), loss, optimizer), options, outputs, own, context.meta[TYPED_OPTIONS]
    )


def with_run_options(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command(invocation, its own options...)` in a function whose signature Typer can read."""
    context, *shared = inspect.signature(_read, eval_str=True).parameters.values()
    _, *own = inspect.signature(command, eval_str=True).parameters.values()

    def run(**given: Any) -> None:
        own_values = {parameter.name: given.pop(parameter.name) for parameter in own}
        command(_read(**given), **own_values)

    parameters = [context, *own, *shared]
    run.__doc__ = command.__doc__
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
