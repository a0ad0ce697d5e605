import random

from dpdoctor.analysis.devices import blocks_at_peak
from dpdoctor.backends.base import Allocation, Release, RoleTag
from dpdoctor.record.basics import Site
from dpdoctor.record.trace import Gpu, Span, Trace
from dpdoctor.tracker.allocations import AllocationTracker


def described(allocations, devices=2):
    trace = Trace("host", 1, "3", gpus=[Gpu(index, None, "", 0, ()) for index in range(devices)])
    allocations.describe(trace)
    return trace


def test_a_long_run_keeps_a_bounded_record_that_still_explains_each_peak():
    for seed in range(10):
        chance, allocations, alive, moment, peaks = random.Random(seed), AllocationTracker(), {}, 0, [0, 0]
        for step in range(1, 200):
            events, start = [], moment
            for _ in range(30):
                moment += 1
                if len(alive) > chance.randrange(40):
                    place = chance.choice(list(alive))
                    events.append(Release(moment, *place))
                    del alive[place]
                else:
                    device, size = chance.randrange(2), chance.randrange(1, 1000)
                    alive[device, moment] = size
                    events.append(Allocation(moment, device, moment, size, size))
                    peaks[device] = max(peaks[device], sum(s for (d, _), s in alive.items() if d == device))
            allocations.record([(start, Span("backward", step))], [], events)
        trace = described(allocations)
        assert len(trace.spans) <= 11 and len(trace.blocks) < 400
        assert [sum(block.size for block in blocks_at_peak(trace, gpu)) for gpu in trace.gpus] == peaks


def test_blocks_of_a_step_without_stacks_borrow_their_twins_lines():
    allocations, first, second, call = AllocationTracker(), Site("a.py", 1), Site("a.py", 2), Site("a.py", 9)
    seen = [Allocation(1, 0, 1, 512, 100, first), Allocation(2, 0, 2, 512, 100, second)]
    allocations.record([(0, Span("apply", 2, site=call))], [], seen)
    bare = [Allocation(11, 0, 3, 512, 100), Allocation(12, 0, 4, 512, 100), Allocation(13, 0, 5, 512, 7)]
    allocations.record([(10, Span("apply", 3, site=call, timed=True))], [], bare)
    assert [block.site for block in described(allocations).blocks[2:]] == [first, second, call]


def test_events_fall_into_the_phase_of_their_moment_and_roles_follow_the_address():
    allocations = AllocationTracker()
    events = [
        Allocation(5, 0, 1, 512, 512),
        RoleTag(6, 0, 1, "parameter"),
        Release(7, 0, 1),
        Allocation(15, 0, 1, 512, 512),
        RoleTag(16, 0, 1, "input"),
    ]
    allocations.record([(0, Span("setup", 0)), (10, Span("gather", 1))], [], reversed(events))
    assert [(b.phase, b.role) for b in described(allocations).blocks] == [("setup", "parameter"), ("gather", None)]
