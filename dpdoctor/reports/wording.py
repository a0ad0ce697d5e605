"""The sentences of a report, whatever it is rendered as."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Sequence

from dpdoctor.hardware.gpus import MODELS
from dpdoctor.record.basics import Site
from dpdoctor.record.run import Device, Run, died_of_memory
from dpdoctor.record.trace import Call, ScriptError, Trace
from dpdoctor.units import GIB, MIB, counted, format_size

_BALANCED = 1.15


def place(file: str | None, line: int | None) -> str:
    return "" if file is None else f"{file}:{line}"


def place_of(site: Site | None) -> str:
    return "" if site is None else place(*site)


def factor_range(factors: Sequence[float]) -> str:
    low, high = (f"{factor:.{2 if factor < 0.1 else 1}f}" for factor in (min(factors), max(factors)))
    return f"{low}×" if low == high else f"{low} to {high}×"


def gpu_label(run: Run, device: Device) -> str:
    several_hosts = len({found.host for found in run.devices}) > 1
    return f"{device.host} GPU {device.index}" if several_hosts else f"GPU {device.index}"


def highest(run: Run) -> Device:
    return max(run.devices, key=lambda device: device.peak_allocated_bytes)


def heading(run: Run) -> list[str]:
    cards = Counter(device.name.removeprefix("NVIDIA ") for device in run.devices)
    hardware = " + ".join(f"{count} × {name}" for name, count in cards.items())
    if run.shares_one_card:
        hardware = f"one {next(iter(cards))} shown as {len(run.devices)}"
    basis = "MEASURED on" if run.backend == "cuda" else "PREDICTED for"
    parts = [f"{basis} {hardware}", shlex.join(run.script.argv), counted(run.steps, "step")]
    call = main_call(run)
    if call is not None:
        chunks = max(call.inputs, key=lambda tensor: tensor.bytes).chunks.values()
        parts.append(f"batch {sum(chunks)} = {' + '.join(map(str, chunks))}")
    return parts


def time_basis(run: Run) -> str:
    if run.backend == "simulated":
        return f"ESTIMATED, over {run.setup.link}"
    return "measured on one shared card: not multi-GPU times" if run.shares_one_card else "measured"


def main_call(run: Run) -> Call | None:
    """The first training call that split something."""
    calls = [call for trace in run.processes for call in trace.calls if call.inputs and len(call.devices) > 1]
    return next((call for call in calls if call.with_gradients), calls[0] if calls else None)


def verdict(run: Run) -> str:
    top = highest(run)
    peak = f"{gpu_label(run, top)} peaks at {format_size(top.peak_allocated_bytes)}"
    idle = [device for device in run.devices if not device.peak_allocated_bytes]
    if run.imbalance is not None:
        peak += f", {run.imbalance:.1f}× the others." if run.imbalance >= _BALANCED else "; the GPUs are balanced."
    else:
        peak += "."
    if top.needed_bytes:
        peak = f"{gpu_label(run, top)} would peak at {format_size(top.needed_bytes)} with no limit."
    elif idle and not run.script.error:
        numbers = ", ".join(str(device.index) for device in idle)
        peak += f" GPU {numbers} holds nothing." if len(idle) == 1 else f" GPUs {numbers} hold nothing."
    loud = [finding for finding in run.findings if finding.severity != "note"]
    savings = [finding.saves_bytes for finding in loud if finding.kind == "memory" and finding.saves_bytes]
    if len(savings) > 1 and run.outlook:
        freed = (
            max(device.needed_bytes or device.peak_allocated_bytes for device in run.devices)
            - run.outlook.peak_allocated_bytes
        )
        return f"{peak} {len(savings)} changes free {format_size(freed)}."
    if savings:
        return f"{peak} One change frees {format_size(savings[0])}."
    return f"{peak} {counted(len(loud), 'finding')} below." if loud else peak


def outlook(run: Run) -> str | None:
    if run.outlook is None:
        return None
    balance = f", and the imbalance {run.outlook.imbalance:.2f}" if run.outlook.imbalance else ""
    peak = format_size(run.outlook.peak_allocated_bytes)
    return f"With the memory warnings cured, the highest peak would be {peak}{balance}."


def obstacle(run: Run) -> ScriptError | None:
    return next((trace.obstacle for trace in run.processes if trace.obstacle), None)


def failed_rank(run: Run) -> Trace | None:
    """The process whose error the script's launcher passed on."""
    error = run.script.error
    failed = [trace for trace in run.processes if trace.error and error and trace.error.line == error.line]
    return min(failed, key=lambda trace: trace.saved_at, default=None)


def summary_of(error: ScriptError) -> str:
    """Torch puts a whole traceback in the message of an error from a replica; its last part is the error."""
    lines = error.message.strip().splitlines()
    if not any(line.startswith(("Original Traceback", "Traceback")) for line in lines):
        return f"{error.type}: {lines[0]}" if lines else error.type
    last_frame = max(
        index for index, line in enumerate(lines) if line.startswith(("  File ", "Original Trace", "Trace"))
    )
    inner = next((line for line in lines[last_frame + 1 :] if line and not line.startswith(" ")), error.type)
    where = lines[0].partition(" in ")[2].rstrip(".") if lines[0].startswith("Caught") else ""
    return f"{inner} (in {where})" if where else inner


def out_of_memory(run: Run) -> str | None:
    for process, trace in enumerate(run.processes):
        failure = trace.out_of_memory
        if failure and died_of_memory(trace):
            device = next((d for d in run.devices if d.seen_as.get(process) == failure.device), highest(run))
            room = f" of its {format_size(device.limit_bytes)}" if device.limit_bytes else ""
            text = (
                f"{gpu_label(run, device)} ran out of memory asking for {format_size(failure.requested_bytes)} more, "
                f"with up to {format_size(device.peak_allocated_bytes)}{room} allocated."
            )
            return (
                f"{text} The whole step needs {format_size(device.needed_bytes)} there."
                if device.needed_bytes
                else text
            )
    return None


def nothing_measured(run: Run) -> str:
    if run.backend == "cuda":
        return (
            "The script never used a GPU, so there is nothing to report. Check that torch.cuda.is_available() is true "
            "here and that the script moves its model to CUDA; with no GPU, use --backend simulated."
        )
    return (
        "The script never used a GPU, so there is nothing to report. It was offered simulated ones: check its "
        "device option, and that it moves its model with .cuda() or .to(device)."
    )


def card_needed(run: Run) -> str | None:
    top = max(run.devices, key=lambda device: device.peak_reserved_bytes + (device.context_bytes or 0))
    if top.context_bytes is None or run.script.error:
        return None
    total = top.peak_reserved_bytes + top.context_bytes
    return f"With its cache and context, {gpu_label(run, top)} needs a card of {-(-total * 10 // GIB) / 10:.1f} GiB."


def caveats(run: Run) -> list[str]:
    """What the figures rest on."""
    said = []
    if run.backend == "simulated":
        model = MODELS.get(run.setup.gpu_model)
        if run.setup.reason:
            said.append(f"Simulated because {run.setup.reason}.")
        if model is not None and not model.checked_on_hardware:
            said.append(f"Workspace sizes and kernel choices were checked on Hopper GPUs only, not on {model.name}.")
        said += _guesses(run)
        if not run.setup.write_guard and not run.setup.real_values:
            said.append("Writes were allowed: any weights that the script saved are meaningless.")
    spikes = [
        device for device in run.devices if (device.benchmark_peak_bytes or 0) > device.peak_allocated_bytes + 32 * MIB
    ]
    if spikes:
        spike = max(device.benchmark_peak_bytes or 0 for device in spikes)
        about = "" if run.backend == "cuda" else " or more (estimated)"
        said.append(
            f"cudnn.benchmark's trials briefly raise the peak to {format_size(spike)}{about}. They shrink when memory "
            "is short, so the figures above leave them out."
        )
    if run.met_out_of_memory and not run.ran_out_of_memory:
        site = next(trace.out_of_memory.site for trace in run.processes if trace.out_of_memory)
        said.append(f"The script ran out of memory at {place_of(site)} and went on; the peaks are of what fitted.")
    if run.steps == 0 and run.script.ending == "finished":
        said.append("No training step was seen: the script made no backward pass and no optimizer step.")
    if run.script.ending == "stopped" and run.processes[0].loaders and not _saw_validation(run):
        advice = "" if run.setup.shorten else " --shorten 3 cuts each loader short, so that the script reaches it."
        said.append(f"No validation was seen.{advice}")
    waiting = [o for trace in run.processes for o in trace.optimizers if o.steps < 2 and o.parameter_sizes]
    if waiting and run.script.ending == "stopped":
        said.append(
            f"{waiting[0].type} ({place_of(waiting[0].site)}) stepped fewer than twice, so its state may "
            "be missing from the peak. Raise --steps."
        )
    if any(trace.ending == "running" for trace in run.processes if trace.steps or trace.rank is not None):
        said.append("A process ended before it could save its record, so its figures end at its last saved step.")
    if run.silenced:
        said.append(f"Silenced: {', '.join(dict.fromkeys(finding.rule for finding in run.silenced))}.")
    return said + run.notes


def _saw_validation(run: Run) -> bool:
    return any(trace.observations.validation_seen for trace in run.processes)


def _guesses(run: Run) -> list[str]:
    guesses = [guess for trace in run.processes for guess in trace.guesses]

    def places(kind: str) -> str:
        found = list(dict.fromkeys(place(*guess.site) for guess in guesses if guess.kind == kind and guess.site))
        return ", ".join(found[:4]) + (f" and {len(found) - 4} more" if len(found) > 4 else "") or "library code"

    advice = "--values real computes them on the CPU."
    texts = {
        "shape": f"Made-up values decided a tensor's shape at {places('shape')}. They act like an untrained model's "
        f"(balanced routing, say). {advice}",
        "branch": f"Made-up values decided a branch at {places('branch')}. {advice}",
        "number": "Losses and other numbers that the script read from the GPUs are made up.",
        "compile": f"torch.compile ran eagerly at {places('compile')}; compiled code uses memory differently.",
        "kernel": f"An op with no memory model ran at {places('kernel')}; only its results are counted.",
    }
    return [text for kind, text in texts.items() if any(guess.kind == kind for guess in guesses)]
