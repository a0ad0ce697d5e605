import functools
import shutil
import subprocess

import pytest


@functools.cache
def _has_gpu():
    if not (shutil.which("nvidia-smi") and shutil.which("nvcc")):
        return False
    return subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout.startswith(b"GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs an NVIDIA GPU and nvcc")


@pytest.fixture(scope="module", params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    return request.param
