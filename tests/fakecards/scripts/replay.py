"""Makes the same random requests of torch's allocator and of the simulated one, and prints what each held.

It starts with the environment's settings. Each argument is a further setting, made while it runs.
"""

import contextlib
import itertools
import json
import random
import sys

import torch

from dpdoctor.backends.allocator_settings import AllocatorSettings
from dpdoctor.backends.simulated.allocator import Allocator, Full

MIB = 2**20
settings = AllocatorSettings.from_environment()
limit = int(settings.memory_fraction * torch.cuda.get_device_properties(0).total_memory)
results, rising_addresses = {}, itertools.count(0, 1 << 40)
for text in ["", *sys.argv[1:]]:
    if text:
        torch._C._accelerator_setAllocatorSettings(text)
        settings = settings.updated(text)
    model, chance, held, real, simulated = Allocator(limit, settings), random.Random(0), [], [], []
    if torch.__version__ >= "2.12":
        # Of two free blocks of one size, these releases take the older segment's. The simulator follows 2.11.
        model.place_segment = lambda size: next(rising_addresses)
    for _ in range(2000):
        if held and chance.random() < 0.45:
            model.free(held.pop(chance.randrange(len(held)))[1])
        else:
            size, tensor, block = int(2 ** chance.uniform(8, 28.5)), None, None
            with contextlib.suppress(torch.OutOfMemoryError):
                tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
            with contextlib.suppress(Full):
                block = model.allocate(size)
            if block is not None:
                held.append((tensor, block))
            del tensor
        real.append([torch.cuda.memory_allocated(), torch.cuda.memory_reserved()])
        simulated.append([model.allocated.current, model.reserved.current])
    results[text] = {"real": real, "simulated": simulated, "failures": model.failures}
    held.clear()
    torch.cuda.empty_cache()
print(json.dumps(results))
