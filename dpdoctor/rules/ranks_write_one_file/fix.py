"""Writes the file on rank 0 only."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from dpdoctor.codemod import graphs
from dpdoctor.codemod.base import Case, Patch, no_doubts
from dpdoctor.codemod.process_group import always_has_ranks
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.editing import Edit
from dpdoctor.codemod.syntax.source import HarmfulFix, Loop, NoPatch, Source, expressions_in, last_name, walk
from dpdoctor.strategies.ddp.record import RankObservations

_WRITERS = {"torch.save", "numpy.save", "numpy.savez", "safetensors.torch.save_file"}
# Calls that no other rank takes part in, and that change nothing.
_LOCAL = {
    *"state_dict join format str Path dict vars open write dump dumps safe_dump cpu item detach".split(),
    *"save savez save_file".split(),
}
# Under these, `state_dict` is a collective, or gives only the rank's part.
_SHARDING = ("FullyShardedDataParallel", "fully_shard", "FSDP", "ZeroRedundancyOptimizer", "deepspeed", "fsdp")
_NEED_THE_FILE = ("load", "copyfile", "copy2", "rename", "move", "remove", "unlink", "symlink", "getsize", "artifact")


def patches(case: Case) -> Iterator[Patch]:
    source = case.files.source(case.site.file)
    statement = _writing_statement(source, case.site.line)
    for call in walk(statement, cst.Call):
        if last_name(call) not in _LOCAL or (graphs.is_followed(case, call) and last_name(call) != "state_dict"):
            raise NoPatch(f"`{last_name(call)}` at {source.where(call)} may have to run on every rank.")
    for other in case.sources:
        if any(word.encode() in other.content for word in _SHARDING):
            raise HarmfulFix(f"{other.shown} can shard the job, and then all ranks take part in making a state dict.")
    writes = (write for trace in case.run.processes for write in trace.observations.of(RankObservations).file_writes)
    if not any(write.rank == 0 and write.site == case.site for write in writes):
        raise NoPatch("Rank 0 does not run this line.")
    edit = Edit(source)
    dist = edit.library("torch.distributed")
    test = f"not {dist}.is_initialized() or " * (not always_has_ranks(source, statement)) + f"{dist}.get_rank() == 0"
    edit.replace(
        statement,
        lambda inner: cst.If(
            cst.parse_expression(test),
            cst.IndentedBlock([inner.with_changes(leading_lines=[])]),
            leading_lines=inner.leading_lines,
        ),
    )
    doubts = list(_doubts(case, source, statement))
    yield Patch(
        "Only rank 0 writes the file.",
        edit.result(),
        doubts=(lambda coverage: doubts) if doubts else no_doubts,
        uncompared="it changes only who writes the file",
    )


def _writing_statement(source: Source, line: int) -> cst.BaseStatement:
    """Return the line that only saves, or the `with open(...)` block that only writes."""
    for call in source.calls_at(line):
        statement = source.statement_of(call)
        if source.imported_name(call.func) in _WRITERS and isinstance(source.parent(call), cst.Expr):
            return source.own_line(call)
        if source.imported_name(call.func) == "builtins.open" and isinstance(statement, cst.With):
            stores = [name for name in expressions_in(statement.body) if source.is_stored(name)]
            jumps = any(walk(statement, cst.Return)) or any(walk(statement, cst.Yield))
            if len(statement.items) == 1 and not stores and not jumps:
                return statement
    raise NoPatch(f"{source.shown}:{line} does more than write the file, or a library writes it.")


def _doubts(case: Case, home: Source, statement: cst.BaseStatement) -> Iterator[str]:
    for source in case.sources:
        for call in source.calls:
            if _may_need_the_file(source, call) and not _is_set_up(case, source, call, set()):
                yield f"{source.where(call)} may need the file on another rank, before rank 0 has written it."
    for outer in home.around_in_body(statement):
        if isinstance(outer, cst.If) and re.search(r"local|node|gpu|rank *%", home.code(outer.test).lower()):
            yield f"{home.where(outer)} chooses the ranks that write, perhaps one on each machine."


def _may_need_the_file(source: Source, call: cst.Call) -> bool:
    name, full = last_name(call), source.imported_name(call.func)
    if name == "open":
        return not any(
            text.raw_value[:1] in ("w", "a") for text in walk(call, cst.SimpleString) if len(text.raw_value) < 4
        )
    is_file_call = full.startswith(("shutil.", "os.replace", "os.link", "os.stat")) or name == "from_pretrained"
    return is_file_call or (any(word in name.split("_") for word in _NEED_THE_FILE) and name != "load_state_dict")


def _is_set_up(case: Case, source: Source, node: cst.CSTNode, seen: set[cst.CSTNode]) -> bool:
    """Return whether it runs only before the training, or reads a sample."""
    body = source.body_of(node)
    if body in seen:
        return True
    sites = {site for trace in case.run.processes for call in trace.all_calls if call.training for site in call.stack}
    lines = [site.line for site in sites if source in case.files.sources([site.file])]
    trains = [call for line in lines for call in source.calls_at(line) if source.body_of(call) is body]
    if trains:
        loops = [outer for outer in source.around_in_body(node) if isinstance(outer, Loop)]
        is_first = all(source.start(node) < source.start(call) for call in trains)
        return is_first and not any(source.holds(loop, call) for loop in loops for call in trains)
    if not isinstance(body, cst.FunctionDef):
        return body is source.module
    if body.name.value == "__getitem__":
        return True
    callers = list(flow.callers(case.sources, body, source))
    return bool(callers) and all(_is_set_up(case, other, call, seen | {body}) for other, call in callers)
