"""Ports a script whose framework sets up DDP itself. That takes a launch command, or one argument."""

from __future__ import annotations

from dataclasses import dataclass

import libcst as cst

from dpdoctor.codemod.arguments import set_arguments, settings_call
from dpdoctor.codemod.syntax.source import NoPatch, keyword, last_name
from dpdoctor.strategies.ddp.porting.script import Script

# Trainer and Lightning come first, since they may run on Accelerate.
_TITLES = {
    "transformers": "Trainer",
    "lightning": "Lightning",
    "pytorch_lightning": "Lightning",
    "accelerate": "Accelerate",
}


@dataclass(frozen=True)
class FrameworkPort:
    title: str
    ranks: int


def port_framework(script: Script, shards_optimizer: bool) -> FrameworkPort | None:
    """Make the edit that the script's framework needs. Return None if the script runs its own loop."""
    traces, facts = script.study.run.processes, script.facts
    title = next((title for name, title in _TITLES.items() if any(name in t.frameworks for t in traces)), None)
    if title is None:
        return None
    if shards_optimizer:
        raise NoPatch(f"{title} builds or wraps the optimizer itself. Shard it with {title}'s own option for FSDP.")
    if any(last_name(call) == "DataParallel" for use in facts.wrappers for _, call in script.calls_at(use.stack[0])):
        raise NoPatch(f"{title} sets up DDP itself. Take the script's own DataParallel out, and try again.")
    if any(found.compares_samples for found in facts.backward_passes):
        raise NoPatch(
            f"The loss compares the samples of the batch with each other, and under {title}'s DDP it would see only "
            "its rank's. Gather its inputs with torch.distributed.nn.functional.all_gather first."
        )
    if title == "Trainer" and not facts.wrappers:
        raise NoPatch("Trainer used no DataParallel here, so more ranks would multiply the batch.")
    ranks = max([len(use.devices) for use in facts.wrappers] or [len(trace.gpus) for trace in traces])
    if ranks < 2:
        raise NoPatch("The script sees only one GPU.")
    if title == "Accelerate":
        _split_batches(script)
    elif title == "Lightning":
        _use_all_devices(script, ranks)
    return FrameworkPort(title, ranks)


def _split_batches(script: Script) -> None:
    """Keep the whole batch. By default Accelerate gives each rank a batch of the loader's size."""
    source, call = settings_call(script.sources_with("Accelerator"), "accelerate")
    if given := keyword(call, "dataloader_config") or keyword(call, "split_batches"):
        if "split_batches=True" not in source.module.code.replace(" ", ""):
            raise NoPatch(f"Give split_batches=True at {source.where(given)}, which keeps the whole batch.")
        return
    edit = script.edit(source)
    set_arguments(
        edit, call, dataloader_config=f"{edit.library('accelerate')}.DataLoaderConfiguration(split_batches=True)"
    )


def _use_all_devices(script: Script, ranks: int) -> None:
    source, call = settings_call(script.sources_with("Trainer"), "lightning")
    edit, strategy = script.edit(source), keyword(call, "strategy")
    if strategy and isinstance(strategy.value, cst.SimpleString) and strategy.value.evaluated_value == "dp":
        set_arguments(edit, call, strategy=edit.literal("ddp"))
    else:
        set_arguments(edit, call, devices=str(ranks))
    script.doubts.append(
        f"Lightning gives each rank a batch of the loader's size, so a step takes {ranks} times the samples. "
        f"Divide the batch size by {ranks} to keep it."
    )
