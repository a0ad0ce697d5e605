"""Runs every rule on a run, ranks the findings, and works out what remains once all are fixed."""

from __future__ import annotations

import contextlib
import difflib
import importlib
import pkgutil
from collections.abc import Iterator

from dpdoctor import rules
from dpdoctor.analysis.timeline import Change, Timeline
from dpdoctor.analysis.usage import Usage, usages
from dpdoctor.errors import BadInput
from dpdoctor.notebook.code import headings
from dpdoctor.record.cells import with_cells_named
from dpdoctor.record.run import Finding, Notebook, Outlook, Run
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.silencing import ignored_in
from dpdoctor.strategies.dp.speed.one_gpu import fits_one_gpu
from dpdoctor.strategies.dp.speed.scaling import scaling_of
from dpdoctor.strategies.dp.speed.stages import step_range

_SEVERITIES = ("error", "warning", "note")
_SHARED_GPU = "These are not multi-GPU times: they are scaled to a step that was measured on one shared GPU."


def all_rules() -> list[Rule]:
    folders = (found.name for found in pkgutil.iter_modules(rules.__path__) if found.ispkg)
    return [importlib.import_module(f"{rules.__name__}.{folder}.check").RULE for folder in folders]


def find_rule(name: str) -> Rule:
    known = {rule.name: rule for rule in all_rules()}
    if name not in known:
        nearest = difflib.get_close_matches(name, known, 1, 0.4)
        raise BadInput(
            f"Unknown rule {name!r}.", f"Did you mean {nearest[0]}?" if nearest else "`dpdoctor rules` lists them."
        )
    return known[name]


def evidence_of(run: Run) -> Evidence:
    return Evidence(run, Timeline(run), list(usages(run)))


def usage_of(run: Run, finding: Finding) -> Usage | None:
    """Return the wrapper that a finding is about, where its rule names one."""
    diagnoses = find_rule(finding.rule).check(evidence_of(run))
    return next((found.usage for found in diagnoses if found.site == (finding.file, finding.line)), None)


def diagnose(run: Run) -> None:
    """Fills in the run's findings, its outlook and its speed-up."""
    evidence = evidence_of(run)
    what_ifs: list[tuple[bool, Change]] = []
    for rule in sorted(all_rules(), key=lambda rule: rule.runs_last):
        with _noting_failure(run, f"The rule {rule.name}"):
            for diagnosis in rule.check(evidence):
                silenced = _is_silenced(run, rule, diagnosis)
                (run.silenced if silenced else run.findings).append(_finding(rule, diagnosis, evidence))
                if diagnosis.what_if and diagnosis.severity != "note" and rule.kind == "memory" and not silenced:
                    what_ifs.append((bool(rule.ports_to), diagnosis.what_if))
    step = run.step_seconds or 1.0

    def rank(finding: Finding) -> tuple[int, float]:
        gain = max((finding.saves_bytes or 0) / max(run.highest_peak, 1), (finding.saves_seconds or 0) / step)
        return _SEVERITIES.index(finding.severity), -gain

    run.findings.sort(key=rank)
    with _noting_failure(run, "The estimate of the speed-up"):
        run.speed_up, run.one_gpu_seconds = _against_one_gpu(evidence)
        run.step_range_seconds = step_range(run)
        run.scaling = scaling_of(run, evidence.step)
    with _noting_failure(run, "The replay of all fixes together"):
        if what_ifs:
            peaks = evidence.timeline.peaks(*(what_if for _, what_if in sorted(what_ifs, key=lambda pair: pair[0])))
            run.outlook = Outlook(max(peaks), evidence.imbalance_of(peaks))


def _against_one_gpu(evidence: Evidence) -> tuple[list[float] | None, float | None]:
    step = evidence.step
    if step is None:
        return None, None
    is_known = step.is_complete and fits_one_gpu(evidence.run, step)
    speed_up = [(step.idle_seconds + gain * step.busy_seconds) / step.seconds for gain in step.gain_range()]
    return speed_up, step.on_one_gpu().seconds if is_known else None


@contextlib.contextmanager
def _noting_failure(run: Run, what: str) -> Iterator[None]:
    """The figures and the other findings still stand."""
    try:
        yield
    except Exception as error:
        run.notes.append(f"{what} failed, which is a bug in dpdoctor: {error!r}")


def _is_silenced(run: Run, rule: Rule, diagnosis: Diagnosis) -> bool:
    excerpt = run.excerpt(diagnosis.site)
    commented = [name for _, name in ignored_in(excerpt.text)] if excerpt else []
    return rule.name in (*run.setup.ignored_rules, *commented)


def check_comments(file: str, source: str) -> None:
    for line, name in ignored_in(source):
        try:
            find_rule(name)
        except BadInput as error:
            place = with_cells_named(f"{file}:{line}", Notebook(file, headings(source)))
            raise BadInput(f"{place}: {error.cause}", error.way_out) from None


def _finding(rule: Rule, diagnosis: Diagnosis, evidence: Evidence) -> Finding:
    file, line = diagnosis.site or (None, None)
    is_shared = evidence.run.shares_one_gpu and diagnosis.saves_seconds is not None
    return Finding(
        rule.name,
        rule.kind,
        diagnosis.severity,
        diagnosis.basis or evidence.run.memory_basis,
        file,
        line,
        f"{diagnosis.message} {_SHARED_GPU}" if is_shared else diagnosis.message,
        diagnosis.fix,
        saves_bytes=max(0, evidence.timeline.saving(diagnosis.what_if)) if diagnosis.what_if else None,
        saves_seconds=diagnosis.saves_seconds,
        ports_to=rule.ports_to,
    )
