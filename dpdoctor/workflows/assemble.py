"""Builds a run out of what the launcher collected."""

from __future__ import annotations

import dataclasses
import os
import signal
from collections.abc import Iterator
from typing import Any

import dpdoctor
from dpdoctor.analysis.card_usage import add_card_usage
from dpdoctor.analysis.devices import imbalance, merge_devices
from dpdoctor.analysis.phases import summarise_phases
from dpdoctor.hardware.gpus import MODELS
from dpdoctor.launch.excerpts import read_excerpts
from dpdoctor.launch.runner import Outcome
from dpdoctor.launch.synthetic import SCRIPT_NAME
from dpdoctor.launch.target import Target
from dpdoctor.record.basics import Site
from dpdoctor.record.run import FORMAT, Run, Script, Setup
from dpdoctor.record.trace import ScriptError, Trace
from dpdoctor.workflows.plan import Plan

_MOST_WRITES_LISTED = 1000


def assemble(target: Target, plan: Plan, outcome: Outcome) -> Run:
    settings = plan.settings
    traces = sorted(outcome.traces, key=lambda trace: (trace.rank is None, trace.rank, trace.pid))
    setup = Setup(
        dpdoctor.__version__, settings.gpu_model, settings.link, plan.reason, settings.write_guard, settings.real_values
    )
    run = Run(FORMAT, settings.backend, _script(target, outcome, traces), setup)
    run.processes = [trace for trace in traces if trace.gpus or (trace.obstacle and run.script.ending == "obstructed")]
    run.steps = max((trace.steps for trace in run.processes), default=0)
    run.notes = list(dict.fromkeys(note for trace in traces for note in trace.notes))
    run.diverted_writes = [
        dataclasses.replace(write, path=_shown(write.path)) for write in outcome.diverted_writes[:_MOST_WRITES_LISTED]
    ]
    _shorten_paths(run, target, outcome.generated_path)
    summarise(run)
    if run.backend == "cuda":
        add_card_usage(run, outcome.usage)
    else:
        for device in run.devices:
            users = sum(run.processes[p].gpus[index].peak_reserved_bytes > 0 for p, index in device.seen_as.items())
            device.context_bytes = users * MODELS[settings.gpu_model].context_bytes
    return run


def summarise(run: Run) -> None:
    run.devices = merge_devices(run.processes)
    run.imbalance = imbalance([d.peak_allocated_bytes for d in run.devices], [d.in_job for d in run.devices])
    run.phases = summarise_phases(run)


def _script(target: Target, outcome: Outcome, traces: list[Trace]) -> Script:
    if outcome.ending != "exited":
        return Script(target.argv, None, outcome.ending)
    if outcome.exit_status == 0:
        return Script(target.argv, None, "finished")
    if any(trace.obstacle for trace in traces):
        return Script(target.argv, None, "obstructed")
    own = next((trace.error for trace in traces if trace.pid == outcome.root_pid), None)
    ranks = next((trace.error for trace in traces if trace.error and trace.gpus and trace.error.file), None)
    error = dataclasses.replace(own or ranks or _from_status(outcome.exit_status))
    if error.type == "KeyboardInterrupt":
        return Script(target.argv, None, "interrupted")
    if ranks is not None and own is not ranks:
        # A launcher only passes the news on. The line that matters is the rank's.
        error.file, error.line = ranks.file, ranks.line
    return Script(target.argv, error, "failed")


def _from_status(status: int) -> ScriptError:
    if status > 0:
        return ScriptError("SystemExit", f"exit status {status}")
    name = next((member.name for member in signal.Signals if member == -status), f"signal {-status}")
    return ScriptError(name, f"the process was killed: {signal.strsignal(-status)}")


def _shown(path: str) -> str:
    """Relative to the working folder if it lies inside it."""
    inside = os.path.join(os.getcwd(), "")
    return path.removeprefix(inside)


def _site_holders(run: Run) -> Iterator[tuple[Any, str]]:
    for trace in run.processes:
        layers = [layer for wrapper in trace.wrappers for layer in wrapper.layers]
        holders: list[Any] = [*trace.blocks, *trace.spans, *trace.calls, *trace.wrappers, *trace.guesses, *layers]
        for holder in [*holders, *trace.optimizers, *filter(None, [trace.out_of_memory])]:
            yield holder, "site"
        yield from ((optimizer, "step_site") for optimizer in trace.optimizers)


def _shorten_paths(run: Run, target: Target, generated_path: str | None) -> None:
    """Takes the excerpts while the paths are still absolute."""

    def shown(path: str) -> str:
        return SCRIPT_NAME if path == generated_path else _shown(path)

    short: dict[Site, Site] = {}
    for holder, name in _site_holders(run):
        site = getattr(holder, name)
        if site is not None:
            if site not in short:
                short[site] = Site(shown(site.file), site.line)
            setattr(holder, name, short[site])
    sites = set(short)
    for error in [run.script.error, *(e for trace in run.processes for e in (trace.error, trace.obstacle))]:
        if error is not None and error.file is not None and error.line is not None:
            sites.add(Site(error.file, error.line))
            error.file = shown(error.file)
    texts = {generated_path: target.generated} if generated_path and target.generated else {}
    run.excerpts = [dataclasses.replace(found, file=shown(found.file)) for found in read_excerpts(sites, texts)]
