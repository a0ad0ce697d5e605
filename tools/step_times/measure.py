"""Records times on a real GPU. With one device it times everything; under splitgpu, only the host's costs."""

import argparse
import json
import platform
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from . import jobs, parts
from .scripts import step_seconds


def _steps(chosen: list[str]) -> Callable[[], Iterator[parts.Row]]:
    def steps() -> Iterator[parts.Row]:
        for job in chosen:
            yield {"job": job, "seconds": step_seconds(job)}
            torch.cuda.empty_cache()

    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    devices = torch.cuda.device_count()
    sections = [parts.wrapper_phases, parts.wrapped_convolutions]
    if devices == 1:
        sections = [_steps(jobs.CASES), parts.python, parts.copies, parts.products, parts.convolutions]
        sections += [parts.recurrences, _steps(jobs.OTHERS)]
    setup = {"gpu": torch.cuda.get_device_name(), "devices": devices, "torch": torch.__version__}
    setup |= {"python": platform.python_version(), "kernel": platform.release()}
    with output.open("w", buffering=1) as lines:
        print(json.dumps({"section": "setup", **setup}), file=lines)
        for section in sections:
            try:
                for row in section():
                    print(json.dumps({"section": section.__name__, **row}), file=lines)
            except Exception:
                # GPU time is scarce, so the other sections still run.
                traceback.print_exc()


if __name__ == "__main__":
    main()
