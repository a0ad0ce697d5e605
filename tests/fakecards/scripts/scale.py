"""A small DataParallel job. The arguments are its device_ids.

With OLD_TORCH set, torch has no UUIDs, as in 2.4, and setting a GPU's memory fraction makes it current, as before 2.10.
"""

import os
import sys
import types

import torch
from torch import nn

if os.environ.get("OLD_TORCH"):
    properties, set_fraction = torch.cuda.get_device_properties, torch._C._cuda_setMemoryFraction

    def without_uuid(device):
        real = properties(device)
        names = ["name", "total_memory", "major", "minor", "multi_processor_count"]
        return types.SimpleNamespace(**{name: getattr(real, name) for name in names})

    def set_fraction_and_device(fraction, device):
        torch._C._cuda_setDevice(device)
        set_fraction(fraction, device)

    torch.cuda.get_device_properties = without_uuid
    torch._C._cuda_setMemoryFraction = set_fraction_and_device


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1 << 18))

    def forward(self, x):
        return x * self.weight


ids = [int(word) for word in sys.argv[1:]] or None
model = nn.DataParallel(Scale().cuda(ids and ids[0]), ids)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x in torch.utils.data.DataLoader(torch.ones(1, 1 << 18).expand(96, -1), 16):
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()
