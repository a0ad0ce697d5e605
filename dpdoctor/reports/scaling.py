"""The part of a report that gives the speed-up on other numbers of GPUs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from dpdoctor.record.run import Run
from dpdoctor.record.scaling import Bound, ScalingPoint
from dpdoctor.reports import wording
from dpdoctor.reports.view import Chart, Part, Table, paragraph
from dpdoctor.strategies.registry import SOURCE, STRATEGIES
from dpdoctor.units import counted, format_seconds

_BOUNDS: dict[Bound, str] = {
    "kernels": "kernels",
    "small-kernels": "small kernels",
    "host": "host",
    "link": "link",
    "uploads": "uploads",
    "data": "data loading",
    "outside-wrapper": "unsplit work",
    "optimizer": "optimizer",
}
# Of the step on one GPU.
_NOTABLE_WAIT = 0.1


def speed_up(run: Run) -> Part | None:
    scaling = run.scaling
    if scaling is None:
        return None
    if not scaling.curves:
        return paragraph(
            f"No speed-up is given, since dpdoctor does not know what bounds this step: {scaling.unknown}."
        )
    own = next(iter(scaling.curves.values()))
    rows = [[f"{point.gpus}{' (this run)' * (point.gpus == scaling.gpus)}"] for point in own[1:]]
    headers, notes = ["GPUs"], [_about_fewer_gpus(run, own)]
    wait = run.step_seconds - run.busy_seconds
    is_loading = wait > _NOTABLE_WAIT * own[0].step_seconds
    for name, points in scaling.curves.items():
        title = STRATEGIES[name].title
        headers += [title, "bound by"]
        for row, point in zip(rows, points[1:], strict=True):
            row += [with_range(point), _bound(point, name)]
        notes += [_about_batches(title, points, is_loading)] if scaling.batch else []
    if is_loading:
        notes.append(
            f"The speed-ups include this machine's wait for data ({format_seconds(wait)}), which DDP's ranks divide "
            "and more workers may remove."
        )
    batch = f"a batch of {scaling.batch:,}" if scaling.batch else "this batch"
    title = f"Speed-up over one GPU at {batch} (estimated, over {run.setup.link})"
    return Chart("speed-up", {"": run}, Table(title, headers, rows, notes=[" ".join(notes)]))


def with_range(point: ScalingPoint) -> str:
    digits = 2 if point.speed_up < 0.5 else 1
    centre, low, high = (f"{value:.{digits}f}" for value in (point.speed_up, *point.speed_up_range))
    return f"{centre}×" if low == high else f"{centre}× ({low}-{high})"


def _bound(point: ScalingPoint, strategy: str) -> str:
    takes_turns = point.bound == "host" and strategy == SOURCE.name
    return "host and GIL" if takes_turns else _BOUNDS[point.bound]


def _about_fewer_gpus(run: Run, points: Sequence[ScalingPoint]) -> str:
    alone = points[0]
    if run.scaling and run.scaling.gpus == 1:
        text = f"On one GPU the step is bound by {_BOUNDS[alone.bound]}."
    elif run.shares_one_gpu:
        text = "These are proportions for separate GPUs, not the shared one."
    else:
        likely = wording.seconds_range(alone.step_range_seconds)
        text = f"One GPU would take {format_seconds(alone.step_seconds)} ({likely}), bound by {_BOUNDS[alone.bound]}."
    too_few = max((point.gpus for point in points if not point.fits), default=0)
    return f"{text} The batch may not fit on {counted(too_few, 'GPU')}." if too_few else text


def _about_batches(title: str, points: Sequence[ScalingPoint], is_loading: bool) -> str:
    steps = list(itertools.pairwise(points))
    paying = list(itertools.takewhile(lambda pair: pair[1].pays_from_batch, steps))
    proviso = ", leaving out the wait for data" * (is_loading or any(point.bound == "data" for point in points))
    if not paying:
        return f"Under {title} a second GPU pays at no batch that fits{proviso}."
    (_, second), *rest = paying
    clauses = [f"Under {title} a second GPU pays from a batch of about {second.pays_from_batch:,}"]
    clauses += [f"{more.gpus} beat {fewer.gpus} from {more.pays_from_batch:,}" for fewer, more in rest]
    clauses += [f"{more.gpus} beat {fewer.gpus} at no batch that fits" for fewer, more in steps[len(paying) :][:1]]
    return f"{', '.join(clauses)}{proviso}."
