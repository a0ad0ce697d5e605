"""Times a training script's steps, leaving out the making of its random batches on the host.

It takes command lines from the repository's root, and prints a line of JSON for each.
"""

import contextlib
import io
import itertools
import json
import runpy
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader


def _made_once(make: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    made: dict[str, torch.Tensor] = {}

    def reuse(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs:
            return make(*args, **kwargs)
        if repr(args) not in made:
            made[repr(args)] = make(*args)
        return made[repr(args)]

    return reuse


def step_seconds(job: str) -> list[float]:
    """From the end of each optimizer step to the end of the next, with the GPU drained at both."""
    ends: list[float] = []
    batches = DataLoader.__iter__

    def first_batch_again(loader: DataLoader[Any]) -> Iterator[Any]:
        return itertools.repeat(next(batches(loader)), len(loader))

    def step_ended(*unused: Any) -> None:
        torch.cuda.synchronize()
        ends.append(time.perf_counter())

    with contextlib.ExitStack() as stack:
        for name in ("rand", "randn", "randint"):
            stack.enter_context(mock.patch.object(torch, name, _made_once(getattr(torch, name))))
        stack.enter_context(mock.patch.object(DataLoader, "__iter__", first_batch_again))
        stack.enter_context(mock.patch.object(sys, "argv", job.split()))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(register_optimizer_step_post_hook(step_ended))
        runpy.run_path(sys.argv[0], run_name="__main__")
    return [after - before for before, after in itertools.pairwise(ends)]


if __name__ == "__main__":
    for command in sys.argv[1:]:
        print(json.dumps({"gpu": torch.cuda.get_device_name(), "job": command, "seconds": step_seconds(command)}))
        torch.cuda.empty_cache()
