"""A DDP job in which one rank sleeps. Usage: straggler.py RANKS none|data|forward|other|logging|once|turns"""

import os
import socket
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

ranks, where = int(sys.argv[1]), sys.argv[2]
WIDTH, SECONDS = 1 << 16, 0.1


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        pause("forward")
        return x * self.weight


def pause(here, slow_rank=1):
    if where == here and dist.get_rank() == slow_rank:
        time.sleep(SECONDS)


def load(number):
    pause("data")
    return torch.ones(16, WIDTH)


def train(rank, port):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", rank=rank, world_size=ranks)
    model = nn.parallel.DistributedDataParallel(Scale().cuda(), [rank])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, x in enumerate(torch.utils.data.DataLoader(range(100), None, collate_fn=load)):
        optimizer.zero_grad()
        loss = model(x.cuda()).sum()
        loss.backward()
        optimizer.step()
        pause("other")
        if where == "logging":
            dist.all_reduce(loss.detach())
            pause("logging")
        pause("once", 1 if step == 3 else None)
        pause("turns", step % ranks)
    dist.destroy_process_group()


if __name__ == "__main__":
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        free_port = probe.getsockname()[1]
    torch.multiprocessing.spawn(train, (free_port,), ranks)
