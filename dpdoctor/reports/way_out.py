"""The last words of a report on a run that ran out of memory: the `plan` command for that script."""

from __future__ import annotations

import shlex

from dpdoctor.hardware.gpus import DEFAULT_MODEL
from dpdoctor.record.run import Run
from dpdoctor.reports.view import Command
from dpdoctor.units import GIB, KIB, MIB


def way_out(run: Run) -> Command | None:
    """Return the command, unless memory was enough or there is no script to patch."""
    argv, setup, options = run.script.argv, run.setup, run.setup.options
    if not run.met_out_of_memory or options is None or setup.strategy is not None or argv[:1] in ([], ["--model"]):
        return None
    words = ["--gpus", str(options.gpus)]
    if options.ranks:
        words += ["--ranks", str(options.ranks)]
    # Without it, `plan` copies this machine's GPUs as the run did.
    if run.backend == "simulated" and not options.copied_free_memory and setup.gpu_model != DEFAULT_MODEL:
        words += ["--gpu-model", setup.gpu_model]
    if options.gpu_memory:
        words += ["--gpu-memory", ",".join(map(_exact_size, options.gpu_memory))]
    words += [word for assumption in setup.assume for word in ("--assume", assumption)]
    words += ["--fake-missing"] * (setup.fake_missing and not setup.assume)
    is_command = argv[0] not in ("-m", "--") and not argv[0].endswith((".py", ".ipynb", ".zip", "/"))
    words += ["--"] * is_command
    return Command(
        "To search for a set-up that fits, with the same batch:", shlex.join(["dpdoctor", "plan", *words, *argv])
    )


def _exact_size(size: int) -> str:
    units = ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"), (1, "B"))
    return next(f"{size // unit}{name}" for unit, name in units if size % unit == 0)
