"""Stands in for the C++ under `torch.cuda` and `torch.accelerator`, so that torch's own Python code runs."""

from __future__ import annotations

import multiprocessing
import types
import uuid
import zlib
from collections.abc import Callable
from typing import Any

import torch

from dpdoctor.backends.allocator_settings import AllocatorSettings
from dpdoctor.backends.simulated.allocator import Gauge
from dpdoctor.backends.simulated.kernels import cublas, recurrent
from dpdoctor.backends.simulated.machine import machine
from dpdoctor.backends.simulated.values.randomness import Generator
from dpdoctor.compat.imports import when_imported
from dpdoctor.compat.patch import replace, wrap

_CUDNN_VERSION = 91900
# Any width will do: the memory clock is worked out from it, so that together they give the GPU's bandwidth.
_BUS_BITS = 1024


def _start() -> None:
    machine.start()
    generators = tuple(Generator(torch.device("cuda", index)) for index in range(len(machine.allocators)))
    # CUDA seeds them at random, so ranks that set no seed differ, forked ones too. These seeds also repeat.
    for generator in generators:
        owner = torch.default_generator.initial_seed(), multiprocessing.current_process().name, generator.device.index
        generator.manual_seed(zlib.crc32(repr(owner).encode()))
    # The real `_cuda_init` leaves them here too.
    replace(torch.cuda, "default_generators", generators)


def _set_device(index: int) -> None:
    if index >= 0:
        machine.thread.device = machine.open_context(index, "set_device()")


def _exchange_device(index: int, opens_context: bool = True) -> int:
    if index < 0:
        return -1
    if opens_context and (index != machine.thread.device or machine.contexts):
        machine.open_context(index, "torch.cuda.device()")
    previous, machine.thread.device = machine.thread.device, machine.resolve_device(index)
    return previous


def _maybe_exchange_device(index: int) -> int:
    return _exchange_device(index, opens_context=False)


def _synchronize(index: int | None = None) -> None:
    machine.clock.synchronise_device(machine.open_context(index, "synchronize()"))


def _gpu_uuid(index: int) -> uuid.UUID:
    return uuid.UUID(int=machine.visible_gpus()[index] + 1)


def _properties(index: int) -> types.SimpleNamespace:
    model = machine.model
    return types.SimpleNamespace(
        name=model.name, major=model.capability[0], minor=model.capability[1], uuid=_gpu_uuid(index),
        total_memory=machine.total_memory(index), multi_processor_count=model.multiprocessors,
        max_threads_per_multi_processor=model.threads_per_multiprocessor, warp_size=32, is_integrated=0,
        is_multi_gpu_board=0, regs_per_multiprocessor=65536, L2_cache_size=50 << 20, gcnArchName=model.name,
        shared_memory_per_block=48 << 10, shared_memory_per_multiprocessor=96 << 10, pci_bus_id=index,
        pci_device_id=0, pci_domain_id=0, shared_memory_per_block_optin=96 << 10, max_threads_per_block=1024,
        clock_rate=1_700_000, memory_bus_width=_BUS_BITS, memory_clock_rate=int(model.bandwidth_gbs * 4e6 / _BUS_BITS),
    )  # fmt: skip


def _memory_info(index: int) -> tuple[int, int]:
    index = machine.open_context(index, "mem_get_info()")
    return max(0, machine.capacity(index) - machine.allocators[index].reserved.current), machine.total_memory(index)


def _gauges(index: int) -> tuple[Gauge, Gauge, Gauge]:
    machine.collect()
    memory = machine.allocators[machine.resolve_device(index)]
    return memory.allocated, memory.reserved, memory.blocks


def _statistics(index: int) -> dict[str, Any]:
    def pools(gauge: Gauge) -> dict[str, dict[str, int]]:
        figures = {
            "current": gauge.current,
            "peak": gauge.peak,
            "allocated": gauge.added,
            "freed": gauge.added - gauge.current,
        }
        return {"all": figures, "large_pool": figures, "small_pool": dict.fromkeys(figures, 0)}

    allocated, reserved, blocks = map(pools, _gauges(index))
    memory, nothing = machine.allocators[index], pools(Gauge())
    return {
        **dict.fromkeys(["allocated_bytes", "active_bytes", "requested_bytes"], allocated),
        **dict.fromkeys(["allocation", "active"], blocks),
        **dict.fromkeys(["segment", "inactive_split", "inactive_split_bytes"], nothing),
        **dict.fromkeys(["oversize_allocations", "oversize_segments"], nothing["all"]),
        "reserved_bytes": reserved,
        "num_alloc_retries": memory.retries,
        "num_ooms": memory.failures,
        "max_split_size": memory.settings.max_split_bytes or -1,
    }


def _reset_peaks(index: int) -> None:
    for gauge in _gauges(index):
        gauge.peak = gauge.current


def _limit_to_fraction(fraction: float, index: int) -> None:
    machine.allocators[index].limit = machine.limit(index, fraction)


def _configure_allocators(text: str) -> None:
    machine.resolve_device(None)
    for memory in machine.allocators:
        memory.settings = memory.settings.updated(text)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


_NATIVE: dict[str, Callable[..., Any]] = {
    "_cuda_init": _start,
    "_cuda_getDeviceCount": lambda: len(machine.visible_gpus(start_driver=True)),
    "_cuda_getDevice _accelerator_getDeviceIndex": lambda: machine.resolve_device(None),
    "_cuda_setDevice": _set_device,
    "_accelerator_setDeviceIndex": lambda index: _set_device(index) if index != machine.resolve_device(None) else None,
    "_cuda_exchangeDevice _accelerator_exchangeDevice": _exchange_device,
    "_cuda_maybeExchangeDevice _accelerator_maybeExchangeDevice": _maybe_exchange_device,
    "_cuda_synchronize _accelerator_synchronizeDevice": _synchronize,
    "_accelerator_isAllocatorInitialized": lambda: machine.started,
    "_accelerator_getMemoryInfo": _memory_info,
    "_accelerator_getDefaultGenerator": lambda index: torch.cuda.default_generators[machine.resolve_device(index)],
    "_cuda_memoryStats _accelerator_getDeviceStats": _statistics,
    "_cuda_resetPeakMemoryStats _accelerator_resetPeakStats": _reset_peaks,
    "_cuda_emptyCache _accelerator_emptyCache": machine.empty_cache,
    "_cuda_setMemoryFraction": _limit_to_fraction,
    "_cuda_getMemoryFraction": lambda index: (machine.allocators[index].limit or 0) / machine.total_memory(index),
    "_accelerator_setAllocatorSettings": _configure_allocators,
    "_cuda_clearCublasWorkspaces": cublas.clear_workspaces,
    "_cuda_getCublasWorkspaceSize": lambda: cublas.workspaces().size,
    "_cuda_getCublasLtWorkspaceSize": lambda: cublas.workspaces().lt_size,
    "_cuda_setCublasWorkspaceSize": lambda size: cublas.set_size("cublas", size),
    "_cuda_setCublasLtWorkspaceSize": lambda size: cublas.set_size("lt", size),
    "_cuda_getAllocatorBackend": lambda: AllocatorSettings.from_environment().backend,
    "_cuda_memorySnapshot": lambda *_: {"segments": [], "device_traces": [[] for _ in machine.allocators]},
    "_cuda_canDeviceAccessPeer": lambda first, second: first != second and machine.costs.links.has_peer_access,
    "_cuda_hasPrimaryContext": lambda index: index in machine.contexts,
    "_cuda_isCurrentStreamCapturing": lambda: False,
    "_cuda_getArchFlags": lambda: "sm_{}{}".format(*machine.model.capability),
    "_cuda_get_cudnn_benchmark_limit": lambda: 10,
    "_cuda_getCompiledVersion": lambda: 13000,
    "_cuda_get_sync_debug_mode": lambda: 0,
    "_cuda_resetAccumulatedMemoryStats _accelerator_resetAccumulatedStats _cuda_ipc_collect _cuda_sleep "
    "_cuda_record_memory_history _cuda_record_memory_history_legacy _cuda_attach_out_of_memory_observer "
    "_cuda_set_cudnn_benchmark_limit _cuda_set_sync_debug_mode _host_emptyCache _accelerator_emptyHostCache": _nothing,
}  # fmt: skip


def _distinct(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a new function that calls `function`. Dynamo refuses one function under two of torch's names."""
    return lambda *args, **kwargs: function(*args, **kwargs)


class _GeneratorType(type):
    def __call__(cls, device: Any = "cpu") -> Any:
        device = torch.device(device)
        return Generator(device) if device.type == "cuda" else torch._C.Generator(device)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch._C.Generator)


def install() -> None:
    _replace_native_functions()
    _replace_driver_libraries()
    _claim_a_cuda_build()
    _hide_other_accelerators()
    # Checks of the build's kernels against the GPU, queued when torch was imported.
    torch.cuda._queued_calls.clear()
    # C++ has no generator for this backend.
    replace(torch, "Generator", _GeneratorType("Generator", (), {"__module__": "torch"}))
    _follow_backward_passes()


def _replace_native_functions() -> None:
    """Replace torch's CUDA bindings. A CPU build lacks them, and a CUDA build's would start the driver."""
    for names, function in _NATIVE.items():
        for name in names.split():
            replace(torch._C, name, _distinct(function))
    # These were bound when torch was imported.
    replace(torch.cuda, "_exchange_device", _distinct(_exchange_device))
    replace(torch.cuda, "_maybe_exchange_device", _distinct(_maybe_exchange_device))
    replace(torch.cuda, "_get_device_properties", _properties)
    replace(torch.cuda, "_is_in_bad_fork", lambda: machine.in_bad_fork)
    replace(torch.cuda.graphs, "_cuda_isCurrentStreamCapturing", lambda: False)


def _replace_driver_libraries() -> None:
    """Replace the CUDA runtime, NVML and NVTX, which would describe the real GPUs or fail without any."""
    runtime = types.SimpleNamespace(
        cudaMemGetInfo=_memory_info, cudaProfilerStart=_nothing, cudaProfilerStop=_nothing,
        cudaError=types.SimpleNamespace(success=None),
    )  # fmt: skip
    replace(torch.cuda, "_cudart", runtime)
    replace(torch.cuda, "_device_count_nvml", lambda: len(machine.visible_gpus()))
    for name in ("utilization", "memory_usage", "temperature", "power_draw", "clock_rate"):
        wrap(torch.cuda, name)(lambda *_, **__: 0)
    markers = dict.fromkeys(["rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA"], _nothing)
    replace(torch.cuda.nvtx, "_nvtx", types.SimpleNamespace(**markers))


def _claim_a_cuda_build() -> None:
    """Report cuDNN and flash attention as available, so that torch's layers allocate as they do with them."""
    for name in ("is_built", "is_flash_attention_available"):
        wrap(torch.backends.cuda, name)(lambda _: True)
    cudnn = torch.backends.cudnn.m  # type: ignore[attr-defined]
    for name, answer in {"is_available": True, "_init": True, "version": _CUDNN_VERSION}.items():
        wrap(cudnn, name)(lambda _, answer=answer: answer)
    wrap(torch, "_use_cudnn_rnn_flatten_weight")(lambda _: True)
    wrap(torch, "_cudnn_rnn_flatten_weight")(lambda _, *args: recurrent.flatten_weights(*args))
    when_imported("torch.backends.cudnn.rnn", lambda module: wrap(module, "get_cudnn_mode")(lambda _, mode: mode))


def _hide_other_accelerators() -> None:
    """Hide Apple's and Intel's GPUs, which Transformers, Accelerate and Lightning would otherwise choose."""
    for backend in (torch.backends.mps, torch.mps, torch.xpu):
        wrap(backend, "is_available")(lambda _: False)
    for backend in (torch.mps, torch.xpu):
        wrap(backend, "device_count")(lambda _: 0)
    # Many scripts take `is_built()` to mean that MPS is there.
    replace(torch._C, "_has_mps", False)


def _follow_backward_passes() -> None:
    @wrap(torch.autograd.function.BackwardCFunction, "apply")
    def on_the_gradients_device(original: Any, node: Any, *gradients: Any) -> Any:
        """Make the gradient's device the current one, as it is in that device's real backward thread."""
        previous = machine.thread.device
        machine.thread.device = next((g.get_device() for g in gradients if getattr(g, "is_cuda", False)), previous)
        try:
            return original(node, *gradients)
        finally:
            machine.thread.device = previous

    @wrap(torch.autograd.graph, "_engine_run_backward", torch.autograd)
    def on_this_thread(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run backward on this thread. The engine sees one device, and would have no thread for the others."""
        with torch.autograd.set_multithreading_enabled(False), machine.streams.backward_pass():
            return original(*args, **kwargs)
