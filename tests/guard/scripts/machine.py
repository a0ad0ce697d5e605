"""Becomes another kind of machine, and then runs a script under the launcher or runs the command line.

The first argument is a JSON object:
  forbid   what a seccomp filter refuses, as a container's does: "unshare", "landlock"
  user     the user and the groups to become
  mounts   folders and files that are each mounted by themselves, with the same contents
  python   the interpreter to start
  result   the descriptor for the launcher's outcome; without it, the other arguments are dpdoctor's
"""

import ctypes
import dataclasses
import errno
import json
import os
import platform
import struct
import subprocess
import sys

from dpdoctor.launch import launcher
from dpdoctor.launch.sandbox import libc, mounts, tiers
from dpdoctor.launch.target import parse_target
from dpdoctor.record.exchange import Settings

CALLS = {"unshare": {"x86_64": 272, "aarch64": 97}[platform.machine()], "landlock": 444}


def forbid(name):
    load_number, jump_if_equal, give, fail, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    steps = [(load_number, 0, 0, 0), (jump_if_equal, 0, 1, CALLS[name]), (give, 0, 0, fail | errno.EPERM)]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *s) for s in [*steps, (give, 0, 0, allow)]))
    no_new_privileges, set_seccomp, by_filter = 38, 22, 2
    libc.call("prctl", no_new_privileges, 1, 0, 0, 0)
    libc.call("prctl", set_seccomp, by_filter, struct.pack("HP", 4, ctypes.addressof(program)), 0, 0)


def main(machine, words):
    if machine["mounts"]:
        mounts.unshare()
    for folder in machine["mounts"]:
        if os.path.isfile(folder):
            mounts.bind(folder, folder)
            continue
        contents = subprocess.run(["tar", "-cC", folder, "."], capture_output=True, check=True).stdout
        mounts.mount("tmpfs", folder, "")
        subprocess.run(["tar", "-xpC", folder], input=contents, check=True)
    os.chdir(os.getcwd())
    if machine["user"]:
        os.fchown(1, machine["user"][0], -1)
        os.setgroups(machine["user"])
        os.setgid(machine["user"][0])
        os.setuid(machine["user"][0])
    for name in machine["forbid"]:
        forbid(name)
    sys.executable = machine["python"]
    if "result" not in machine:
        os.execv(sys.executable, [sys.executable, "-m", "dpdoctor", *words])

    settings = Settings("simulated", "h200", "pcie5", None)
    tiers.set_up(settings)
    outcome = launcher.run(launcher.Job(parse_target(words), settings), None, lambda step: None)
    mounted = subprocess.run(["grep", "-r", "", *machine["mounts"], os.devnull], capture_output=True, text=True)
    result = {"code": outcome.exit_status, "reason": settings.guard_reason, "mounted": sorted(mounted.stdout.split())}
    os.write(machine["result"], json.dumps(result | dataclasses.asdict(outcome.writes)).encode())


main(json.loads(sys.argv[1]), sys.argv[2:])
