"""What each tier does with the writes that no Python function makes."""

import os
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from dpdoctor.tracker.guard.diversion.commands import may_write
from tests.guard.conftest import GROUP, USER, needs_root

OVERLAYS = pytest.mark.parametrize(
    "sandbox", ["overlay", pytest.param("overlay-not-root", marks=needs_root)], indirect=True
)

BACKUP_THEN_CLEAR = """
    import os, shutil, subprocess
    shutil.copytree("runs", "previous")
    print({clear} == 0, os.path.exists("runs"), open("previous/best.pt").read())
"""
CLEARS = [
    "os.system('rm -rf runs')",
    "subprocess.call(['rm', '-rf', 'runs'])",
    "subprocess.call('cd runs && rm * && rmdir ../runs', shell=True)",
    "os.spawnlp(os.P_WAIT, 'rm', 'rm', '-rf', 'runs')",
]


@pytest.mark.parametrize("clear", CLEARS)
def test_a_folder_that_is_cleared_after_its_backup_survives(sandbox, clear):
    printed = sandbox.run(BACKUP_THEN_CLEAR.format(clear=clear))
    assert printed == ("True False best\n" if sandbox.tier == "overlay" else "False True best\n")
    is_named = sandbox.tier == "python" or (sandbox.tier == "landlock" and "spawn" not in clear)
    assert bool(sandbox.writes["refused_commands"]) == is_named


def test_commands_that_only_ask_run_and_are_not_listed(sandbox):
    printed = sandbox.run("""
        import os, subprocess
        open("log.txt", "w").close()
        os.system("echo asked | cat; grep nothing runs/best.pt 2>/dev/null")
        subprocess.run(["ls", "runs"], check=True)
    """)
    assert printed == "asked\nbest.pt\n" and sandbox.writes["refused_commands"] == []


@pytest.mark.parametrize(
    "command",
    [
        *("rm -rf runs", "make clean", "git clean -fdx", "git diff --output=x", "./clean.sh", "sh -c 'echo'"),
        *("echo > log.txt", "echo x>>log.txt", "ls; rm x", "ls&&rm x", "ls | xargs rm", "ls\nrm x", "ls # \nrm x"),
        *("echo $(rm x)", 'echo "`rm x`"', "python -I clean.py", "echo 'unclosed", "(rm x)", "ls &>x", "A=/ls rm x"),
    ],
)
def test_a_command_that_may_write_is_known(command):
    assert may_write(command)


@pytest.mark.parametrize(
    "sandbox", ["overlay", pytest.param("overlay-not-root", marks=needs_root), "landlock"], indirect=True
)
def test_the_kernel_stops_what_passes_by_python(sandbox):
    printed = sandbox.run("""
        import ctypes, os, subprocess, sys
        libc = ctypes.CDLL(None)
        for result in (
            libc.truncate(b"log.txt", 0), libc.rename(b"runs/best.pt", b"moved"), libc.unlink(b"latest.pt"),
            libc.mkdir(b"new", 0o777), libc.creat(b"made", 0o666),
            -subprocess.call([sys.executable, "-I", "-c", "open('log.txt', 'a').write('x')"], env={}),
        ):
            print(result >= 0)
    """)
    assert set(printed.split()) == {str(sandbox.tier == "overlay")}


def test_a_server_outside_is_reached_through_its_socket(sandbox):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server:
        server.bind(str(sandbox.base / "socket"))
        sandbox.run("import socket; socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b'hello', '../socket')")
        assert server.recv(9, socket.MSG_DONTWAIT) == b"hello"


def test_a_pipe_that_an_argument_names_leads_outside(sandbox):
    os.mkfifo(sandbox.base / "pipe")
    reader = os.open(sandbox.base / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    sandbox.run("open('../pipe', 'w').write('piped')", "--log=../pipe")
    assert os.read(reader, 9) == b"piped"
    os.close(reader)


def test_shared_memory_works_and_a_data_set_beside_it_is_guarded(sandbox):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        Path(folder, "data").write_text("real")
        for path in (folder, f"{folder}/data") if sandbox.user else ():
            os.chown(path, USER, USER)
        sandbox.run(f"""
            import multiprocessing, os, shutil
            from multiprocessing.shared_memory import SharedMemory
            multiprocessing.Lock()
            SharedMemory(create=True, size=8).unlink()
            assert open("{folder}/data").read() == "real"
            open("{folder}/data", "w").close()
            os.makedirs("{folder}-cache/part")
        """)
        assert Path(folder, "data").read_text() == "real" and not os.path.exists(f"{folder}-cache")


@needs_root
@OVERLAYS
@pytest.mark.parametrize("place", ["data, big:1", "project/data"])
def test_data_on_another_mount(sandbox, place):
    data = sandbox.base / place
    (data / "inner").mkdir(parents=True)
    for path in (data / "features", data / "inner/labels"):
        path.write_text("real")
    sandbox.mounts = [data, data / "inner"]
    sandbox.run(f"""
        import os, shutil, subprocess
        for path in ("{data}/features", "{data}/inner/labels", "{data}/new", "log.txt", "new", "runs/best.pt"):
            subprocess.run(["sh", "-c", 'echo trial > "$0"', path], check=True)
            assert open(path).read() == "trial\\n"
        os.rename("runs", "old")
        shutil.rmtree("old")
        os.remove("latest.pt")
    """)
    assert sum(line.endswith(":real") for line in sandbox.writes["mounted"]) == 3
    assert not any("trial" in line for line in sandbox.writes["mounted"])
    assert sandbox.diverted()["runs"] == ("remove", True) and sandbox.diverted()["log.txt"] == ("write", True)


@needs_root
@pytest.mark.parametrize("sandbox", ["overlay-not-root"], indirect=True)
def test_folders_of_a_group_that_the_user_belongs_to(sandbox):
    (sandbox.base / "lab/results").mkdir(parents=True)
    (sandbox.base / "lab/results").chmod(0o2775)
    sandbox.owners = dict.fromkeys([sandbox.project, *sandbox.project.rglob("*")], (USER, GROUP))
    sandbox.owners |= dict.fromkeys((sandbox.base / "lab", sandbox.base / "lab/results"), (0, GROUP))
    source = """
        import os, subprocess
        assert os.getuid() == 4242
        subprocess.run("echo a >runs/best.pt; echo b >>log.txt; mkdir ../lab/results/mine", shell=True, check=True)
        os.rename("runs", "old")
        assert open("old/best.pt").read() + open("log.txt").read() == "a\\none\\nb\\n"
    """
    sandbox.run(source, "--out", "../lab/results/mine")
    assert not (sandbox.base / "lab/results/mine").exists()


@OVERLAYS
def test_a_process_that_a_service_starts_outside_the_view_is_diverted_and_ends_the_claim(sandbox):
    service = (
        "import json, subprocess, sys; variables = json.load(open('../jobs'));"
        "subprocess.run([sys.executable, '-c', 'open(\"log.txt\", \"w\")'], env=variables); open('../done', 'w')"
    )
    for pipe in ("jobs", "done"):
        os.mkfifo(sandbox.base / pipe)
        (sandbox.base / pipe).chmod(0o666)
    with subprocess.Popen([sandbox.python, "-c", service], cwd=sandbox.project, user=USER if sandbox.user else None):
        sandbox.tier = "python"
        source = "import json, os\njson.dump(dict(os.environ), open('../jobs', 'w'))\nopen('../done').read()"
        sandbox.run(source, "../jobs", "../done")
    assert sandbox.diverted() == {"log.txt": ("write", True)}
