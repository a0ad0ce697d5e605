"""The move from DataParallel to DDP, with Adam's state shared out among the GPUs.

    torchrun --nproc-per-node 4 ddp_sharded_optimizer.py

Plain DDP would give every GPU all of the state and two copies of the gradients. `ZeroRedundancyOptimizer` and
`gradient_as_bucket_view` are what make it smaller than DataParallel.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

# Over all GPUs, as under DataParallel.
BATCH = 64


def build_net():
    torch.manual_seed(0)
    layers = [part for _ in range(8) for part in (nn.Linear(256, 256), nn.GELU())]
    return nn.Sequential(*layers, nn.Linear(256, 10))


def build_data():
    random = torch.Generator().manual_seed(1)
    return TensorDataset(torch.randn(128, 256, generator=random), torch.randint(10, (128,), generator=random))


def train():
    # Before anything else touches CUDA, or every rank leaves something on GPU 0.
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    net, data = build_net().cuda(), build_data()
    model = DistributedDataParallel(net, gradient_as_bucket_view=True)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=1e-3)
    sampler = DistributedSampler(data)
    loader = DataLoader(data, BATCH // dist.get_world_size(), sampler=sampler)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for features, labels in loader:
            optimizer.zero_grad()
            # DDP averages the ranks' gradients, and the sampler gives each rank as many rows.
            loss = F.cross_entropy(model(features.cuda()), labels.cuda())
            loss.backward()
            optimizer.step()
            if dist.get_rank() == 0:
                print(f"loss {loss.item():.4f}")
    dist.destroy_process_group()
    return net


if __name__ == "__main__":
    train()
