"""Says how many or which GPUs would do, where no set-up fits those that were given."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.batch import rows_on_a_gpu
from dpdoctor.analysis.devices import room_on
from dpdoctor.commands.plan.estimates import Estimator
from dpdoctor.commands.plan.recipes import Recipe
from dpdoctor.hardware.gpus import MODELS
from dpdoctor.record.run import Run
from dpdoctor.strategies.dp.memory.room import SAFELY_FULL
from dpdoctor.units import GIB, counted, format_size

_MAX_GPUS = 64
_MAX_MODELS = 3


def shortfall(run: Run, estimator: Estimator, leanest: Recipe, ran_out: bool) -> Iterator[str]:
    """Yield the sentences. `ran_out` says that the leanest set-up was run, so that its need is above the room."""
    used = [device for device in run.devices if device.peak_allocated_bytes]
    room, estimate = min(map(room_on, used)), max(estimator.peaks(leanest))
    need = max(estimate, room) if ran_out else estimate
    what = f"The leanest, {leanest.title}," if leanest.names else "The script as it stands"
    yield f"{what} needs {'over' if need == room else 'about'} {format_size(need)} of a GPU (estimated)."
    enough = need / SAFELY_FULL
    models = sorted(
        (model for model in MODELS.values() if model.memory_bytes - model.context_bytes >= enough),
        key=lambda model: (model.memory_mib, "-" in model.key),
    )
    sizes = {round(model.memory_bytes / GIB): model.key for model in reversed(models)}
    such = ", ".join(sizes[size] for size in sorted(sizes)[:_MAX_MODELS])
    have = f"{format_size(enough)} free" + " each" * (len(used) > 1)
    yield f"{counted(len(used), 'GPU')} with {have} would do" + (f", such as: {such}." if such else ", which none has.")
    if len(used) == 1:
        yield "The script trains on one GPU. In nn.DataParallel, `plan --gpus N` could share it among several."
        return
    times = 2
    while times * len(used) <= _MAX_GPUS and times <= rows_on_a_gpu(run):
        fewer = leanest.with_micro_batches(min(leanest.micro_batches, rows_on_a_gpu(run) // times))
        if max(estimator.peaks(fewer, times)) * need / estimate <= SAFELY_FULL * room:
            yield f"So would {times * len(used)} GPUs like these, if they share the same whole batch."
            return
        times *= 2
    yield "More GPUs like these would not, with this batch."
