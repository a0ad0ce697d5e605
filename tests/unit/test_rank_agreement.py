from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch.distributed as dist

from dpdoctor.tracker import rank_agreement


@pytest.mark.parametrize(("proposals", "agreed"), [([38, 38, 38], 38), ([38, 38, 0], 0), ([0, 38, 38], 0)])
def test_one_rank_that_cannot_have_light_steps_decides_whenever_it_comes(proposals, agreed):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(partial(rank_agreement.vote, dist.HashStore(), 3), proposals)) == [agreed] * 3


def test_a_rank_that_comes_too_late_gets_the_same_answer(monkeypatch):
    monkeypatch.setattr(rank_agreement, "_MAX_WAIT_SECONDS", 0.01)
    store = dist.HashStore()
    assert [rank_agreement.vote(store, 2, 38) for _ in range(2)] == [0, 0]
