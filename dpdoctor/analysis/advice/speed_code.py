"""Writes the speed rules' cures in the script's own names."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from dpdoctor.analysis.advice.names import Construction, called_wrapper, construction, submodule, wrapper_name
from dpdoctor.analysis.advice.second_wrappers import notes_on_devices, notes_on_unwrapping
from dpdoctor.analysis.advice.statements import calls_in, statement_or_head_at, unparsed
from dpdoctor.analysis.usage import Usage, under_trainer
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Layer, Loader
from dpdoctor.strategies.ddp.port import port_code


def _built_by_script(run: Run, usage: Usage) -> Construction | None:
    return construction(run, called_wrapper(run, usage)) if usage.wrapper.kind == "DataParallel" else None


def _moved(usage: Usage) -> str:
    return f".cuda({usage.source_device or ''})"


def one_gpu_code(run: Run, usage: Usage) -> str:
    built = _built_by_script(run, usage)
    if built is None:
        return f"# Show the script one GPU: run it with CUDA_VISIBLE_DEVICES={usage.source_device}."
    notes = notes_on_devices(run, [usage], f"[{usage.source_device}]")
    if usage.wrapper.output_device not in (None, usage.source_device):
        return "\n".join(
            [f"# Give the wrapper device_ids=[{usage.source_device}], and keep the targets on that GPU too.", *notes]
        )
    built.call.args = [built.module]
    built.call.keywords = [ast.keyword("device_ids", ast.List([ast.Constant(usage.source_device)]))]
    if usage.wrapper.dim:
        built.call.keywords.append(ast.keyword("dim", ast.Constant(usage.wrapper.dim)))
    return "\n".join(
        ["# One device: no splitting, and checkpoints keep their keys.", ast.unparse(built.statement), *notes]
    )


def buffers_code(run: Run, usage: Usage) -> str:
    if under_trainer(usage.trace):
        return port_code(run, usage)
    return (
        "# After freezing, and after moving the model to its GPU:\n"
        f"for part in {wrapper_name(run, usage)}.modules():\n"
        "    for name, weight in list(part.named_parameters(recurse=False)):\n"
        "        if not weight.requires_grad:\n"
        "            delattr(part, name)\n"
        "            part.register_buffer(name, weight.detach())"
    )


def loader_code(run: Run, loader: Loader, workers: int) -> str:
    options = {"num_workers": workers, "pin_memory": True, "persistent_workers": True}
    statement = statement_or_head_at(run, loader.built_at)
    built = next((call for call in calls_in(statement) if ast.unparse(call.func).endswith("DataLoader")), None)
    if built is None or statement is None:
        if any(map(under_trainer, run.processes)):
            return f"TrainingArguments(..., dataloader_num_workers={workers}, dataloader_pin_memory=True)"
        return f"DataLoader(..., num_workers={workers}, pin_memory=True)"
    built.keywords = [given for given in built.keywords if given.arg not in options]
    built.keywords += [ast.keyword(name, ast.Constant(value)) for name, value in options.items()]
    return unparsed(statement)


def wrap_rest_code(run: Run, usage: Usage, left_out: Sequence[Layer], rest: Sequence[Layer]) -> str:
    built = _built_by_script(run, usage)
    if built is None:
        return f"# This wrapper takes the whole model. DDP sends no weights.\n{port_code(run, usage)}"
    model, module = wrapper_name(run, usage), ast.unparse(built.module)
    lines = ["# In place of wrapping the whole model (checkpoint keys change):"]
    if module != model:
        lines.append(f"{model} = {module}")
    lines += _rewrapped(usage, model, built.call, left_out, rest)
    lines.append(f"{model}{_moved(usage)}")
    from_host = [tensor.device is None for tensor in usage.typical.inputs]
    if left_out[0].type != "Linear" and any(from_host):
        lines.append(f"# The lookup is now outside the wrapper, so move its ids with {_moved(usage)}.")
    elif any(from_host[1:]):
        lines.append(f"# Move the inputs that do not go to the wrapped part, such as targets, with {_moved(usage)}.")
    return "\n".join([*lines, *notes_on_unwrapping(run, usage)])


def _rewrapped(usage: Usage, model: str, call: ast.Call, left_out: Sequence[Layer], rest: Sequence[Layer]) -> list[str]:
    def wrapped(part: str) -> str:
        options = [*call.args[1:], *(given for given in call.keywords if given.arg != "module")]
        return f"{ast.unparse(call.func)}({', '.join([part, *map(ast.unparse, options)])})"

    if body := _holder(rest, left_out):
        return [f"{submodule(model, body)} = {wrapped(submodule(model, body))}"]
    outside, inside = ({layer.path.partition(".")[0] for layer in part} for part in (left_out, rest))
    if usage.wrapper.module_type == "Sequential":
        # A module that is listed twice has one name among the children, so numbers are the surer guide.
        out, kept = ([int(x) if x.isdigit() else usage.wrapper.children.index(x) for x in s] for s in (outside, inside))
        if min(out) > max(kept):
            return [f"{model} = torch.nn.Sequential({wrapped(f'{model}[:{min(out)}]')}, {model}[{min(out)}:])"]
        if max(out) < min(kept):
            return [f"{model} = torch.nn.Sequential({model}[:{min(kept)}], {wrapped(f'{model}[{min(kept)}:]')})"]
    if left_out[-1].gives_result and (head := _holder(left_out, rest)) and left_out[0].type == "Linear":
        return [
            f"head, {submodule(model, head)} = {submodule(model, head)}, torch.nn.Identity()",
            f"{model} = torch.nn.Sequential({wrapped(model)}, head)",
        ]
    listed = ", ".join(sorted(outside - inside) or [layer.path for layer in left_out])
    return [
        f"# In {usage.wrapper.module_type}, move all but {listed} into one module, `body`.",
        f"{model}.body = {wrapped(f'{model}.body')}",
    ]


def _holder(layers: Sequence[Layer], others: Sequence[Layer]) -> str | None:
    """The outermost module that was called, and has all of these layers and none of the others."""
    common = set.intersection(*(set(layer.called_within) for layer in layers))
    return min(common.difference(*(layer.called_within for layer in others)), key=len, default=None)
