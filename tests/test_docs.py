"""The manual's commands run, its links lead somewhere, and it leaves out no option."""

import ast
import functools
import gzip
import importlib.util
import re
import shlex
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest
import typer
from markdown_it import MarkdownIt

import dpdoctor as package
from dpdoctor.cli.app import app
from dpdoctor.cli.target import TARGET
from dpdoctor.errors import ExitCode
from tests.notebook.cells import write_notebook
from tests.support import DATA, ROOT, dpdoctor, environment

README = ROOT / "README.md"
MANUAL = [README, *sorted(ROOT.glob("docs/*.md")), ROOT / "sample_models" / "README.md", ROOT / "CONTRIBUTING.md"]
RULES = ROOT / "docs" / "rules.md"
COMMAND_LINE = typer.main.get_command(app)

# What is read but not run, by a pattern in its text.
NOT_RUN = {
    r"\b(OPTIONS|COMMAND|NAME|RUN\.json)\b": "a synopsis, with placeholders",
    r"--nnodes|node1\.json": "needs several machines",
    r"^tools/splitgpu/|dpdoctor\.watch\(|^dpdoctor calibrate|--calibration": "needs a real GPU",
    r"^pip install": "installs packages, as tools/check_install does",
    r"^(make|pytest|\.ci/run)\b": "builds the project or runs its tests",
    r"^python (-m tools\.|tools/)": "a maintainer's tool, which needs a GPU, a browser or minutes",
    r" sample_models/": "a model of full size, which takes several times as long as the stand-ins",
}

# Stand-ins for the reader's files. Only `--model` builds an optimizer, whose imports double the cost of a run.
FILES = {
    "net.py": """
from torch import nn

def build():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
""",
    "train.py": """
import argparse, torch

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--config")
batch = parser.parse_args().batch
# A batch of 8 overfills an 11 GiB card and one of 4 does not, so `fit` ends after two runs.
ballast = [torch.empty(batch, 3 * 2**29, dtype=torch.uint8, device=gpu) for gpu in (0, 1)]
model = torch.nn.DataParallel(torch.nn.Linear(4, 2).cuda(), [0, 1])
for samples in torch.utils.data.DataLoader(torch.ones(2 * batch, 4), batch):
    model(samples).sum().backward()
""",
    "train_ddp.py": """
import os, torch

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2).cuda())
for _ in range(2):
    model(torch.rand(2, 4).cuda()).sum().backward()
""",
    "package/__init__.py": "",
    "package/train.py": "import train\n",
}
# Simulated on any machine, with torchrun on a free local port, and nothing written to a CI job's own summary.
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "PET_STANDALONE": "1", "PET_LOCAL_ADDR": "127.0.0.1", "GITHUB_ACTIONS": ""}


class Command(NamedTuple):
    words: tuple[str, ...]
    exit_code: int

    def __str__(self):
        return " ".join(self.words)


@functools.cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(language, pages=MANUAL):
    return [token.content for page in pages for token in tokens(page) if token.info == language]


def after(page, *openers):
    """The text that opens each table cell, heading or the like."""
    return [tokens(page)[place + 1] for place, token in enumerate(tokens(page)) if token.type in openers]


def code_in(inlines):
    return [part.content for inline in inlines for part in inline.children or () if part.type == "code_inline"]


def read_command(line):
    words = shlex.split(line, comments=True)
    # Where the output goes, and the reader's own arguments, do not make it another command.
    words = words[: next((place for place, word in enumerate(words) if word in (">", ">>")), None)]
    stated = re.search(r"#.*exit code (\d+)", line)
    return Command(tuple(word for word in words if word != "--your-args"), int(stated[1]) if stated else 0)


def commands():
    lines = [line for block in blocks("sh") for line in block.splitlines()]
    lines += [line for block in blocks("yaml") for line in re.findall(r"- (?:run: )?((?:dpdoctor|pip) .*)", block)]
    cells = [code for page in MANUAL for code in code_in(after(page, "td_open"))]
    lines += [code for code in cells if code.startswith(("dpdoctor ", "make ", ".ci/"))]
    return [command for command in dict.fromkeys(map(read_command, lines)) if command.words]


def is_run(example):
    return not any(re.search(pattern, str(example)) for pattern in NOT_RUN)


COMMANDS = commands()
# The rules' examples are fragments. The tests of each rule run whole scripts.
EXAMPLES = blocks("python", [page for page in MANUAL if page != RULES])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (settings,) = blocks("toml")
    for name, text in {**FILES, "pyproject.toml": settings}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    write_notebook(folder, FILES["train.py"])
    return folder


@pytest.fixture(scope="module")
def run(folder):
    """Gives a command's exit code. Each runs once, after those that save the runs that it reads."""
    savers = {c.words[c.words.index("--json") + 1]: c.words for c in filter(is_run, COMMANDS) if "--json" in c.words}

    @functools.cache
    def run(words):
        named = " ".join([*words, *blocks("toml")] if "check" in words else words)
        for name, saver in savers.items():
            if name in named and saver != words:
                run(saver)
        # From this process, which saves starting the command line each time.
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ending:
            patch.chdir(folder)
            for name, value in environment(**ENVIRONMENT).items():
                patch.setenv(name, value)
            app(list(words[1:]), prog_name="dpdoctor")
        return ending.value.code

    return run


@pytest.mark.parametrize("command", list(filter(is_run, COMMANDS)), ids=str)
def test_a_command_ends_as_the_manual_says(command, run, folder):
    assert command.words[0] == "dpdoctor", "say in NOT_RUN why this is not run"
    assert run(command.words) == command.exit_code
    for option, value in zip(command.words, command.words[1:], strict=False):
        if option in ("--json", "--html", "--markdown", "--csv", "--trace", "--junit"):
            assert (folder / value).stat().st_size


@pytest.mark.parametrize("command", [command for command in COMMANDS if not is_run(command)], ids=str)
def test_a_command_that_is_not_run_is_still_understood(command):
    words = command.words
    if "dpdoctor" in words:
        # In a synopsis, every optional part is given.
        name, *given = (word.strip("[]") for word in words[words.index("dpdoctor") + 1 :])
        given = ["2" if word in ("N", "SECONDS") else word for word in given]
        context = COMMAND_LINE.commands[name].make_context(name, [word for word in given if word != "OPTIONS"])
        assert context.meta.get(TARGET, True) or context.params["model"], "there is no target"
    if words[0] == "make" and shutil.which("make"):
        subprocess.run([*words, "--dry-run"], cwd=ROOT, capture_output=True, check=True)
    for word in words:
        if word.startswith("tools."):
            assert importlib.util.find_spec(word), word
        if word.startswith(("tools/", "tests/", "sample_models/", ".ci/")):
            assert (ROOT / re.split("[: ]", word)[0]).exists(), word


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_a_python_example_works(example, folder):
    ast.parse(example)
    assert [name for name in re.findall(r"\bdpdoctor\.(\w+)", example) if not hasattr(package, name)] == []
    if is_run(example):
        done = subprocess.run(
            [sys.executable, "-c", f"{example}\nassert result.steps and not result.error, result"],
            cwd=folder,
            env=environment(**ENVIRONMENT),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr


def test_the_examples_of_the_rules_are_python():
    for example in blocks("python", [RULES]):
        ast.parse(example)


def test_no_block_escapes_by_its_language_and_no_excuse_is_stale():
    languages = {token.info for page in MANUAL for token in tokens(page) if token.type in ("fence", "code_block")}
    assert languages <= {"sh", "yaml", "toml", "python", "text", "diff"}
    texts = [*map(str, COMMANDS), *EXAMPLES]
    assert [pattern for pattern in NOT_RUN if not any(re.search(pattern, text) for text in texts)] == []


def test_every_command_that_needs_no_gpu_is_run_at_least_once():
    assert {command.words[1] for command in filter(is_run, COMMANDS)} >= set(COMMAND_LINE.commands) - {"calibrate"}


def test_the_readme_shows_a_real_report(tmp_path):
    (tmp_path / "run.json").write_bytes(gzip.decompress((DATA / "runs" / "format1_cuda.json.gz").read_bytes()))
    report = dpdoctor("report", tmp_path / "run.json").stdout
    _, shown = blocks("text", [README])
    for part in shown.split("...\n"):
        assert part in report


def links(page):
    parts = [part for token in tokens(page) for part in token.children or ()]
    addresses = [part.attrGet("href") or part.attrGet("src") for part in parts]
    return [address.partition("#")[::2] for address in addresses if address and "://" not in address]


def anchors(page):
    """As GitHub makes them from headings."""
    return {
        re.sub(r"[^\w -]", "", heading.content.lower()).replace(" ", "-") for heading in after(page, "heading_open")
    }


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for name, anchor in links(page):
        target = (page.parent / name).resolve() if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page_and_every_picture_is_shown():
    assert {ROOT / name for name, _ in links(README)} >= set(MANUAL) - {README}
    assert {page.parent / name for page in MANUAL for name, _ in links(page)} >= set(ROOT.glob("docs/images/*"))


def options_in(texts):
    return {option for text in texts for option in re.findall(r"(?<![\w-])--[a-z][a-z-]*", text)}


def test_every_option_is_documented_and_the_table_of_options_has_no_others():
    commands = [COMMAND_LINE, *COMMAND_LINE.commands.values()]
    offered = options_in(name for command in commands for option in command.params for name in option.opts) | {"--help"}
    described = options_in(code for page in MANUAL if page != RULES for code in code_in(tokens(page)))
    assert offered - described == set()
    for page in ("commands.md", "ci.md", "sharing.md"):
        cells = code_in(after(ROOT / "docs" / page, "td_open"))
        assert options_in(code for code in cells if code.startswith("--")) - offered == set(), page


def test_every_exit_code_is_documented():
    cells = [cell.content for cell in after(ROOT / "docs" / "commands.md", "td_open")]
    assert [int(cell) for cell in cells if cell.isdigit()] == sorted(ExitCode)
