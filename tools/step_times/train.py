"""Trains one network on random data, as in `train.py timm:resnet26 64 224 bf16 adamw`."""

import argparse
import os
import sys
from collections.abc import Sequence

import torch

from tools.step_times.models import build

_OPTIONS = {
    "ieee": "no TF32 for convolutions",
    "tf32": "TF32 for matrix products too",
    "bf16": "autocast",
    "fp16": "autocast with a GradScaler",
    "pure": "bfloat16 weights",
    "nhwc": "channels last",
    "adamw": "AdamW instead of SGD with momentum",
    "fused": "fused AdamW",
    "clip": "clip the gradients' norm",
    "compile": "torch.compile",
    "upload": "upload the batch from pageable memory in each step",
    "item": "read the loss in each step",
    "dp2": "DataParallel on two GPUs",
    "dp4": "DataParallel on four",
    "v7": "cuDNN's older interface, if this process has run no convolution yet",
}


class Training:
    def __init__(self, arguments: Sequence[str]) -> None:
        parser = argparse.ArgumentParser(description=__doc__, epilog=str(_OPTIONS))
        parser.add_argument("model")
        parser.add_argument("batch", type=int)
        parser.add_argument("size", type=int)
        parser.add_argument("options", nargs="*")
        job = parser.parse_args(arguments)
        self.options = options = set(job.options)
        if options - _OPTIONS.keys():
            parser.error(f"The options are {', '.join(_OPTIONS)}.")
        if "v7" in options:
            os.environ["TORCH_CUDNN_V8_API_DISABLED"] = "1"
        self.model, self.batch, self.criterion = build(job.model, job.batch, job.size)
        self.model.train()
        if "pure" in options:
            self.model.bfloat16()
            self.batch = [part.bfloat16() if part.is_floating_point() else part for part in self.batch]
        if "nhwc" in options:
            self.model.to(memory_format=torch.channels_last)
            self.batch[0] = self.batch[0].contiguous(memory_format=torch.channels_last)
        if "upload" not in options:
            self.batch = [part.cuda() for part in self.batch]
        self.weights = list(self.model.parameters())
        self.optimizer: torch.optim.Optimizer = torch.optim.SGD(self.weights, 1e-5, momentum=0.9, weight_decay=1e-4)
        if options & {"adamw", "fused"}:
            self.optimizer = torch.optim.AdamW(self.weights, 1e-5, fused="fused" in options or None)
        self.scaler = torch.amp.GradScaler(init_scale=4.0, enabled="fp16" in options)
        if "compile" in options:
            self.model = torch.compile(self.model)
        if options & {"dp2", "dp4"}:
            self.model = torch.nn.DataParallel(self.model, list(range(2 if "dp2" in options else 4)))

    def forward(self) -> None:
        torch.backends.cudnn.allow_tf32 = "ieee" not in self.options
        torch.backends.cuda.matmul.allow_tf32 = "tf32" in self.options
        dtype = torch.float16 if "fp16" in self.options else torch.bfloat16
        with torch.autocast("cuda", dtype, enabled=bool(self.options & {"bf16", "fp16"})):
            self.loss = self.criterion(self.model, *(part.cuda() for part in self.batch))

    def backward(self) -> None:
        self.scaler.scale(self.loss).backward()

    def update(self) -> None:
        if "clip" in self.options:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.weights, 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        if "item" in self.options:
            self.loss.item()

    def step(self) -> None:
        self.forward()
        self.backward()
        self.update()


if __name__ == "__main__":
    training = Training(sys.argv[1:])
    for _ in range(8):
        training.step()
