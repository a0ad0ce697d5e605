"""The probe spares the garbage collector needless work, and the script cannot tell."""

import subprocess
import sys
import textwrap

import pytest

from tests.support import environment

START = "import gc\nfrom dpdoctor.probe import collector\ncollector.spare()\n"
# Stands in for torch: enough lasting objects for several full collections.
LARGE_PACKAGE = "heap = [[] for _ in range(600_000)]\n"


@pytest.fixture(scope="module", autouse=True)
def quick_interpreters():
    """These tests are about the collector's usual behaviour."""


def output_of(folder, source, package="", start=START):
    (folder / "torch.py").write_text(package, encoding="utf-8")
    (folder / "script.py").write_text(start + textwrap.dedent(source), encoding="utf-8")
    command = [sys.executable, "script.py"]
    return subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True, check=True).stdout


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="its collector may be incremental")
def test_full_collections_wait_until_torch_is_imported(tmp_path):
    source = """
    import weakref

    class Node:
        pass

    gc.set_threshold(500, 9, 8)
    node = Node()
    node.itself, garbage = node, weakref.ref(node)
    gc.collect()
    del node
    before = gc.get_stats()[2]["collections"]
    import torch
    after_import = [[] for _ in range(1000)]
    print(gc.get_stats()[2]["collections"] - before, garbage() is None, gc.get_threshold() == (500, 9, 8))
    """
    assert output_of(tmp_path, source, LARGE_PACKAGE).split() == ["1", "True", "True"]
    assert int(output_of(tmp_path, source, LARGE_PACKAGE, start="import gc\n").split()[0]) > 2


def test_a_failed_import_leaves_the_collector_as_it_was(tmp_path):
    source = """
    before = gc.get_threshold()
    try:
        import torch
    except ImportError:
        print(gc.get_threshold() == before)
    """
    assert output_of(tmp_path, source, "raise ImportError") == "True\n"


def test_teardown_is_skipped_when_nothing_depends_on_it(tmp_path):
    start = "import atexit, gc\natexit.register(lambda: print(gc.get_freeze_count() > 1000))\n" + START
    assert output_of(tmp_path, "import torch\nread_only = open(__file__)", start=start) == "True\n"


def test_a_finalizer_in_a_cycle_still_runs_at_exit(tmp_path):
    source = """
    import torch

    class Trainer:
        def __del__(self):
            print("finalized")

    trainer = Trainer()
    trainer.itself = trainer
    """
    assert output_of(tmp_path, source) == "finalized\n"


def test_a_file_left_open_is_still_flushed_at_exit(tmp_path):
    source = """
    import torch

    def keeps_the_globals_in_a_cycle():
        pass

    log = open("log.bin", "wb")
    log.write(b"last line")
    """
    output_of(tmp_path, source)
    assert (tmp_path / "log.bin").read_bytes() == b"last line"
