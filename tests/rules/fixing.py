"""Applies a memory finding's printed fix to its script, and compares the two runs."""

import itertools
import json
import re
import socket
import textwrap

import pytest

from tests.support import MIB, finding, profile_file, write_script

# The body of `rank_main` runs once for each GPU, with the variables that torchrun would set.
_RANKS = """
import os

def rank_main(rank, world):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="{port}")
{body}
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(rank_main, ({world},), nprocs={world})
"""


def run_source(folder, source, gpus=2, **options):
    return profile_file(write_script(folder, source), gpus=gpus, **options)


def on_ranks(source, world=2):
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    body = textwrap.indent(textwrap.dedent(source), "    ").replace("import os\n", "pass\n")
    return _RANKS.format(body=body, port=port, world=world)


def swap(source, start, code, lines=1):
    """Puts `code` in place of the line that starts with `start`, and of those after it up to `lines` in all."""
    rows = textwrap.dedent(source).split("\n")
    (place,) = [place for place, row in enumerate(rows) if row.lstrip().startswith(start)]
    indent = rows[place][: -len(rows[place].lstrip())]
    rows[place : place + lines] = textwrap.indent(code, indent).split("\n")
    return "\n".join(rows)


def code_in(fix):
    """The stretches of code between a fix's comments."""
    groups = itertools.groupby(fix.split("\n"), lambda line: line.startswith("#"))
    return ["\n".join(lines) for is_comment, lines in groups if not is_comment]


def paste(source, fix, *starts):
    """Puts each stretch of a fix's code in place of the line that starts with the next of `starts`."""
    for start, code in zip(starts, code_in(fix), strict=True):
        source = swap(source, start, code)
    return source


def prose(fix):
    return " ".join(line.removeprefix("# ") for line in fix.split("\n") if line.startswith("#"))


def run_printed_launch(folder, source, fix, *args, **options):
    """Runs `source` under the torchrun command in `fix`, on a free local port."""
    option, ranks = re.search(r"^# torchrun (\S+) (\d+) ", fix, re.MULTILINE).groups()
    words = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", option, ranks]
    return profile_file("-m", *words, write_script(folder, source), *args, gpus=int(ranks), **options)


def line_text(run, found):
    return run.excerpt((found.file, found.line)).text


def memory_rules(run):
    return [found.rule for found in run.findings if found.kind == "memory"]


def assert_fixed(before, after, rule):
    """The fixed script ran, the finding is gone, and the peak fell by what it promised."""
    found = finding(before, rule)
    assert found.severity == "warning"
    assert after.script.error is None, after.script.error
    assert finding(after, rule) is None
    saved = before.highest_peak - after.highest_peak
    assert saved > 16 * MIB
    assert found.saves_bytes / MIB == pytest.approx(saved / MIB, rel=0.1)


def printed(capfd):
    """The numbers that the script printed last, as a JSON list."""
    return json.loads([line for line in capfd.readouterr().out.splitlines() if line.startswith("[")][-1])
