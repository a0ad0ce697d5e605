"""Gives a loader a DistributedSampler, and the sampler the epoch's number."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from dpdoctor.codemod import training
from dpdoctor.codemod.base import Case, Patch, no_doubts
from dpdoctor.codemod.process_group import always_has_ranks, framework_of
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.editing import Edit, Edits, operand, with_arguments, with_keyword
from dpdoctor.codemod.syntax.origins import origins
from dpdoctor.codemod.syntax.source import Loop, NoPatch, Source, expressions_in, keyword, last_name, root_of, walk
from dpdoctor.record.basics import Site

_EPOCH = re.compile(r"((cur|current)_)?(epoch|ep)(_(idx|index|id|no|i))?")
_PASS_BATCHES_ON = ("enumerate", "tqdm")


def patches(case: Case) -> Iterator[Patch]:
    if framework_of(case):
        raise NoPatch("A framework runs this script, and it is for that to share out the data.")
    loaders = [loader for trace in case.run.processes for loader in trace.loaders]
    is_shared_out = any(
        (found.rule, found.severity, (found.file, found.line)) == ("ranks-read-same-data", "warning", case.site)
        for found in case.run.findings
    )
    if is_shared_out:
        source, loop, loader = _loop(case, case.site)
        edit = Edit(source)
        _set_epoch(case, edit, loop, loader, _always_has_the_sampler(case, source, loader))
        summary, why = "The sampler is given each epoch's number.", "it is meant to change the order of the samples"
        yield Patch(summary, edit.result(), doubts=no_doubts, uncompared=why)
        return
    record = next(loader for loader in loaders if (loader.built_at or loader.site) == case.site)
    if record.samples is None:
        raise NoPatch("The data set or a batch sampler decides the order, and only it can share the samples out.")
    home, call = training.call_at(case, record.built_at, "DataLoader")
    source, loop, loader = _loop(case, record.site)
    edits = Edits({each: Edit(each) for each in (home, source)})
    is_sure = always_has_ranks(home, call)
    shuffles = _give_sampler(edits[home], call, is_sure)
    is_only_pass = source.body_of(loop) is home.body_of(call) and not _outer_loops(source, loop)
    if shuffles and not is_only_pass:
        has_one_origin = [origin for _, origin in origins(case.sources, source, loader)] == [call]
        _set_epoch(case, edits[source], loop, loader, is_sure and has_one_origin)
    doubts = list(_other_uses(case, home, call, loop))
    yield Patch(
        "Each rank reads its own share of the data, so an epoch has fewer steps, and a step has more samples.",
        edits.result(),
        doubts=(lambda coverage: doubts) if doubts else no_doubts,
        uncompared="it is meant to give the ranks other samples",
    )


def _loop(case: Case, site: Site | None) -> tuple[Source, cst.For, cst.BaseExpression]:
    """Return the loop that fetches the batches, and its loader."""
    if site is None:
        raise NoPatch("A library fetches the batches.")
    source = case.files.source(site.file)
    for loop in (loop for loop in walk(source.module, cst.For) if site.line in source.lines(loop.iter)):
        loader = loop.iter
        while isinstance(loader, cst.Call) and last_name(loader) in _PASS_BATCHES_ON and loader.args:
            loader = loader.args[0].value
        info = case.seen(loader)
        if info is not None and info.short_name == "DataLoader":
            return source, loop, loader
    raise NoPatch(f"{site.file}:{site.line} is not a `for` loop over the loader itself.")


def _outer_loops(source: Source, loop: cst.For) -> list[cst.For | cst.While]:
    return [outer for outer in source.around_in_body(loop) if isinstance(outer, Loop)]


def _epoch(source: Source, loop: cst.For) -> str:
    """Return the variable that counts the epochs. It must be the same on all ranks, or their shares would overlap."""
    names: list[cst.Name] = []
    match _outer_loops(source, loop)[:1], source.body_of(loop):
        case [cst.For(target=cst.Name() as name, iter=over)], _:
            counts = any(last_name(call) in ("range", "trange", "count") for call in walk(over, cst.Call))
            names = [name] * (counts and "rank" not in source.code(over))
        case [], cst.FunctionDef(params=parameters):
            names = [found.name for found in walk(parameters, cst.Param) if _EPOCH.fullmatch(found.name.value)]
    if len(names) != 1:
        raise NoPatch(f"No variable at {source.where(loop)} is known to count the epochs.")
    return names[0].value


def _set_epoch(case: Case, edit: Edit, loop: cst.For, loader: cst.BaseExpression, is_sure: bool) -> None:
    source = edit.source
    if root_of(loader) is None:
        raise NoPatch(f"The loader at {source.where(loop)} has no name, so its sampler cannot be given the epoch.")
    sampler = f"{source.code(loader)}.sampler"
    line = f"{sampler}.set_epoch({_epoch(source, loop)})"
    guarded = f"if hasattr({sampler}, {edit.literal('set_epoch')}):\n    {line}"
    edit.insert_under_comments(loop, cst.parse_statement(line if is_sure else guarded))


def _always_has_the_sampler(case: Case, source: Source, loader: cst.BaseExpression) -> bool:
    for other, built in origins(case.sources, source, loader):
        given = keyword(built, "sampler") if isinstance(built, cst.Call) and last_name(built) == "DataLoader" else None
        if not given or any(last_name(x) != "DistributedSampler" for _, x in origins(case.sources, other, given.value)):
            return False
    return True


def _give_sampler(edit: Edit, call: cst.Call, is_sure: bool) -> bool:
    """Give the loader's call a sampler, and return whether that may shuffle."""
    source = edit.source
    data, shuffle = keyword(call, "dataset", 0), keyword(call, "shuffle", 2)
    if keyword(call, "sampler", 3) or keyword(call, "batch_sampler") or any(arg.star for arg in call.args):
        raise NoPatch(f"The loader at {source.where(call)} may have a sampler of its own, which the patch would lose.")
    if data is None or root_of(data.value) is None:
        raise NoPatch(f"The data set at {source.where(call)} has no name, by which to give it to a sampler too.")
    wanted = operand(source, shuffle.value) if shuffle else "False"
    options = f", shuffle={wanted}" * (wanted != "True")
    sampler = f"{edit.library('torch.utils.data.DistributedSampler')}({source.code(data.value)}{options})"
    new = with_arguments(call, [arg for arg in call.args if arg is not shuffle])
    if not is_sure:
        has_ranks = f"{edit.library('torch.distributed')}.is_initialized()"
        sampler += f" if {has_ranks} else None"
        if wanted != "False":
            new = with_keyword(new, "shuffle", f"{wanted} and " * (wanted != "True") + f"not {has_ranks}")
    edit.replace(call, with_keyword(new, "sampler", sampler))
    return wanted != "False"


def _other_uses(case: Case, home: Source, call: cst.Call, loop: cst.For) -> Iterator[str]:
    """Yield the code that counts on the loader giving the whole data set."""

    def stops(source: Source, node: cst.CSTNode) -> bool:
        return node is loop.iter or (isinstance(node, cst.Call) and last_name(node) == "len")

    function = home.body_of(call)
    callers = list(flow.callers(case.sources, function, home)) if isinstance(function, cst.FunctionDef) else []
    if len(callers) > 1 or any(isinstance(outer, cst.BaseComp) for outer in home.around_in_body(call)):
        yield f"{home.where(call)} builds other loaders too, which would give only the rank's share."
    takers: set[str] = set()
    for source, node in flow.spread(case.sources, (home, call), stops):
        is_used = getattr(source.parent(node), "iter", None) is node
        if isinstance(node, cst.Call) and node is not call and node not in (found for _, found in callers):
            # One function may both train and evaluate.
            is_used |= last_name(node) in takers or not any(flow.definitions(case.sources, node))
            takers.add(last_name(node))
        if is_used and not source.holds(loop.iter, node):
            yield f"{source.where(node)} uses the loader too, and would get only the rank's share."
    data = keyword(call, "dataset", 0)
    names = {"dataset", last_name(data.value) if data else ""}
    for source in case.sources:
        for division in walk(source.module, cst.BinaryOperation):
            if not isinstance(division.operator, cst.Divide | cst.FloorDivide):
                continue
            values = (x for side in (division.left, division.right) for _, x in origins(case.sources, source, side))
            counts = (found for value in values for found in walk(value, cst.Call) if last_name(found) == "len")
            if any(last_name(part) in names for count in counts for part in expressions_in(count)):
                yield f"{source.where(division)} counts on the data set's size, and a rank would see only a share."
