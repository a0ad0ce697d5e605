"""Builds a run out of what the launcher collected."""

from __future__ import annotations

import dataclasses
import functools
import io
import os
import signal
from collections.abc import Callable
from typing import Any

import dpdoctor
from dpdoctor.analysis.absent_ranks import fill_in_gpus
from dpdoctor.analysis.communication import summarize_communication
from dpdoctor.analysis.devices import imbalance, merge_devices
from dpdoctor.analysis.nvml_usage import add_nvml_usage
from dpdoctor.analysis.phases import summarize_phases
from dpdoctor.analysis.ranges import add_peak_ranges
from dpdoctor.commands.killed_ranks import name_cublas_workspaces
from dpdoctor.commands.secrets import mask_secrets
from dpdoctor.commands.settings import Plan
from dpdoctor.hardware.gpus import MODELS
from dpdoctor.launch.excerpts import read_excerpts
from dpdoctor.launch.outcome import Outcome
from dpdoctor.launch.synthetic import SCRIPT_NAME
from dpdoctor.launch.target import Target
from dpdoctor.notebook.code import headings, traceback_as_written, written_by
from dpdoctor.record.basics import Site
from dpdoctor.record.run import FORMAT, Notebook, Run, Script, Setup
from dpdoctor.record.trace import Block, ScriptError, Trace

_MAX_WRITES_LISTED = 1000


def assemble(target: Target, plan: Plan, outcome: Outcome) -> Run:
    settings = plan.settings
    traces = sorted(outcome.traces, key=lambda trace: (trace.rank is None, trace.rank, trace.pid))
    run = Run(FORMAT, settings.backend, _script(target, outcome, traces), setup_of(plan))
    run.processes = [
        trace
        for trace in traces
        if trace.gpus
        or (trace.obstacle and run.script.ending == "obstructed")
        or (trace.collectives and run.script.ending in ("hung", "timed-out"))
    ]
    run.steps = max((trace.steps for trace in run.processes), default=0)
    run.notes = list(dict.fromkeys(note for trace in traces for note in trace.notes))
    run.diverted_writes = [
        dataclasses.replace(write, path=_shown(write.path)) for write in outcome.writes.diverted[:_MAX_WRITES_LISTED]
    ]
    run.setup.guard, run.refused_commands = outcome.writes.guard, outcome.writes.refused_commands
    run.downloads = list(map(_shown, outcome.writes.downloads[:_MAX_WRITES_LISTED]))
    _add_stand_ins(run, outcome)
    run.held_uploads = outcome.writes.held_uploads[:_MAX_WRITES_LISTED]
    patched = settings.experiment.sources if settings.experiment else {}
    texts = {outcome.generated_path: target.generated} if outcome.generated_path and target.generated else {}
    if target.notebook_code is not None:
        (path,) = target.user_paths
        texts = _add_notebook(run, path, patched.get(os.path.realpath(path), target.notebook_code), outcome)
    _shorten_paths(run, outcome.generated_path, texts, patched)
    mask_secrets(run)
    if run.backend == "cuda":
        name_cublas_workspaces(run.processes)
    run.devices = merge_devices(run.processes)
    add_peak_ranges(run)
    fill_in_gpus(run)
    run.notes += _hidden_gpus(run, plan)
    run.imbalance = imbalance([d.peak_allocated_bytes for d in run.devices], [d.in_job for d in run.devices])
    run.phases = summarize_phases(run)
    run.communication = summarize_communication(run)
    if run.backend == "cuda":
        add_nvml_usage(run, outcome.usage)
    else:
        for device in run.devices:
            source = run.source_of(device)
            opened = ((p, context.device) for p in source.seen_as for context in run.processes[p].context_causes)
            users = sum(source.repeats.get(p, 1) for p, index in opened if source.seen_as[p] == index)
            device.context_bytes = users * MODELS[settings.gpu_model].context_bytes
    return run


def _hidden_gpus(run: Run, plan: Plan) -> list[str]:
    """Return a note if the script's own CUDA_VISIBLE_DEVICES left it fewer GPUs than it was offered."""
    at_launch = {**os.environ, **plan.environment}.get("CUDA_VISIBLE_DEVICES")
    values = {trace.observations.visible_devices for trace in run.processes}
    # Ranks that each choose their own GPU hide none from the job.
    if len(values) != 1 or values <= {None, at_launch} or not 0 < len(run.devices) < plan.gpus:
        return []
    return [
        f"The script or its command set CUDA_VISIBLE_DEVICES to {values.pop()!r}, so it saw {len(run.devices)} of the "
        f"{plan.gpus} GPUs that it was offered. --gpus does not override that."
    ]


def _add_notebook(run: Run, path: str, code: str, outcome: Outcome) -> dict[str, str]:
    """Record the notebook's cells and what its magics did. Return its text and those of the files that it wrote."""
    written = {file: line for log in outcome.notebook_logs for file, line in log.written.items()}
    run.notebook = Notebook(_shown(path), headings(code), {_shown(file): line for file, line in written.items()})
    run.notes += dict.fromkeys(note.replace(path, _shown(path)) for log in outcome.notebook_logs for note in log.notes)
    for error in filter(None, [run.script.error, *(trace.error for trace in run.processes)]):
        error.traceback = error.traceback and traceback_as_written(error.traceback)
    return {path: code} | {file: written_by(code, line) for file, line in written.items() if line}


def setup_of(plan: Plan) -> Setup:
    settings = plan.settings
    return Setup(
        dpdoctor.__version__,
        settings.gpu_model,
        settings.link,
        plan.reason,
        settings.write_guard,
        settings.real_values,
        settings.shorten,
        strategy=settings.conversion.strategy if settings.conversion else None,
        unlisted_gpu=settings.unlisted_gpu,
        fake_missing=settings.fake_missing,
        assume=[found.text for found in settings.assumptions],
        network=settings.network,
        calibration=settings.calibration,
    )


def _add_stand_ins(run: Run, outcome: Outcome) -> None:
    every = [found for own in outcome.stand_ins for found in own]
    # Several processes meet the same stand-in, each at its own line.
    run.stand_ins = list({(found.name, found.detail): found for found in reversed(every)}.values())
    run.stand_ins.sort(key=every.index)
    run.empty_folders = list(dict.fromkeys(_shown(path) for trace in outcome.traces for path in trace.empty_folders))
    used = {text for found in every for text in found.given}
    unused = [text for text in run.setup.assume if text not in used]
    run.notes += [f"--assume {text} was not used: nothing missing had that name and part." for text in unused]


def _script(target: Target, outcome: Outcome, traces: list[Trace]) -> Script:
    if outcome.ending != "exited":
        return Script(target.argv, None, outcome.ending)
    if outcome.exit_status == 0 and not any(_failed_unnoticed(trace, outcome) for trace in traces):
        # A notebook goes on after a `!python train.py` that failed. If nothing used a GPU, that was the job.
        errors = [trace.error for trace in traces if trace.error and trace.error.file]
        if target.notebook_code is not None and errors and not any(map(_used_a_gpu, traces)):
            return Script(target.argv, dataclasses.replace(errors[0]), "failed")
        return Script(target.argv, None, "finished")
    if any(trace.obstacle for trace in traces):
        return Script(target.argv, None, "obstructed")
    own = next((trace.error for trace in traces if trace.pid == outcome.root_pid), None)
    # The first to fail: the others then fail in their collectives.
    in_order = sorted(traces, key=lambda trace: trace.saved_at)
    ranks = next((trace.error for trace in in_order if trace.error and trace.error.file and trace.torch), None)
    error = dataclasses.replace(own or ranks or _from_status(outcome.exit_status, outcome.stderr_tail))
    if error.type == "KeyboardInterrupt":
        return Script(target.argv, None, "interrupted")
    if ranks is not None and own is not ranks and not any(t.gpus and t.error is own and t.steps for t in traces):
        # A launcher only repeats the error. The line that matters is the rank's.
        error.file, error.line = ranks.file, ranks.line
        if error.type == "ChildFailedError" and not any(trace.gpus and trace.error is ranks for trace in traces):
            # The run keeps no process that used no GPU, and torchrun's message does not hold the error.
            error = dataclasses.replace(ranks)
    return Script(target.argv, error, "failed")


def _failed_unnoticed(trace: Trace, outcome: Outcome) -> bool:
    """Return whether training died in a thread, or in a process whose exit status was lost, as before `| tee`."""
    if trace.error is None:
        return False
    is_child = trace.pid != outcome.root_pid
    return trace.error_in_thread or (is_child and _used_a_gpu(trace) and trace.error.file is not None)


def _used_a_gpu(trace: Trace) -> bool:
    return any(gpu.peak_allocated_bytes for gpu in trace.gpus)


def _from_status(status: int, stderr_tail: str) -> ScriptError:
    if status > 0:
        return ScriptError("SystemExit", f"exit status {status}" + (f": {stderr_tail}" if stderr_tail else ""))
    name = next((member.name for member in signal.Signals if member == -status), f"signal {-status}")
    return ScriptError(name, f"the process was killed: {signal.strsignal(-status)}")


def _shown(path: str) -> str:
    """Return the path relative to the working folder if it lies inside it, and unchanged otherwise."""
    inside = os.path.join(os.getcwd(), "")
    return path.removeprefix(inside)


def _change_sites(value: Any, change: Callable[[Site], Site]) -> Any:
    """Change every site in a record, in place where it can."""
    if isinstance(value, Site):
        return change(value)
    if isinstance(value, list):
        value[:] = [_change_sites(item, change) for item in value]
    elif isinstance(value, dict):
        value.update({key: _change_sites(item, change) for key, item in value.items()})
    elif isinstance(value, Block):
        # There are many, and each has one site.
        value.site = value.site and change(value.site)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, _change_sites(getattr(value, field.name), change))
    return value


def _shorten_paths(run: Run, generated_path: str | None, texts: dict[str, str], patched: dict[str, str]) -> None:
    """Read the excerpts, and make the run's paths relative.

    `texts` are the files that are not on disk as Python, and `patched` the text that ran, by real path.
    """

    def shown(path: str) -> str:
        return SCRIPT_NAME if path == generated_path else _shown(path)

    sites: set[Site] = set()

    @functools.cache
    def shorten(site: Site) -> Site:
        sites.add(site)
        return Site(shown(site.file), site.line)

    _change_sites([run.processes, run.stand_ins], shorten)
    for error in [run.script.error, *(e for trace in run.processes for e in (trace.error, trace.obstacle))]:
        if error is not None and error.file is not None and error.line is not None:
            sites.add(Site(error.file, error.line))
            error.file = shown(error.file)
    for file in {site.file for site in sites} if patched else ():
        if text := patched.get(os.path.realpath(file)):
            texts[file] = io.StringIO(text, None).read()
    run.excerpts = [dataclasses.replace(found, file=shown(found.file)) for found in read_excerpts(sites, texts)]
