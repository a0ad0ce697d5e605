import pytest
import torch

from tests.simulator.names import checks_in


@pytest.mark.simulator
@pytest.mark.parametrize("check", checks_in("cuda_api.py"))
def test_virtual_gpus_behave_like_cuda(outcome, check):
    if check in ("torchscript", "tracing") and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    failure = outcome("cuda_api.py", check)
    assert failure is None, failure
