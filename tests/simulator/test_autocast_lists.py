"""The simulator's autocast lists against torch's own."""

import re
from pathlib import Path

import pytest
import torch

from dpdoctor.backends.simulated import autocast
from dpdoctor.compat.torch_names import NEWEST_TESTED

pytestmark = pytest.mark.simulator

LISTS = {
    "LOWER_PRECISION_FP": autocast.TO_HALF,
    "FP32": autocast.TO_FLOAT32,
    "FP32_SET_OPT_DTYPE": autocast.ASK_FOR_FLOAT32,
    "DIFFERENT_REDISPATCH_SIGNATURE": autocast.ADD_FLOAT32,
    "PROMOTE": autocast.TO_WIDEST,
}


def test_every_op_that_cuda_converts_has_a_policy_and_no_other_op_has():
    # The recurrent layers' own kernels convert their weights, and never call `_cudnn_rnn`.
    converted = set(autocast.converted_on_cuda()) - {"_cudnn_rnn"}
    assert converted - autocast.POLICIES.keys() == set()
    # An older torch may not have the op, or not convert it yet.
    if torch.__version__ >= NEWEST_TESTED:
        assert autocast.POLICIES.keys() - converted == set()


@pytest.mark.parametrize("macro", LISTS)
def test_each_op_has_the_policy_that_torchs_header_gives_it(macro):
    header = Path(torch.__path__[0], "include", "ATen", "autocast_mode.h").read_text(encoding="utf-8")
    body = re.search(rf"#define AT_FORALL_{macro}\(_\)(.*?)\n\n", header, re.DOTALL)[1]
    names = re.findall(r'"(\S+)"', body) or [name.replace(", ", ".") for name in re.findall(r"_\(([\w, ]+)\)", body)]
    converted = set(names) & set(autocast.converted_on_cuda())
    assert converted and converted <= set(LISTS[macro])
    assert len({autocast.POLICIES[name] for name in LISTS[macro]}) == 1
