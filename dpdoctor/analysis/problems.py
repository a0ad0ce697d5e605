"""Says why a run gets no verdict. Every output, and `check`, `compare` and `fit`, ask `problem_of`.

To add a cause, write a function from a run to a `Problem` or None and list it in `_CAUSES`. To add a way in which
dpdoctor can make a script raise an error, see `suspects.py`.
"""

from __future__ import annotations

from collections.abc import Callable

from dpdoctor.analysis.absent_ranks import who_stands_for_whom
from dpdoctor.analysis.devices import gpu_label, highest
from dpdoctor.analysis.endings import exit_code, failed_rank, idle_optimizer, obstacle_of, summary_of
from dpdoctor.analysis.missing import advice_on_missing, request_in
from dpdoctor.analysis.skipping import what_skipping_missed, where_memory_ran_out
from dpdoctor.analysis.stages import TITLES
from dpdoctor.analysis.suspects import suspect_of
from dpdoctor.analysis.unrun import lines_never_run
from dpdoctor.errors import ExitCode
from dpdoctor.record.basics import Site
from dpdoctor.record.run import Problem, Run, died_of_memory
from dpdoctor.record.trace import Optimizer
from dpdoctor.units import counted, format_size


def problem_of(run: Run) -> Problem | None:
    """Return why the run's figures do not stand for the whole job, or None if it trained and ended well."""
    problem = next(filter(None, (cause(run) for cause in _CAUSES)), None)
    if problem and run.met_out_of_memory and problem.cause not in ("out-of-memory", "out-of-memory-caught"):
        problem.details.append(f"Before that, {_memory_failure(run)[1][0]}")
    return problem


def is_whole(run: Run) -> bool:
    """Return whether the run can be given a verdict."""
    return problem_of(run) is None


def exit_code_without_verdict(run: Run) -> ExitCode:
    """Return the exit code for a command that needs a verdict on the run. It is 0 only if there is one."""
    if is_whole(run):
        return ExitCode.DONE
    return exit_code(run) or (ExitCode.SCRIPT_FAILED if run.met_out_of_memory else ExitCode.NOT_MEASURED)


def not_reached(run: Run) -> list[str]:
    """Return a sentence for each part of the job that may set a higher peak, and that the run did not get to."""
    said = [*who_stands_for_whom(run), *lines_never_run(run), *what_skipping_missed(run)]
    has_loaders = any(trace.loaders for trace in run.processes)
    saw_validation = any(trace.observations.validation_seen for trace in run.processes)
    if run.script.ending == "stopped" and has_loaders and not saw_validation:
        is_cut = run.setup.options and run.setup.options.steps_given and not run.setup.shorten
        advice = " Without --steps, the run skips ahead to reach it." if is_cut else ""
        said.append(f"No validation was seen.{advice}")
    if (once := stepped_once(run)) and run.script.ending in ("stopped", "finished"):
        advice = " Raise --steps." if run.script.ending == "stopped" else ""
        said.append(f"{_named(once[0])} stepped only once, so its state may be missing from the peak.{advice}")
    if any(trace.ending == "running" for trace in run.processes if trace.steps or trace.rank is not None):
        said.append("A process ended before it could save its record, so its figures end at its last saved step.")
    return said


def stepped_once(run: Run) -> list[Optimizer]:
    """Return the optimizers whose state was made too late to be alive in a forward pass."""
    return [found for trace in run.processes for found in trace.optimizers if found.steps == 1 and found.state_bytes]


def _at(file: str | None, line: int | None) -> str:
    return f" at {file}:{line}" if file else ""


def _named(optimizer: Optimizer) -> str:
    return f"{optimizer.type} ({optimizer.site.file}:{optimizer.site.line})" if optimizer.site else optimizer.type


def _seen_so_far(run: Run) -> str:
    return "This is what was seen until then." if run.highest_peak else "No use of a GPU had been recorded yet."


def _interrupted(run: Run) -> Problem | None:
    # With an error, the script had ended already, and it was the run with no limit that was interrupted.
    if run.script.ending != "interrupted" or run.script.error:
        return None
    return Problem("interrupted", f"Interrupted. {_seen_so_far(run)}")


def _hung(run: Run) -> Problem | None:
    if run.script.ending != "hung":
        return None
    return Problem("hung", f"The ranks are stuck, so dpdoctor ended the run. {_seen_so_far(run)}")


def _timed_out(run: Run) -> Problem | None:
    if run.script.ending != "timed-out":
        return None
    errors = (trace.error for trace in run.processes if trace.error and trace.error.type == "KeyboardInterrupt")
    file, line = next(((error.file, error.line) for error in errors), (None, None))
    headline = f"The time limit of --timeout ended the run{_at(file, line)}. {_seen_so_far(run)}"
    advice = f"It had made {counted(run.steps, 'step')}. Unless the script hangs, raise --timeout"
    advice += ", or leave out --values real, which is slow." if run.setup.real_values else "."
    return Problem("timed-out", headline, [advice], file, line)


def _unsupported(run: Run) -> Problem | None:
    obstacle = obstacle_of(run)
    if obstacle is None:
        return Problem("unsupported", "dpdoctor could not go on.") if run.script.ending == "obstructed" else None
    details = []
    if run.script.ending != "obstructed":
        details.append("The script caught the error and went on, so it did not do what it does on real GPUs.")
    is_simulators = obstacle.type == "NotSimulated"
    if is_simulators:
        details.append("The script is not at fault; measure it on real GPUs with --backend cuda.")
    where = f" (at {obstacle.file}:{obstacle.line})" if obstacle.file else ""
    cause = "unsupported" if is_simulators else "dpdoctor"
    return Problem(cause, obstacle.message + where, details, obstacle.file, obstacle.line)


def _out_of_memory(run: Run) -> Problem | None:
    error = run.script.error
    if not run.met_out_of_memory or (error and not run.ran_out_of_memory):
        return None
    site, details = _memory_failure(run)
    details += where_memory_ran_out(run)
    file, line = (error.file, error.line) if error else site or (None, None)
    if run.setup.options and run.setup.options.gpu_memory:
        details.append("--gpu-memory set that limit. Raise it, or make the step smaller.")
    elif run.setup.options and run.setup.options.copied_free_memory:
        details.append("That limit is what this machine's GPUs had free. --gpu-model simulates idle ones.")
    if error:
        return Problem("out-of-memory", f"{_who(run)} ran out of memory{_at(file, line)}.", details, file, line)
    details.append(f"It caught the error that was raised{_at(file, line)}, so the peaks are only of what fitted.")
    return Problem("out-of-memory-caught", "The script ran out of memory and went on.", details, file, line)


def _memory_failure(run: Run) -> tuple[Site | None, list[str]]:
    """Return where memory ran out, and the sentences that say by how much."""
    failures = [
        (process, trace, trace.out_of_memory) for process, trace in enumerate(run.processes) if trace.out_of_memory
    ]
    process, trace, failure = max(failures, key=lambda found: died_of_memory(found[1]))
    device = next((found for found in run.devices if found.seen_as.get(process) == failure.device), highest(run))
    room = f" of its {format_size(device.limit_bytes)}" if device.limit_bytes else ""
    text = (
        f"{gpu_label(run, device)} ran out of memory asking for {format_size(failure.requested_bytes)} more, "
        f"with up to {format_size(device.peak_allocated_bytes)}{room} allocated."
    )
    if stage := trace.observations.out_of_memory_stage:
        text += f" That was in {TITLES[stage]}."
    if device.needed_bytes:
        needs = [f"{TITLES[name]} {format_size(size)}" for name, size in device.needed_by_stage.items()]
        if stage in ("validation", "saving") or device.needed_by_stage.get("training", 0) not in (
            0,
            device.needed_bytes,
        ):
            text += f" With no limit, the stages need: {', '.join(needs)}."
        else:
            text += f" The whole step needs {format_size(device.needed_bytes)} there."
        if device.limit_bytes and device.needed_bytes < device.limit_bytes:
            text += (
                " That would fit, but the allocator's free memory is in pieces too small to use. "
                "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True may help."
            )
    return failure.site, [text]


def _who(run: Run) -> str:
    rank = failed_rank(run)
    return "The script" if rank is None or rank.rank is None else f"Rank {rank.rank}"


def _failed(run: Run) -> Problem | None:
    if (error := run.script.error) is None:
        return Problem("script-failed", "The script failed.") if run.script.ending == "failed" else None
    rank = failed_rank(run)
    own = (rank and rank.error) or error
    where = _at(error.file, error.line)
    if request := request_in(own):
        return Problem("no-stand-in", f"--fake-missing could not go on{where}.", [request], error.file, error.line)
    details = [summary_of(own), *filter(None, [advice_on_missing(run, own)])]
    if suspect := suspect_of(run, own):
        headline = f"The run ended{where}, and {suspect.name} {'is' if suspect.is_certain else 'may be'} the cause."
        return Problem(suspect.cause, headline, [*details, suspect.advice], error.file, error.line)
    # A process that a signal kills saves nothing, so what it had used is not known.
    when = "" if run.highest_peak or error.type.startswith("SIG") else ", before it used a GPU"
    return Problem("script-failed", f"{_who(run)} failed{where}{when}.", details, error.file, error.line)


def _no_gpu(run: Run) -> Problem | None:
    if run.highest_peak:
        return None
    advice = (
        "Check that torch.cuda.is_available() is true here and that the script moves its model to CUDA; with no GPU, "
        "use --backend simulated."
        if run.backend == "cuda"
        else "It was offered simulated ones: check its device option, and that it moves its model with .cuda() or "
        ".to(device)."
    )
    return Problem("no-gpu", "The script never used a GPU, so there is nothing to report.", [advice])


def _no_step(run: Run) -> Problem | None:
    if run.steps:
        return None
    details = ["The script made no backward pass and no optimizer step, so the peaks are not those of training."]
    return Problem("no-step", "No training step was seen.", details + _reasons_to_skip(run))


def _no_update(run: Run) -> Problem | None:
    if (optimizer := idle_optimizer(run)) is None:
        return None
    advice = (
        "If it steps later, raise --steps. Otherwise look in the script's output for errors that it caught."
        if run.script.ending == "stopped"
        else "Look in the script's output for an early exit, or for errors that it caught."
    )
    headline = f"{_named(optimizer)} never stepped."
    details = [f"The peaks lack its state and its temporaries, so they may be too low. {advice}"]
    return Problem("no-update", headline, details + _reasons_to_skip(run), *(optimizer.site or (None, None)))


def _reasons_to_skip(run: Run) -> list[str]:
    """Return what dpdoctor did that may have kept the script from training."""
    said = []
    if any(trace.observations.shortened for trace in run.processes):
        said.append(f"--shorten {run.setup.shorten} may have ended the epochs too early: raise it.")
    if any(guess.kind == "branch" for trace in run.processes for guess in trace.guesses):
        said.append("A branch on made-up values may be the cause: try --values real.")
    return said


# The first that applies is the headline.
_CAUSES: tuple[Callable[[Run], Problem | None], ...] = (
    _interrupted,
    _hung,
    _timed_out,
    _unsupported,
    _out_of_memory,
    _failed,
    _no_gpu,
    _no_step,
    _no_update,
)
