"""Run files as people save them, past the limits, and damaged."""

import codecs
import gzip
import json
import random
import re
import subprocess
import sys

import jsonschema
import pytest

from dpdoctor.commands.merge import merge_nodes
from dpdoctor.errors import BadInput
from dpdoctor.record import files, unpacking
from dpdoctor.record.basics import Shape, Site
from dpdoctor.record.decoding import decode, json_schema
from dpdoctor.record.encoding import to_json
from dpdoctor.record.files import load, load_run
from dpdoctor.record.limits import MAX_GPUS_IN_A_RUN, MAX_RUN_FILE_BYTES
from dpdoctor.record.trace import Block, Trace
from dpdoctor.strategies.dp.record import WholeArgument
from tests.inputs import damage
from tests.inputs.damage import KINDS, changed, sample, sample_path
from tests.support import DATA, ROOT, dpdoctor, environment

SCHEMA = jsonschema.Draft202012Validator(json.loads((ROOT / "docs" / "run.schema.json").read_text()))
LOG = 'dpdoctor: step 1 done\n{"loss": 0.5, "format": "png"}\nEpoque é 1: 50%|#  |\r'
SAVED_AS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "PowerShell": lambda text: codecs.BOM_UTF16_LE + f"{text}\r\n".encode("utf-16-le"),
    "PowerShell, with a log": lambda text: f"{LOG}{text}\r\n".encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "pretty, sorted, CRLF": lambda text: pretty(text, sort_keys=True).replace("\n", "\r\n").encode(),
    "inside a Latin-1 log": lambda text: f"{LOG}{text}\n\nGPU 0 peaks at {{...}}\n".encode("latin-1"),
    "pretty, after a log": lambda text: (LOG + pretty(text)).encode(),
    "timestamped": lambda text: f"10:00:01Z start\n10:00:02Z out: {text}\n".encode(),
}


def pretty(text, **options):
    return json.dumps(json.loads(text), indent=2, ensure_ascii=False, **options)


def holds(whole, part):
    if isinstance(part, dict):
        return all(holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.fixture
def file(tmp_path):
    return tmp_path / "mon essai é.json"


@pytest.mark.parametrize("path", sorted((DATA / "runs").glob("format*")), ids=lambda path: path.name)
def test_every_sample_opens_whole_and_is_valid_by_the_schema(path):
    saved = json.loads(gzip.decompress(path.read_bytes()))
    assert holds(json.loads(to_json(load(path))), saved)
    SCHEMA.validate(saved)


def test_the_published_schema_is_current():
    assert json.loads(json_schema()) == SCHEMA.schema, "Run `make docs`."
    SCHEMA.check_schema(SCHEMA.schema)


def test_the_schema_takes_what_is_written_today_and_refuses_damage():
    written = json.loads(to_json(load(sample_path("run"))))
    SCHEMA.validate(written)
    assert not SCHEMA.is_valid(changed(written, ("processes", 0, "blocks", "size", 0), -1))


def test_an_undecodable_file_name_survives_saving(file):
    run = load_run(sample_path("run"))
    trace, name = run.processes[0], "caf\udce9.py"
    run.script.argv, trace.blocks[0].site = [name], Site(name, 1)
    trace.observations.passes[0].whole = [WholeArgument(name, name, arrays={name: Shape((1,), "int64")})]
    file.write_text(to_json(run))
    assert load(file) == run


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_result_has_a_sample_that_every_command_reads(kind):
    assert type(load(sample_path(kind))) is KINDS[kind]
    damage.use_in_every_way(sample_path(kind), load_run(sample_path("run")))


@pytest.mark.parametrize("kind", ["run", "compare"])
@pytest.mark.parametrize("how", SAVED_AS)
def test_a_result_is_the_same_however_it_was_saved(file, how, kind):
    file.write_bytes(SAVED_AS[how](json.dumps(sample(kind))))
    saved = load(file)
    assert saved == load(sample_path(kind))
    assert kind == "run" or list(saved.runs) == list(saved.arms) == ["single", "dp", "ddp"]


def test_compare_takes_gzipped_runs_and_links(file):
    file.symlink_to(sample_path("fix"))
    done = dpdoctor("compare", sample_path("run"), file)
    assert done.returncode == 0 and "The highest peak fell by 314 MiB, to 257 MiB." in done.stdout


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda content: b"\n", "is empty"),
        (lambda content: content[:-100], "cut short: see line 1"),
        # Whole runs are left inside, and none may pass for the result.
        (lambda content: content[5:], "not JSON"),
        (lambda content: content + b"\n" + content, "more than one result"),
        (lambda content: gzip.compress(content)[:-100], "gzip file that is damaged"),
        (lambda content: b"[" * 100_000, "not JSON"),
        (lambda content: b'{"format": 2, "renamed": {}}', "Upgrade dpdoctor"),
    ],
)
def test_a_spoiled_file_gets_its_cause_named(file, spoil, said):
    file.write_bytes(spoil(json.dumps(sample("compare")).encode()))
    with pytest.raises(BadInput, match=said):
        load(file)


def test_a_huge_or_endless_file_is_not_read_whole(file, monkeypatch):
    with pytest.raises(BadInput, match="not JSON"):
        load("/dev/zero")
    with file.open("wb") as sparse:
        sparse.truncate(MAX_RUN_FILE_BYTES + 1)
    with pytest.raises(BadInput, match="larger than 512 MiB"):
        load(file)
    monkeypatch.setattr(unpacking, "MAX_RUN_FILE_BYTES", 2**21)
    file.write_bytes(gzip.compress(b" " * 2**22))
    with pytest.raises(BadInput, match="larger than"):
        load(file)
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as endless, pytest.raises(BadInput, match="larger than"):
        load(f"/dev/fd/{endless.stdout.fileno()}")


def test_the_limits_on_gpus_and_events(file, monkeypatch):
    file.write_text(json.dumps(changed(sample("fit"), ("run", "devices"), [{}] * (MAX_GPUS_IN_A_RUN + 1))))
    with pytest.raises(BadInput, match=r"length <= 4096 - at `\$.run.devices`"):
        load(file)
    runs = load(sample_path("compare")).runs.values()
    events = sum(len(trace.blocks) + len(trace.spans) for run in runs for trace in run.processes)
    monkeypatch.setattr(files, "MAX_EVENTS", events)
    load(sample_path("compare"))
    monkeypatch.setattr(files, "MAX_EVENTS", events - 1)
    with pytest.raises(BadInput, match=f"{events:,} blocks and spans"):
        load(sample_path("compare"))


@pytest.mark.parametrize(
    ("path", "value", "said"),
    [
        (
            ("before", "devices", 0, "peak_allocated_bytes"),
            1,
            "allocated_bytes - at `$.before.devices[0].at_peak`",
        ),
        (("after", "devices", 1, "seen_as"), {"0": 0}, "do not match the processes - at `$.after.devices`"),
        (("after", "processes", 0, "blocks", "device", 0), 2, "is not there - at `$.after.processes[0].blocks`"),
        (("after", "processes", 0, "spans", 3, "seconds"), 1e308, "at `$.after.processes[0].spans[3].seconds`"),
        (("after", "steps"), "3", "Expected `int`, got `str` - at `$.after.steps`"),
        (("after", "steps"), 2**70, "got `NumberOutOfRange` - at `$.after.steps`"),
        (("after", "imbalance"), float("nan"), "got `NumberOutOfRange` - at `$.after.imbalance`"),
        (("after", "processes", 0, "blocks", "size", 5), -1, ">= 0 - at `$.after.processes[0].blocks.size[5]`"),
        (("after", "processes", 0, "blocks", "born"), [], "differ in length - at `$.after.processes[0].blocks`"),
        (("after", "processes", 0, "blocks", "role", "values"), [], "no value - at `$.after.processes[0].blocks`"),
    ],
)
def test_damage_is_named_by_its_place(file, path, value, said):
    file.write_text(json.dumps(changed(sample("fix"), path, value)))
    with pytest.raises(BadInput, match=re.escape(said)):
        load(file)


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_result_is_refused_or_goes_through_every_command(file, kind):
    whole, sound, chance, shown = sample(kind), load_run(sample_path("run")), random.Random(0), 0
    for paths in chance.sample(damage.places(whole), 25):
        path = chance.choice(paths)
        value = chance.choice([*damage.replacements(damage.at(whole, path)), chance.choice(damage.UNLIKE)])
        file.write_text(json.dumps(changed(whole, path, value)))
        try:
            load(file)
        except BadInput as error:
            assert file.name in str(error)
            continue
        shown += 1
        damage.use_in_every_way(file, sound)
        if kind == "run" and shown % 3 == 0:
            damage.merge_with_itself(file)
    assert 5 < shown < 25


def test_a_merged_run_keeps_its_hosts_when_it_is_merged_again():
    nodes = [load_run(sample_path("run")) for _ in range(3)]
    for rank, node in enumerate(nodes):
        node.processes[0].rank = rank
        for part in *node.processes, *node.devices:
            part.host = "abc"[rank]
    merged = merge_nodes([nodes[2], merge_nodes(nodes[:2])])
    assert [f"{device.host}{device.index}" for device in merged.devices] == ["a0", "a1", "b0", "b1", "c0", "c1"]


def test_the_scripts_process_writes_a_trace_without_the_decoding_library():
    code = """if True:
        import sys
        sys.modules["msgspec"] = None
        from dpdoctor.record.exchange import Trace, to_json
        from dpdoctor.record.trace import Block
        trace = Trace("host", 1, "3.10")
        trace.blocks.append(Block(0, 512, 4, 1, None, "forward", 1))
        print(to_json(trace))
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, env=environment())
    assert decode(Trace, json.loads(done.stdout)).blocks == [Block(0, 512, 4, 1, None, "forward", 1)]
