import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.cases.score import AS_RECORDED

# Torch leaves several hundred thousand objects, and walking them is a quarter of a short script's time. Young objects
# are collected as usual and `gc.collect()` still works; only the automatic full collections and those at exit go.
_FEWER_COLLECTIONS = """
import atexit, gc
gc.set_threshold(*gc.get_threshold()[:2], 1000)
atexit.register(gc.freeze)
"""

# These go first, in this order, so that no core idles at the end while another works through a long file.
_SLOWEST_FILES = """
    simulator/test_cases.py cli/test_fix.py codemod/test_whole_runs.py test_docs.py cli/test_compare.py
    cli/test_launch.py simulator/test_frameworks.py rules/test_rank_data_rules.py cli/test_fit.py simulator/test_ddp.py
    rules/test_loss_on_output_device.py samples/test_causes_and_fixes.py samples/test_memory_samples.py
    cli/test_faults.py codemod/test_loss_patches.py
""".split()


def pytest_configure(config):
    # Or xdist would sort the files by their number of tests, and the slowest have the fewest.
    config.option.loadscopereorder = False


def pytest_collection_modifyitems(items):
    places = {Path(__file__).parent / name: place for place, name in enumerate(_SLOWEST_FILES)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


@pytest.fixture(scope="module", autouse=True)
def quick_interpreters(tmp_path_factory):
    """Applies to every Python that a test starts. A module that tests how scripts start and end overrides it."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(_FEWER_COLLECTIONS, encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])))
        # There is a worker for each core already, and idle threads spin.
        patch.setenv("OMP_NUM_THREADS", "1")
        for name, value in AS_RECORDED.items():
            patch.setenv(name, value)
        yield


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
