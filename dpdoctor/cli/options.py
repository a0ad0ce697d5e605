"""Declares the options of every command that runs a script."""

from __future__ import annotations

from enum import Enum
from typing import Annotated

import typer


class BackendChoice(str, Enum):
    auto = "auto"
    cuda = "cuda"
    simulated = "simulated"


class ValuesChoice(str, Enum):
    plausible = "plausible"
    real = "real"


Backend = Annotated[
    BackendChoice, typer.Option(help="auto measures if the GPUs are here and idle, and else simulates.")
]
Gpus = Annotated[
    int | None, typer.Option(metavar="N", help="GPUs that the script sees. Default: all real ones, or 4 simulated.")
]
Ranks = Annotated[
    int | None, typer.Option(metavar="N", help="Simulate a job of N ranks. Only as many run as the answer needs.")
]
GpuModel = Annotated[
    str | None, typer.Option(metavar="NAME", help="h200, a100-40, t4, 4090, ... Default: the real GPU, else h100.")
]
GpuMemory = Annotated[
    str | None,
    typer.Option(metavar="SIZE[,SIZE...]", help="What the allocator may take on all GPUs, or on each: 11GiB."),
]
Link = Annotated[
    str | None, typer.Option(metavar="NAME", help="pcie3, pcie4, pcie5 or nvlink. Default: detected, or the model's.")
]
Network = Annotated[
    float | None,
    typer.Option(metavar="GBITS", help="Each node's network, in Gb/s. Default: 100, or a card for each SXM GPU."),
]
Calibration = Annotated[
    str | None, typer.Option(metavar="FILE", help="Estimate times for the machine that `dpdoctor calibrate` measured.")
]
Steps = Annotated[
    str | None,
    typer.Option(metavar="N|all", help="Stop after N training steps. Default: skip through the whole job."),
]
Shorten = Annotated[
    int | None,
    typer.Option(
        metavar="N", min=1, help="End every DataLoader after N batches, so that the script reaches validation."
    ),
]
Ignore = Annotated[list[str] | None, typer.Option(metavar="RULE", help="Silence a rule. Repeat for more.")]
Values = Annotated[ValuesChoice, typer.Option(help="When simulating: real computes every value on the CPU, slowly.")]
Timeout = Annotated[
    float | None, typer.Option(metavar="SECONDS", min=0, help="End the script after this long, and report.")
]
Json = Annotated[
    str | None, typer.Option("--json", metavar="FILE", help="Write the run as JSON; - is standard output.")
]
Html = Annotated[str | None, typer.Option(metavar="FILE", help="Write one self-contained page.")]
Markdown = Annotated[str | None, typer.Option(metavar="FILE", help="Write Markdown, for a pull request or a forum.")]
Csv = Annotated[str | None, typer.Option(metavar="FILE", help="Write the figures as CSV.")]
Trace = Annotated[str | None, typer.Option(metavar="FILE", help="Write a trace that opens in Perfetto.")]
AllowWrites = Annotated[bool, typer.Option("--allow-writes", help="Turn the write guard off.")]
FakeMissing = Annotated[
    bool, typer.Option("--fake-missing", help="Stand in for absent weights, data sets and logging packages.")
]
Assume = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME[:PART]=SHAPE", help="A shape or length of missing data. Repeat for more. Implies --fake-missing."
    ),
]
Model = Annotated[
    str | None,
    typer.Option(
        metavar="FILE.py:NAME|NAME",
        help="In place of a script: your function or class, or a Hugging Face, torchvision or timm model.",
    ),
]
Input = Annotated[
    list[str] | None,
    typer.Option(
        "--input", metavar="[NAME=]SHAPE[:DTYPE[:HIGH]]", help="For --model: one input's whole batch. Repeat for more."
    ),
]
Loss = Annotated[
    str | None, typer.Option(metavar="NAME", help="For --model: cross-entropy (the default), mse or mean.")
]
Optimizer = Annotated[
    str | None, typer.Option(metavar="NAME", help="For --model: sgd, momentum, adam (the default) or adamw.")
]
