"""The cost of collectives, their overlap with kernels, and what a report says of them."""

import statistics
from dataclasses import replace

import pytest

from dpdoctor.analysis.communication import summarize_communication
from dpdoctor.backends.simulated.clock import Clock
from dpdoctor.backends.simulated.intervals import Intervals
from dpdoctor.commands.config import read_settings
from dpdoctor.errors import BadInput
from dpdoctor.hardware.gpus import MODELS
from dpdoctor.hardware.links import LINKS, Links
from dpdoctor.record.collectives import Collective, CollectiveLog, Group
from dpdoctor.record.run import FORMAT, Communication, Phase, Run, Script, Setup
from dpdoctor.record.trace import Gpu, Span, Trace
from dpdoctor.record.work import Work
from dpdoctor.reports import communication
from tools.link_times import compare

GB = 1e9
GROUP = -1


def links(gpu, link=None, **given):
    return Links(MODELS[gpu], LINKS[link or MODELS[gpu].link], **given)


@pytest.mark.parametrize(
    ("kind", "sent"),
    [("all_reduce", 1.75), ("all_gather", 0.875), ("reduce_scatter", 0.875), ("all_to_all", 0.875), ("broadcast", 1)],
)
def test_a_large_collective_runs_at_the_bus_bandwidth(kind, sent):
    assert links("h100").collective(kind, 8 * GB, 8).link == pytest.approx(8 * sent / 360, rel=0.01)
    assert links("h100").collective(kind, 8 * GB, 1) == Work()


def test_a_small_all_reduce_takes_the_rings_latency_or_between_nodes_the_trees():
    assert links("4090").collective("all_reduce", 8, 8).link == pytest.approx(42e-6, rel=0.01)
    cluster = links("h100", ranks_per_node=8)
    assert cluster.collective("all_reduce", 8, 1024).link < 200e-6 < cluster.collective("all_gather", 8, 1024).link


def test_more_v100s_bring_more_links():
    two, eight = (links("v100-16").collective("broadcast", GB, ranks).link for ranks in (2, 8))
    assert two == pytest.approx(3 * eight, rel=0.01)


def test_geforce_cards_copy_through_the_host_unless_they_have_a_bridge():
    assert [links(*each).has_peer_access for each in [("4090",), ("3090", "nvlink"), ("a6000",)]] == [False, True, True]
    assert links("4090").peer_copy(GB).link > links("a6000").peer_copy(GB).link
    assert links("4090").host_copy(GB, True) == links("a6000").host_copy(GB, True)
    # The variable changes only NCCL.
    disabled = links("h100", nccl_p2p_disabled=True)
    assert (disabled.nccl_link.name, disabled.peer_copy(GB)) == ("pcie5 through the host", links("h100").peer_copy(GB))


def test_the_network_counts_only_between_nodes_and_is_shared_by_a_nodes_ranks():
    slow = links("h100", ranks_per_node=8, network_gbits=100)
    assert slow.collective("all_gather", GB, 8) == links("h100").collective("all_gather", GB, 8)
    assert slow.collective("broadcast", GB, 16).link == pytest.approx(1 / 11.25, rel=0.01)
    # One rank on each node, as in a mesh's outer dimension.
    assert slow.collective("broadcast", GB, 2, nodes=2).link == pytest.approx(8 / 11.25, rel=0.01)
    assert slow.collective("all_to_all", GB, 16).link == pytest.approx(4 / 11.25, rel=0.01)
    assert [links(gpu, ranks_per_node=8).node_gbits for gpu in ("h100", "a100-80", "l40s")] == [3200, 1600, 100]


@pytest.mark.parametrize("value", [0, -1, "fast", float("nan"), float("inf")])
def test_a_network_needs_a_speed(value):
    with pytest.raises(BadInput, match="network"):
        read_settings({"network": value}, "--")


def test_a_backward_pass_hides_at_most_all_buckets_but_the_last():
    size = 10 * 25 * 2**20
    total, exposed = links("a6000").gradient_all_reduce(size, 2, 1.0)
    assert exposed == pytest.approx(total / 10)
    assert links("a6000").gradient_all_reduce(size, 2, total / 2)[1] == pytest.approx(0.55 * total)
    for gpu, ranks in [("4090", 2), ("a6000", 4)]:
        total, exposed = links(gpu).gradient_all_reduce(size, ranks, 1.0)
        assert exposed == total


def test_published_ddp_steps():
    factors = {
        use: [compare.factor_off(row) for row in compare.rows() if row["use"] == use] for use in ("seen", "unseen")
    }
    assert max(factors["seen"]) < 1.1
    assert statistics.median(factors["unseen"]) < 1.05 and max(factors["unseen"]) < 1.7


def test_intervals_merge_and_return_what_is_new():
    busy = Intervals()
    assert [busy.add(*each) for each in [(4, 5), (1, 2), (7, 7)]] == [[(4, 5)], [(1, 2)], []]
    assert (busy.within(1.5, 4.25), busy.within(2, 4), busy.within(6, 9)) == (0.75, 0, 0)
    assert busy.add(0, 4.5) == [(0, 1), (2, 4)]
    assert (busy.add(1, 2), busy.within(-1, 9)) == ([], 5)


@pytest.mark.parametrize(("overlaps", "end", "hidden"), [(True, 4.0, 2.0), (False, 6.0, 0.0)])
def test_a_collective_is_hidden_by_later_kernels(overlaps, end, hidden):
    clock = Clock()
    clock.launch(0, Work(arithmetic=1.0), False)
    done = clock.collective(0, GROUP, Work(link=3.0), overlaps)
    clock.launch(0, Work(arithmetic=2.0), False)
    clock.follow(0, done)
    assert (clock.reached(0), clock.read().work[0].hidden) == (end, hidden)


def test_kernels_do_not_delay_another_stream_that_only_waits():
    current = [1]
    clock = Clock(lambda device: current[0])
    clock.follow(0, clock.collective(0, GROUP, Work(link=5.0), True))
    clock.launch(0, Work(arithmetic=1.0), False)
    current[0] = 0
    clock.launch(0, Work(arithmetic=4.0), False)
    assert (clock.mark(0, 1).seconds, clock.reached(0), clock.read().work[0].hidden) == (6.0, 4.0, 4.0)


def test_a_measured_run_gives_its_collectives_and_no_time():
    log = CollectiveLog(1, 0, groups=[Group("0", [0, 1]), Group("1", [0])])
    log.collectives = [Collective(index, index // 2, index, "all_reduce", 2**20) for index in range(3)]
    trace = Trace("host", 1, "3.11", gpus=[Gpu(0, "a", "H200", 1, (9, 0))], collectives=log, steps=2)
    trace.spans = [Span("backward", 2, collectives=[0, 1, 2])]
    run = Run(
        FORMAT,
        "cuda",
        Script([]),
        Setup("0", "h200", "nvlink"),
        processes=[trace],
        phases=[Phase("backward", 1.0, None)],
    )
    run.communication = summarize_communication(run)
    assert run.communication == Communication(2, 2 * 2**20)
    (note,) = communication.notes(run)
    assert note.startswith("A step issues 2 collectives on 2") and note.endswith("was not measured by itself.")

    def ending(exposed):
        return communication.notes(replace(run, communication=Communication(0.0, 0, 0.5, exposed, "pcie4")))[0]

    assert ending(0.0) == "Estimated communication: 500 ms a step over pcie4. Kernels hide nearly all of it."
    assert ending(0.5).endswith("All of it is exposed, with no kernel beside it: 50% of the step.")
