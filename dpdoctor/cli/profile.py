"""dpdoctor profile"""

import typer

from dpdoctor.cli import options as opt
from dpdoctor.cli.output import ProgressLines, check_writable, deliver
from dpdoctor.cli.target import OWN_OPTIONS, TARGET


def command(
    context: typer.Context,
    backend: opt.Backend = opt.BackendChoice.auto,
    gpus: opt.Gpus = None,
    gpu_model: opt.GpuModel = None,
    gpu_memory: opt.GpuMemory = None,
    link: opt.Link = None,
    steps: opt.Steps = None,
    shorten: opt.Shorten = None,
    ignore: opt.Ignore = None,
    values: opt.Values = opt.ValuesChoice.plausible,
    timeout: opt.Timeout = None,
    json_path: opt.Json = None,
    allow_writes: opt.AllowWrites = False,
    model: opt.Model = None,
    inputs: opt.Input = None,
    loss: opt.Loss = None,
    optimizer: opt.Optimizer = None,
) -> None:
    """Run a few training steps, and report each GPU's memory, the step's time and what to change.

    TARGET is `train.py ARGS`, `-m module ARGS` or `-- COMMAND ARGS`. dpdoctor's options come before it;
    all that follows is the script's. For a model with no training loop, give --model and --input instead.
    """
    from dpdoctor.workflows import profile, targets
    from dpdoctor.workflows.plan import Options

    options = Options(
        backend=backend.value,
        gpus=gpus,
        gpu_model=gpu_model,
        gpu_memory=opt.parse_sizes(gpu_memory),
        link=link,
        steps=opt.parse_steps(steps),
        shorten=shorten,
        ignore=tuple(name.strip() for given in ignore or () for name in given.split(",")),
        allow_writes=allow_writes,
        real_values=values is opt.ValuesChoice.real,
        timeout=timeout,
    )
    words = context.meta[TARGET]
    check_writable(json_path, words)
    target = targets.choose_target(words, options, model, inputs or [], loss, optimizer)
    run = profile.profile(target, options, ProgressLines(), "stderr" if json_path == "-" else "inherit")
    targets.hint_at_misplaced_options(run, context.meta[OWN_OPTIONS])
    deliver(run, json_path)
    raise typer.Exit(profile.exit_code(run))
