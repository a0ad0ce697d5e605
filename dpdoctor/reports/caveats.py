"""What a run's figures rest on."""

from __future__ import annotations

from collections import defaultdict

from dpdoctor.analysis import absent_ranks
from dpdoctor.analysis.devices import gpu_label
from dpdoctor.analysis.skipping import what_was_skipped
from dpdoctor.hardware.gpus import MODELS
from dpdoctor.record.run import Device, Run
from dpdoctor.record.trace import PLAIN_LAYERS, Guess
from dpdoctor.reports.wording import place, size_range
from dpdoctor.units import MIB, format_size

# Older run files have the second in the place of a reason.
_NO_DETAIL = ("", "torch.compile ran eagerly")


def caveats(*runs: Run) -> list[str]:
    """Return the caveats of these runs, without repeats."""
    return list(dict.fromkeys(text for run in runs for text in _caveats(run)))


def _caveats(run: Run) -> list[str]:
    said = []
    model, unlisted = MODELS.get(run.setup.gpu_model), run.setup.unlisted_gpu
    if unlisted:
        use = "estimated times" if run.backend == "cuda" else "workspace sizes, kernel choices and times, unchecked"
        said.append(f"{unlisted} is not in dpdoctor's table of GPUs, so {run.setup.gpu_model} stands in for {use}.")
    if calibration := run.setup.calibration:
        said.append(f"Estimated times use the calibration of a machine with {calibration.gpu_name}.")
        if calibration.is_broken:
            said.append("The calibration found a broken link between its GPUs, so a job on several may hang there.")
        elif calibration.slowest_copy is None or calibration.link != run.setup.link:
            said.append(f"It did not measure {run.setup.link} between GPUs, so that link's speed is the table's.")
    if run.backend == "simulated":
        if run.setup.reason:
            said.append(f"Simulated because {run.setup.reason}.")
        if model is not None and not unlisted and not model.checked_on_hardware:
            said.append(f"Workspace sizes and kernel choices were checked on Hopper GPUs only, not on {model.name}.")
        said += _guesses(run) + _ranges(run) + _reserved_range(run) + absent_ranks.caveats_of(run)
        if not run.setup.write_guard and not run.setup.real_values:
            said.append("Writes were allowed: any weights that the script saved are meaningless.")
    said += _trials(run) + _offload(run)
    said += what_was_skipped(run)
    if run.silenced:
        said.append(f"Silenced: {', '.join(dict.fromkeys(finding.rule for finding in run.silenced))}.")
    return said + run.notes


def _offload(run: Run) -> list[str]:
    totals = [
        (sum(each.host_bytes for each in own), sum(each.pinned_bytes for each in own))
        for own in ([each for each in trace.optimizers if not each.delegates] for trace in run.processes)
    ]
    size, pinned = max(totals, default=(0, 0))
    if size < 16 * MIB:
        return []
    holder = "each rank" if sum(total > 0 for total, _ in totals) > 1 else "the process"
    locked = f", of which {format_size(pinned)} is pinned" if pinned else ""
    untimed = " Estimated times leave out the host's arithmetic." if run.backend == "simulated" else ""
    return [
        f"The optimizer runs on the host. There {holder} keeps up to {format_size(size)} of parameters, gradients and "
        f"optimizer state{locked}.{untimed}"
    ]


def _reserved_range(run: Run) -> list[str]:
    ranges = [
        (device.late_reserved_bytes, device.peak_reserved_bytes, device.index)
        for device in run.devices
        if device.late_reserved_bytes and device.late_reserved_bytes > 1.02 * device.peak_reserved_bytes + 32 * MIB
    ]
    if not ranges:
        return []
    high, low, index = max(ranges, key=lambda found: found[0])
    return [
        f"Reserved memory depends on timing, since freed blocks wait for other streams (record_stream). GPU {index} "
        f"reserves {format_size(low)} if it keeps up with the host, and about {format_size(high)} if the host runs far "
        "ahead. A full GPU releases the difference, which costs time."
    ]


def _names_of_skipped(guesses: list[Guess]) -> str:
    names = list(dict.fromkeys(guess.detail for guess in guesses if guess.kind == "skipped"))
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _trials(run: Run) -> list[str]:
    def top_of(device: Device) -> int:
        return device.benchmark_top_bytes or device.benchmark_peak_bytes or 0

    spikes = [device for device in run.devices if top_of(device) > device.peak_allocated_bytes + 32 * MIB]
    if not spikes:
        return []
    bottom = format_size(max(device.benchmark_peak_bytes or device.peak_allocated_bytes for device in spikes))
    top = format_size(max(map(top_of, spikes)))
    if run.backend == "cuda":
        size = top
    elif bottom == top:
        size = f"{top} or more (estimated)"
    else:
        size = f"between {bottom} and {top} (estimated), depending on the engines that cuDNN offers"
    return [
        f"cudnn.benchmark's trials briefly raise the peak to {size}. They shrink when memory is short, so the figures "
        "above leave them out."
    ]


def _ranges(run: Run) -> list[str]:
    labels = defaultdict(list)
    for device in run.devices:
        if device.peak_range_bytes:
            labels[size_range(device.peak_range_bytes)].append(gpu_label(run, device))
    if not labels:
        return []
    ranges = [f"{sizes} on {gpus[0]}{f' and {len(gpus) - 1} more' * (len(gpus) > 1)}" for sizes, gpus in labels.items()]
    return [f"With other values, and so other shapes, the allocated peak could be {'; '.join(ranges[:4])}."]


def _kind(guess: Guess) -> str:
    return "layers" if guess.detail == PLAIN_LAYERS else guess.kind


def _guesses(run: Run) -> list[str]:
    guesses = [guess for trace in run.processes for guess in trace.guesses]

    def places(kind: str) -> str:
        found = list(dict.fromkeys(place(*guess.site) for guess in guesses if _kind(guess) == kind and guess.site))
        return ", ".join(found[:4]) + (f" and {len(found) - 4} more" if len(found) > 4 else "") or "library code"

    def found_in(kind: str) -> list[str]:
        return list(dict.fromkeys(g.detail for g in guesses if g.kind == kind and g.detail not in _NO_DETAIL))

    def details(kind: str) -> str:
        return f" ({'; '.join(found_in(kind)[:3])})" if found_in(kind) else ""

    advice = "--values real computes them on the CPU."
    texts = {
        "shape": f"Made-up values decided a tensor's shape at {places('shape')}. They act like an untrained model's "
        f"(balanced routing, say). {advice}",
        "branch": f"Made-up values decided a branch at {places('branch')}. {advice}",
        "number": "Losses and other numbers that the script read from the GPUs are made up.",
        "compile": f"torch.compile ran eagerly at {places('compile')}{details('compile')}; compiled code uses memory "
        "differently.",
        "plan": f"The code compiled at {places('plan')} follows Inductor's own plan of its memory. Left out: "
        f"{', '.join(['the timing of kernels on their first call', *found_in('plan')])}.",
        "break": f"fullgraph=True met a graph break at {places('break')}{details('break')}. Unless the simulator "
        "caused the break, a real run raises an error there.",
        "kernel": f"An op with no memory model ran at {places('kernel')}; only its results are counted.",
        "layers": f"{PLAIN_LAYERS} at {places('layers')}, as with USE_HUB_KERNELS=NO. Those may take less memory.",
        "skipped": f"Kernels from outside torch were skipped at {places('skipped')}: {_names_of_skipped(guesses)}. The "
        "tensors around them are counted. What they write is made up, also with --values real.",
    }
    return [text for kind, text in texts.items() if any(_kind(guess) == kind for guess in guesses)]
