"""Both readers of a loss's graph find the same terms in it."""

import pytest
import torch

from dpdoctor.codemod.experiment.reductions import reductions_of
from dpdoctor.strategies.dp.hooks.results import describe_results


def doubled_often(loss):
    for _ in range(60):
        loss = loss + loss
    return loss


@pytest.mark.parametrize(
    ("loss_of", "kinds", "counts"),
    [
        (lambda x: 0.5 * x.mean() + x.sum(), ["mean", "sum"], [6, 2]),
        (lambda x: 1 - x.mean(), ["mean"], [6, 2]),
        (lambda x: x.sum() / len(x), ["scaled-sum"], [6, 2]),
        (lambda x: x.mean() * len(x), ["mean"], []),
        (lambda x: torch.tensor(2.0) / x.mean(), ["other"], []),
        (lambda x: x.mean() * x.sum(), ["other"], []),
    ],
)
def test_terms(loss_of, kinds, counts):
    losses = [loss_of(torch.ones(rows, requires_grad=True)) for rows in (6, 2)]
    assert [reduction.kind for reduction in reductions_of(losses[0].grad_fn)] == kinds
    assert describe_results(losses, may_read_values=True)[0].counts == counts


def test_a_graph_with_countless_paths_is_given_up():
    loss = doubled_often(torch.ones(2, requires_grad=True).mean())
    assert "other" in {reduction.kind for reduction in reductions_of(loss.grad_fn)}
