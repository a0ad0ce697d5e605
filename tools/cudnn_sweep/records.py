"""Reads the output of the measure tool."""

import gzip
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from math import prod
from pathlib import Path
from typing import Any

from dpdoctor.backends.simulated.cudnn.convolution import Convolution, Direction
from dpdoctor.backends.simulated.cudnn.rnn import Recurrence

Record = dict[str, Any]

ITEMSIZES = {"float32": 4, "float16": 2, "bfloat16": 2}


@dataclass(frozen=True)
class ConvolutionPass:
    conv: Convolution
    direction: Direction
    workspace: int

    @property
    def tensor_bytes(self) -> int:
        return (prod(self.conv.input) + prod(self.conv.weight) + prod(self.conv.output)) * self.conv.itemsize


@dataclass(frozen=True)
class RecurrenceSizes:
    rnn: Recurrence
    reserve: int
    training_workspace: int
    inference_workspace: int
    backward_workspace: int
    weight_buffer: int


def read(paths: Iterable[Path]) -> Iterator[Record]:
    for path in paths:
        with gzip.open(path, "rt") if path.suffix == ".gz" else path.open() as file:
            # A worker that was killed leaves half a line.
            records = (json.loads(line) for line in file if line.endswith("\n"))
            yield from (record for record in records if "error" not in record)


def convolution_of(record: Record) -> Convolution:
    values = {**record, "itemsize": ITEMSIZES[record["dtype"]]}
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
    return Convolution(**{field.name: values[field.name] for field in fields(Convolution)})


def convolution_passes(records: Iterable[Record]) -> Iterator[ConvolutionPass]:
    for record in records:
        if "output" in record:
            conv = convolution_of(record)
            for direction, events in record["events"].items():
                # The workspace is the one block that a call both takes and returns.
                returned = [-size for size, block in events if size < 0 and block >= 0]
                yield ConvolutionPass(conv, direction, max(returned, default=0))


def recurrence_sizes(records: Iterable[Record]) -> Iterator[RecurrenceSizes]:
    for record in records:
        if "mode" in record:
            dtype = record["dtype"]
            values = {**record, "itemsize": ITEMSIZES[dtype], "bfloat16": dtype == "bfloat16"}
            rnn = Recurrence(**{field.name: values[field.name] for field in fields(Recurrence)})
            training, inference, backward = (
                [size for size, _ in record["events"][call] if size > 0]
                for call in ("training", "inference", "backward")
            )
            # The gradient of the weights is as big as their buffer, which bfloat16 layers do not keep.
            weight_buffer = backward[-2] if rnn.bfloat16 else record["weight_buffer"]
            yield RecurrenceSizes(rnn, training[-1], training[-2], inference[-1], backward[-1], weight_buffer)
