"""The least that any DDP script does: it spawns its ranks, and each imports torch and builds an optimizer."""

import sys

import torch
import torch.multiprocessing as mp


def build_optimizer(rank):
    torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1)


if __name__ == "__main__":
    mp.spawn(build_optimizer, nprocs=int(sys.argv[1]))
