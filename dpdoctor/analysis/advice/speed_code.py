"""Writes the speed rules' cures in the script's own names."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from dpdoctor.analysis.advice.ddp_code import ddp_code
from dpdoctor.analysis.advice.names import construction, wrapper_name
from dpdoctor.analysis.advice.statements import calls_in, statement_at, statement_or_head_at, unparsed
from dpdoctor.analysis.usage import Usage, under_trainer
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Layer, Loader


def _wrapped(built: ast.Call) -> ast.expr | None:
    return next(iter([*built.args, *(given.value for given in built.keywords if given.arg == "module")]), None)


def _construction(run: Run, usage: Usage) -> tuple[ast.Call, ast.expr] | None:
    """The wrapper's constructor and its module, where the script itself built one."""
    built = construction(run, usage) if usage.wrapper.kind == "DataParallel" else None
    module = _wrapped(built) if built else None
    return (built, module) if built and module else None


def _moved(usage: Usage) -> str:
    return f".cuda({usage.home or ''})"


def one_gpu_code(run: Run, usage: Usage) -> str:
    found, statement = _construction(run, usage), statement_at(run, usage.wrapper.site)
    if found is None or statement is None:
        return f"# Show the script one GPU: run it with CUDA_VISIBLE_DEVICES={usage.home}."
    built = next(call for call in calls_in(statement) if ast.dump(call) == ast.dump(found[0]))
    options = {"device_ids": [usage.home], **({"dim": usage.wrapper.dim} if usage.wrapper.dim else {})}
    if usage.wrapper.output_device not in (None, usage.home):
        return f"# Give the wrapper device_ids=[{usage.home}], and keep the targets on that GPU too."
    built.args = [found[1]]
    built.keywords = [ast.keyword(name, ast.parse(repr(value), mode="eval").body) for name, value in options.items()]
    return f"# One device: no splitting, and checkpoints keep their keys.\n{ast.unparse(statement)}"


def buffers_code(run: Run, usage: Usage) -> str:
    if under_trainer(usage.trace):
        return ddp_code(run, usage)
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
    found = _construction(run, usage)
    if found is None:
        return f"# This wrapper takes the whole model. DDP sends no weights.\n{ddp_code(run, usage)}"
    built, module = found
    model = wrapper_name(run, usage)
    options = [*built.args[1:], *(given for given in built.keywords if given.arg != "module")]
    template = ", ".join([f"{ast.unparse(built.func)}(\0", *map(ast.unparse, options)]) + ")"
    lines = ["# In place of wrapping the whole model (checkpoint keys change):"]
    if ast.unparse(module) != model:
        lines.append(f"{model} = {ast.unparse(module)}")
    lines += _rewrapped(usage, model, template, left_out, rest)
    lines.append(f"{model}{_moved(usage)}")
    if left_out[0].type != "Linear" and any(tensor.device is None for tensor in usage.typical.inputs):
        lines.append(f"# The lookup is now outside the wrapper, so move its ids with {_moved(usage)}.")
    return "\n".join(lines)


def _rewrapped(usage: Usage, model: str, template: str, left_out: Sequence[Layer], rest: Sequence[Layer]) -> list[str]:
    def wrapped(part: str) -> str:
        return template.replace("\0", part)

    if body := _holder(rest, left_out):
        return [f"{_reach(model, body)} = {wrapped(_reach(model, body))}"]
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
            f"head, {_reach(model, head)} = {_reach(model, head)}, torch.nn.Identity()",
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


def _reach(model: str, path: str) -> str:
    steps = (f".{x}" if x.isidentifier() else f"[{x}]" if x.isdigit() else f"[{x!r}]" for x in path.split("."))
    return model + "".join(steps)
