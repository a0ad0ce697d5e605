"""Makes a default run cover the whole job, by skipping the middle of its loops. docs/whole-job.md describes it."""

from __future__ import annotations

import contextlib

from dpdoctor.tracker.session import Session
from dpdoctor.tracker.skipping import loaders
from dpdoctor.tracker.skipping.job import Job
from dpdoctor.tracker.skipping.ranges import Ranges


def around_watchers(session: Session) -> contextlib.AbstractContextManager[None]:
    """Install the skipping, if the run has any. The watchers are to be installed inside the block."""
    if session.settings.skips is None:
        return contextlib.nullcontext()
    job = Job(session)
    session.on_phase.append(session.shielded(job.phase_changed))
    session.on_step.append(session.shielded(job.step_began))
    session.wants_another_step = session.shielded(job.wants_another_step)
    session.room_for_light_steps = job.room_for_light_steps
    ranges = Ranges(session, job)
    job.on_pass.append(ranges.pass_began)
    job.lines.listeners.append(ranges.at_line)
    return loaders.patched_around(session, job)
