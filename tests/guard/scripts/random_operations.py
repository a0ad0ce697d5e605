"""Does seeded random file operations in one folder for each seed, and prints every outcome."""

import glob
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

NAMES = ["a", "b", "c", "f", "g", "link"]


def write(path, mode, text):
    with open(path, mode) as file:
        file.write(text)
        return file.name


def scan(path):
    with os.scandir(path) as entries:
        return sorted((entry.path, entry.is_symlink(), entry.is_dir(follow_symlinks=False)) for entry in entries)


def describe(path):
    status = os.stat(path)
    return (status.st_mode, status.st_size) if os.path.isfile(path) else "folder"


def save_atomically(path, text, folder):
    descriptor, name = tempfile.mkstemp(dir=folder)
    os.write(descriptor, text.encode())
    os.close(descriptor)
    try:
        os.replace(name, path)
    except OSError as error:
        os.remove(name)
        return error.errno
    return None


def move_through_temp(source, target):
    with tempfile.TemporaryDirectory() as folder:
        try:
            os.rename(source, folder + "/held")
            os.rename(folder + "/held", target)
        except OSError as error:
            return error.errno
    return None


def visit(path):
    start = os.getcwd()
    os.chdir(path)
    try:
        return os.path.relpath(os.getcwd(), start), sorted(os.listdir()), write("f", "a", "visited")
    finally:
        os.chdir(start)


def contents():
    found = []
    for folder, folders, files in os.walk("."):
        for path in (Path(folder, name) for name in folders + files):
            held = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_text()
            found.append((str(path), held))
    return sorted(found)


OPERATIONS = {
    "write": lambda p, q, text: write(p, "w", text),
    "append": lambda p, q, text: write(os.fsencode(p), "a", text),
    "update": lambda p, q, text: write(p, "r+", text),
    "create": lambda p, q, text: write(p, "x", text),
    "read": lambda p, q, text: Path(p).read_text(),
    "touch": lambda p, q, text: Path(p).touch(),
    "truncate": lambda p, q, text: os.truncate(p, 2),
    "chmod": lambda p, q, text: os.path.isfile(p) and os.chmod(p, 0o640),
    "stat": lambda p, q, text: describe(p),
    "exists": lambda p, q, text: (os.path.exists(p), os.path.lexists(p + "/"), os.access(p, os.R_OK)),
    "listdir": lambda p, q, text: sorted(os.listdir(p)),
    "scandir": lambda p, q, text: scan(os.fsencode(p)),
    "glob": lambda p, q, text: (sorted(glob.glob("*/*")), sorted(map(str, Path().glob("*")))),
    "mkdir": lambda p, q, text: os.mkdir(p),
    "makedirs": lambda p, q, text: os.makedirs(p + "/", exist_ok=True),
    "remove": lambda p, q, text: os.remove(p),
    "rmdir": lambda p, q, text: os.rmdir(p),
    "rmtree": lambda p, q, text: shutil.rmtree(p),
    "rename": lambda p, q, text: os.rename(p, q),
    "replace": lambda p, q, text: str(Path(p).replace(q)),
    "copy": lambda p, q, text: shutil.copy2(p, q),
    "symlink": lambda p, q, text: os.symlink(q, p),
    "link": lambda p, q, text: os.link(p, q),
    "atomic": lambda p, q, text: save_atomically(p, text, "."),
    "atomic from temp": lambda p, q, text: save_atomically(p, text, None),
    "through temp": lambda p, q, text: move_through_temp(p, q),
    "chdir": lambda p, q, text: visit(p),
}


def main(base, steps):
    for seed in sorted(os.listdir(base)):
        os.chdir(os.path.join(base, seed))
        chance = random.Random(seed)
        for step in range(steps):
            name = chance.choice([*OPERATIONS, "rename", "rename", "mkdir"])
            p, q = ("/".join(chance.choices(NAMES, k=chance.choice([1, 1, 1, 2, 2, 3]))) for _ in "pq")
            try:
                outcome = OPERATIONS[name](p, q, f"<{step}>")
            except OSError as error:
                outcome = (type(error).__name__, error.errno, error.filename, error.filename2)
            print(seed, step, name, p, q, outcome)
        print(seed, contents())


main(os.getcwd(), int(sys.argv[1]) if sys.argv[1:] else 80)
