"""Trains under FSDP; or, given a file, under DDP, and then writes the milliseconds of pieces of work there."""

import json
import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint


def timed(work):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    start.record()
    work()
    end.record()
    return start.elapsed_time(end)


class Layers(nn.Sequential):
    recomputes = False

    def __init__(self):
        super().__init__(*(nn.Linear(4096, 4096, bias=False, device="cuda") for _ in range(6)))

    def forward(self, x):
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=True) if self.recomputes else layer(x)
        return x


def backward_ms(model, batch):
    # The second pass has DDP's lasting buckets.
    return [timed(model(batch).sum().backward) for _ in range(2)][-1]


def pieces(batch):
    large, square = torch.empty(1 << 26, device="cuda"), torch.empty(8192, 8192, device="cuda")

    def beside(waits_first):
        work = dist.all_reduce(large, async_op=True)
        if waits_first:
            work.wait()
        square @ square
        work.wait()

    def never_waits():
        dist.all_reduce(large, async_op=True)
        torch.cuda.synchronize()

    times = {
        "product": timed(lambda: square @ square),
        "all_reduce": timed(lambda: dist.all_reduce(large)),
        "beside": timed(lambda: beside(False)),
        "waits_first": timed(lambda: beside(True)),
        "never_waits": timed(never_waits),
    }
    os.environ["NCCL_P2P_DISABLE"] = "1"
    times["host_all_reduce"], times["host_beside"] = timed(lambda: dist.all_reduce(large)), timed(lambda: beside(False))
    del os.environ["NCCL_P2P_DISABLE"]
    for name in ("plain", "hooked", "recomputed"):
        layers = Layers()
        layers.recomputes = name == "recomputed"
        times[f"{name}_alone"] = backward_ms(layers, batch)
        model = nn.parallel.DistributedDataParallel(layers)
        if name == "hooked":
            model.register_comm_hook(None, allreduce_hook)
        times[name] = backward_ms(model, batch)
    return times


def train(rank, folder, results):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{folder}/store", rank=rank, world_size=2)
    batch = torch.randn(16384, 4096, device="cuda", requires_grad=True)
    model = Layers()
    if results:
        model = nn.parallel.DistributedDataParallel(model)
    else:
        for part in [*model, model]:
            fully_shard(part)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(5):
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    if results:
        times = pieces(batch)
        if rank == 0:
            with open(results, "w") as file:
                json.dump(times, file)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(train, (folder, sys.argv[1] if sys.argv[1:] else None), nprocs=2)
