"""Records each op that some code runs on a GPU, with the time that its kernels take."""

import bisect
import contextlib
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Row = dict[str, Any]
aten = torch.ops.aten


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        on_gpu = value.is_cuda and value.layout == torch.strided
        return {"shape": value.shape, "strides": value.stride(), "dtype": str(value.dtype)[6:]} if on_gpu else None
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    # Step sizes and the like would make equal ops look different.
    return bool(value) if isinstance(value, float) else value if isinstance(value, int) else None


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.rows: list[Row] = []
        self.phase = ""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # cuDNN has a call for each product, and leaves the bias to another kernel.
        if op is aten.convolution.default and args[2] is not None:
            result = self._run(op, [*args[:2], None, *args[3:]], {})
            return self._run(aten.add_.Tensor, [result, args[2].view(-1, *[1] * (result.dim() - 2))], {})
        if op is aten.convolution_backward.default:
            masks, wanted = ([True, False, False], [False, True, False]), args[-1]
            found = [self._run(op, [*args[:-1], masks[x]], {})[x] if wanted[x] else None for x in range(2)]
            others = [0, *range(2, args[0].dim())]
            return *found, self._run(aten.sum.dim_IntList, [args[0], others], {}) if wanted[2] else None
        return op(*args, **kwargs or {}) if op.is_view else self._run(op, args, kwargs or {})

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with self.row(op._schema.name.partition("::")[2], [*args, *kwargs.values()]) as row:
            result = op(*args, **kwargs)
        given = set(map(id, tree_leaves([args, kwargs])))
        row["results"] = _plain([x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and id(x) not in given])
        return result

    @contextlib.contextmanager
    def row(self, name: str, arguments: Any) -> Iterator[Row]:
        is_cudnn = "convolution" in name or "rnn" in name
        tf32 = (torch.backends.cudnn if is_cudnn else torch.backends.cuda.matmul).allow_tf32
        self.rows.append({"op": name, "arguments": _plain(arguments), "results": [], "tf32": tf32, "phase": self.phase})
        with record_function(f"row {len(self.rows) - 1}"):
            yield self.rows[-1]


@contextlib.contextmanager
def _generated_kernels(recorder: Recorder) -> Iterator[None]:
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    original = CachingAutotuner.run

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        with recorder.row("_".join(kernel.inductor_meta["kernel_name"].split("_")[:2]), args):
            return original(kernel, *args, **kwargs)

    with mock.patch.object(CachingAutotuner, "run", run):
        yield


def record(action: Callable[[Recorder], object], alone: contextlib.AbstractContextManager[Any]) -> list[Row]:
    """Return the ops of `action` that launched kernels. `alone` is held while the GPU is in use."""
    recorder = Recorder()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:  # noqa: SIM117
        with alone, _generated_kernels(recorder), recorder:
            action(recorder)
            torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    for index, kernels in _kernels_by_row(events).items():
        recorder.rows[index] |= {"kernels": len(kernels), "microseconds": round(_busy(kernels), 2)}
    return [row for row in recorder.rows if "kernels" in row]


def _kernels_by_row(events: list[Row]) -> dict[int, list[Row]]:
    of_kind = defaultdict(list)
    for event in events:
        of_kind[event.get("cat")].append(event)
    ranges = sorted(
        (x["ts"], x["dur"], int(x["name"][4:])) for x in of_kind["user_annotation"] if x["name"][:4] == "row "
    )
    launched = {x["args"].get("correlation"): x["ts"] for x in of_kind["cuda_runtime"] + of_kind["cuda_driver"]}
    found = defaultdict(list)
    for kernel in of_kind["kernel"] + of_kind["gpu_memcpy"] + of_kind["gpu_memset"]:
        when = launched.get(kernel["args"]["correlation"], 0)
        start, length, index = ranges[bisect.bisect(ranges, when, key=lambda each: each[0]) - 1]
        if start <= when <= start + length:
            found[index].append(kernel)
    return found


def _busy(kernels: list[Row]) -> float:
    """Return the time in which any of them ran. cuDNN runs some side by side."""
    total = reached = 0.0
    for start, end in sorted((kernel["ts"], kernel["ts"] + kernel["dur"]) for kernel in kernels):
        total, reached = total + max(0.0, end - max(start, reached)), max(reached, end)
    return total
