"""Every rank trains on the same batches, or on the same order in each epoch."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from dpdoctor.analysis.advice.statements import call_named, source_at, statement_or_head_at, unparsed
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Loader
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.ddp.record import Feed, RankObservations


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    run = evidence.run
    feeds = [
        (trace.loaders[feed.loader], feed)
        for trace in run.processes
        for feed in trace.observations.of(RankObservations).feeds
    ]
    for loader, feed in feeds:
        peers = [other for its_loader, other in feeds if its_loader.site == loader.site]
        same = _same_batches(peers)
        if same:
            size = f" of {loader.batch_size}" if loader.batch_size else ""
            message = (
                f"All {len(peers)} ranks got identical batches{size} from this loader, in each of the {same} steps "
                f"compared. Its {feed.sampler} knows nothing of ranks, so {len(peers)} GPUs do one GPU's work."
            )
            if feed.sampler == "DistributedSampler":
                message = message.replace("knows nothing of ranks", "is given the same rank in each")
            yield Diagnosis("error", loader.built_at or loader.site, message, _sampler_fix(run, loader))
        elif feed.repeated_epochs:
            message = (
                f"The DistributedSampler began {feed.repeated_epochs + 1} epochs with the same seed, so each rank "
                f"reads the same samples in the same order every time."
            )
            looped = re.search(r" in (?:\w+\()*([\w.]+)", source_at(run, loader.site) or "")
            fix = f"# Before each epoch:\n{looped[1] if looped else 'loader'}.sampler.set_epoch(epoch)"
            yield Diagnosis("warning", loader.site, message, fix)


def _same_batches(feeds: list[Feed]) -> int:
    """In how many steps every rank had the same batch, if that is all of them."""
    steps = set.intersection(*(set(feed.checksums) for feed in feeds))
    batches = {tuple(feed.checksums[step] for step in steps) for feed in feeds}
    # Placeholder data, the same in every batch, says nothing about the sampler.
    varies = len(set(next(iter(batches)))) > 1
    return len(steps) if len(feeds) > 1 and len(batches) == 1 and varies else 0


def _sampler_fix(run: Run, loader: Loader) -> str:
    statement = statement_or_head_at(run, loader.built_at)
    call = call_named(statement, "loader")
    if loader.samples is None:
        return (
            "# Let the data set, or its batch sampler, yield only this rank's share:\n"
            "itertools.islice(items, torch.distributed.get_rank(), None, torch.distributed.get_world_size())"
        )
    data, built = "dataset", "loader = DataLoader(dataset, sampler=sampler, ...)"
    if statement is not None and call is not None:
        given = {keyword.arg: keyword.value for keyword in call.keywords}
        data = ast.unparse(call.args[0] if call.args else given.get("dataset", ast.Name("dataset")))
        call.args = call.args[:2]
        call.keywords = [keyword for keyword in call.keywords if keyword.arg not in ("shuffle", "sampler")]
        call.keywords.append(ast.keyword("sampler", ast.Name("sampler")))
        built = unparsed(statement)
    sampler = f"sampler = torch.utils.data.DistributedSampler({data})"
    return f"{sampler}\n{built}\n# Before each epoch:\nsampler.set_epoch(epoch)"


RULE = Rule("ranks-read-same-data", "correctness", check)
