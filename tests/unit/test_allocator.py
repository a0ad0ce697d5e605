import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpdoctor.backends.allocator_settings import AllocatorSettings
from dpdoctor.backends.simulated.allocator import Allocator, Full
from tests.support import MIB

SIZES = st.one_of(st.integers(1, MIB + 600), st.integers(MIB, 12 * MIB), st.integers(10 * MIB, 90 * MIB))
ACTIONS = st.lists(st.tuples(st.sampled_from(["take", "take", "free", "empty"]), SIZES, st.integers(0, 1)), max_size=60)
OPTIONS = st.sampled_from(["", "expandable_segments:True", "max_split_size_mb:32", "roundup_power2_divisions:4"])


@settings(max_examples=150, derandomize=True, deadline=None)
@given(ACTIONS, OPTIONS, st.sampled_from([None, 200 * MIB]))
def test_blocks_never_overlap_and_all_memory_comes_back(actions, options, limit):
    memory, held = Allocator(limit, AllocatorSettings().updated(options)), []
    for action, size, stream in actions:
        if action == "take":
            try:
                held.append(memory.allocate(size, stream))
                assert held[-1].size >= size and held[-1].size % 512 == 0
            except Full as full:
                assert memory.reserved.current + full.size > limit
        elif action == "free" and held:
            memory.free(held.pop(size % len(held)))
        elif action == "empty":
            memory.empty_cache()
        assert memory.allocated.current == sum(block.size for block in held) <= memory.reserved.current
        assert limit is None or memory.reserved.current <= limit
        ordered = sorted(held, key=lambda block: block.address)
        assert all(a.address + a.size <= b.address for a, b in itertools.pairwise(ordered))
    for block in held:
        memory.free(block)
    memory.empty_cache()
    assert memory.reserved.current == 0


@pytest.mark.parametrize(
    ("requested", "allocated", "reserved"),
    [(1, 512, 2 * MIB), (MIB, MIB, 2 * MIB), (MIB + 1, MIB + 512, 20 * MIB), (11 * MIB, 12 * MIB, 12 * MIB)],
)
def test_segment_sizes(requested, allocated, reserved):
    memory = Allocator()
    assert (memory.allocate(requested).size, memory.reserved.current) == (allocated, reserved)


def test_a_setting_that_is_not_modelled_or_not_understood_is_kept_by_name():
    text = "max_split_size_mb:lots, roundup_power2_divisions:[64:2,>:4], next_years:[a:1,b:2], expandable_segments:True"
    settings = AllocatorSettings().updated(text)
    assert settings.unmodelled == ("max_split_size_mb:lots", "next_years:[a:1,b:2]") and settings.expandable_segments
    assert [settings.rounded(size * MIB) // MIB for size in (65, 129)] == [96, 160]


def test_the_cache_is_released_before_giving_up():
    memory = Allocator(limit=100 * MIB)
    memory.free(memory.allocate(60 * MIB))
    memory.allocate(80 * MIB)
    assert (memory.retries, memory.failures, memory.reserved.current) == (1, 0, 80 * MIB)
    with pytest.raises(Full):
        memory.allocate(30 * MIB)
    assert memory.failures == 1
