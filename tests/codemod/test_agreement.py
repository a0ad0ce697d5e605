import math

import pytest
import torch

from dpdoctor.codemod.agreement import compare, has_substance
from dpdoctor.codemod.experiment.conditions import uneven_chunks
from dpdoctor.codemod.experiment.values import digest
from dpdoctor.record.proof import Values

GRADIENT = torch.randn(300, 70, generator=torch.Generator().manual_seed(0))


def values(gradient=GRADIENT, noise=1e-9, loss=2.0, read=5, **more):
    gradients = {0: digest("the gradient of w", gradient), 1: digest("the gradient of b", torch.full((3,), noise))}
    return [
        Values([digest("the loss", torch.tensor(loss))], [gradients], [], [digest("n", torch.tensor(read))], **more)
    ]


def mismatch(**changed):
    return compare(values(), values(**changed), outputs_too=True, same_gpus=True).mismatch


def test_rounding_and_gradients_that_are_only_noise_agree():
    assert mismatch(gradient=GRADIENT * (1 + 1e-6), noise=-3e-9) is None


@pytest.mark.parametrize(
    ("changed", "named"),
    [
        ({"gradient": GRADIENT * 1.01}, "the gradient of w differs by 1.0%"),
        # The norm and the sum are the same.
        ({"gradient": GRADIENT.flip(0)}, "the gradient of w"),
        ({"gradient": GRADIENT.index_fill(0, torch.tensor(0), math.nan)}, "the gradient of w"),
        ({"loss": 2.01}, "the loss"),
        ({"read": 6}, "n differs"),
    ],
)
def test_what_differs_is_named(changed, named):
    assert named in mismatch(**changed)


def test_half_precision_has_its_own_rounding():
    assert mismatch(gradient=GRADIENT * 1.01, precision="bfloat16") is None
    assert mismatch(gradient=GRADIENT * 1.1, precision="bfloat16")


def test_a_run_that_trained_less_does_not_agree():
    assert compare(values(), [Values()], True, True).mismatch == "the number of backward passes differs"


def test_zeros_and_nans_prove_nothing():
    assert has_substance(values())
    assert not has_substance(values(GRADIENT * math.nan, noise=0.0))


@pytest.mark.parametrize(
    ("rows", "chunks"), [(32, [12, 8, 8, 4]), (11, [3, 3, 3, 2]), (8, [3, 2, 2, 1]), (4, None), (9, None)]
)
def test_uneven_chunks_keep_every_row_and_every_gpu(rows, chunks):
    assert uneven_chunks(rows, 4) == chunks
