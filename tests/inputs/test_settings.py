"""Sizes as people type them, and pyproject.toml as people save it."""

import tempfile
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpdoctor.commands.config import find_config, read_settings
from dpdoctor.commands.settings import Options, make_plan
from dpdoctor.commands.targets import Request
from dpdoctor.errors import BadInput
from dpdoctor.launch.target import Target
from dpdoctor.record.exchange import Exchange
from dpdoctor.units import GIB, MIB, format_size, parse_size

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)

PROJECT = """\
# Réglages
[tool.dpdoctor]
max-peak = "11,000 MiB"
gpu-memory = ["11G", "12 GB"]
targets = ["'mon modèle.py' --batch 8"]
"""
RUN_KEYS = "backend gpus gpu-model gpu-memory link steps shorten timeout ignore".split()
GATE_KEYS = "max-imbalance max-peak fail-on baseline max-growth allow-guesses".split()

nearly_sizes = st.from_regex(r"-?[0-9]{0,19}([,._ ][0-9]{1,3})? ?(k|M|G|T|Gi|MiB|GB|b|%|e9)?,?", fullmatch=True)
words = st.sampled_from(["all", "nan", "inf", "auto", "h200", "PCIe 4.0", "²", "\0"])
scalars = nearly_sizes | words | st.text(max_size=5) | st.integers() | st.floats() | st.booleans() | st.dates()
values = scalars | st.lists(scalars, max_size=3) | st.dictionaries(words, scalars, max_size=1)


@pytest.fixture
def pyproject(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path / "pyproject.toml"


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        *((text, [11 * GIB]) for text in ["11G", "11 GB", "11GiB", "11gib", "11Gi", " 11.0 g ", "11\xa0GiB"]),
        *((text, [11000 * MIB]) for text in ["11000MiB", "11,000 MiB", "11000M"]),
        ("1.125GiB", [1152 * MIB]),
        ("11,000MiB,512MiB, .5G", [11000 * MIB, 512 * MIB, 512 * MIB]),
    ],
)
def test_sizes_as_people_type_them(text, sizes):
    assert read_settings({"gpu-memory": text}, "--") == {"gpu_memory": tuple(sizes)}


@pytest.mark.parametrize(
    ("key", "text", "said"),
    [
        *(("max-peak", text, "is not a size") for text in ["", "11", "-1G", "1e9G", "GiB", "11 gigs"]),
        *(("gpu-memory", text, f"'{text}' is not a size") for text in ["1,5G", "0,500G", "11,12G"]),
        ("max-peak", "0G", "is zero"),
        ("max-peak", "11.000 MiB", "could mark thousands"),
        ("gpu-memory", "11000000000GiB", "over the limit"),
        ("timeout", "nan", "not a number"),
        ("steps", "1" * 5000, "from 1 to 1,000,000,000"),
    ],
    ids=lambda value: value[:15],
)
def test_a_value_that_could_be_misread_is_refused(key, text, said):
    with pytest.raises(BadInput, match=f"--{key}: .*{said}"):
        read_settings({key: text}, "--")


@seeded
@given(st.integers(1, 10**7))
def test_a_size_copied_from_a_report_reads_back(mebibytes):
    assert parse_size(format_size(mebibytes * MIB)) == mebibytes * MIB


def reaches_the_script(planned):
    with tempfile.TemporaryDirectory() as folder:
        Exchange(folder).create(planned)
        return Exchange(folder).settings()


@seeded
@given(st.dictionaries(st.sampled_from([*RUN_KEYS, *GATE_KEYS, "max_peak"]), values, min_size=1, max_size=8))
def test_any_setting_is_refused_or_reaches_the_script_whole(table):
    for key, value in table.items():
        with suppress(BadInput):
            read = read_settings({key: value}, "")
            planned = make_plan(Options(**read if key in RUN_KEYS else {}), Target([], []), None, None).settings
            assert reaches_the_script(planned) == planned


def test_a_size_for_each_gpu_does_not_get_past_the_limit_on_gpus():
    with pytest.raises(BadInput, match="65 sizes, and the limit is 64"):
        make_plan(Options(gpu_memory=(GIB,) * 65), Target([], []), None, None)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_pyproject_as_people_save_it(pyproject, encoding, newline):
    pyproject.with_name("shared.toml").write_text(PROJECT, encoding, newline=newline)
    pyproject.symlink_to("shared.toml")
    project = find_config()
    assert project.settings == {"max_peak": 11000 * MIB, "gpu_memory": (11 * GIB, 12 * GIB)}
    assert project.targets == [(["mon modèle.py", "--batch", "8"], {})]


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda path: path.write_text(PROJECT, "utf-16"), "is not UTF-8"),
        (lambda path: path.write_text(PROJECT, "latin-1"), "is not UTF-8"),
        (lambda path: path.write_text("[tool.dpdoctor]\nmax-peak = 11GiB"), "is not TOML.*line 2"),
        (lambda path: path.symlink_to("gone.toml"), "No such file"),
        (lambda path: path.symlink_to("/dev/zero"), "larger than 16 MiB"),
    ],
)
def test_a_pyproject_that_cannot_be_read_is_never_passed_over(pyproject, make, said):
    make(pyproject)
    with pytest.raises(BadInput, match=said):
        find_config()


def test_a_pyproject_with_slips_is_read_or_refused(pyproject):
    slips = st.sampled_from(["", "\n", *"[]{}\"'=,.\\ 1", "[[", "{run=1},", "[1],", "'--model',", "\ntargets="])

    @seeded
    @given(st.integers(0, len(PROJECT)), st.integers(0, 12), slips)
    def check(place, length, slip):
        pyproject.write_text(PROJECT[:place] + slip + PROJECT[place + length :], "utf-8")
        try:
            for target, _ in find_config().targets:
                Request.from_words(target)
        except BadInput as error:
            assert "pyproject.toml" in error.cause or "In the target" in error.cause

    check()


def test_a_listed_model_takes_its_options_in_any_order():
    assert Request.from_words(["--input", "3x4", "--model", "net.py:Net"]) == Request([], "net.py:Net", ["3x4"])
