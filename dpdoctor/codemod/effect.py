"""Whether a patch did what it was for, going by the profiles before and after it."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping

from dpdoctor.analysis.endings import ran
from dpdoctor.record.run import Finding, Run
from dpdoctor.units import format_seconds, format_size


def shortfall(
    fixed: Finding, before: Run, after: Run, old: Mapping[str, bytes], new: Mapping[str, bytes]
) -> str | None:
    """Return a clause that says what is wrong, or None."""
    for finding in after.findings:
        if finding.rule == fixed.rule and _is_at(finding, fixed, old, new):
            return "the finding remained"
    # A crash hides the errors that would come after it.
    known = {finding.rule for finding in (*before.findings, *before.silenced)}
    for finding in after.findings:
        if finding.severity == "error" and finding.rule not in known and before.script.error is None:
            return f"it brought a new fault, {finding.rule}"
    # A CUDA context is no part of the peak.
    if fixed.kind == "memory" and fixed.saves_bytes is not None and after.highest_peak >= before.highest_peak:
        return f"the highest peak did not fall ({format_size(after.highest_peak)})"
    if fixed.kind == "speed" and seconds_saved(before, after) <= 0:
        return f"the step did not get shorter ({format_seconds(after.busy_seconds)})"
    return None


def seconds_saved(before: Run, after: Run) -> float:
    """Return how much shorter a step is. The wait for data is left out, since it varies from run to run."""
    return before.busy_seconds - after.busy_seconds


def new_warning(before: Run, after: Run) -> str | None:
    """Return a rule that says the patched script computes something wrong, and said nothing of the script."""
    known = {finding.rule for finding in (*before.findings, *before.silenced)}
    loud = (found.rule for found in after.findings if found.kind == "correctness" and found.severity != "note")
    # A crash hides the findings that would come after it.
    return next((rule for rule in loud if rule not in known), None) if ran(before) else None


def _is_at(finding: Finding, fixed: Finding, old: Mapping[str, bytes], new: Mapping[str, bytes]) -> bool:
    """Return whether the finding is on the fixed one's line, wherever that is now, or on one that the patch wrote."""
    path = os.path.realpath(finding.file or "")
    if path not in new or finding.line is None:
        return (finding.file, finding.line) == (fixed.file, fixed.line)
    was, now = ([line.strip() for line in content.splitlines()] for content in (old[path], new[path]))
    for first, second, size in difflib.SequenceMatcher(None, was, now, autojunk=False).get_matching_blocks():
        if second < finding.line <= second + size:
            return (finding.file, finding.line - second + first) == (fixed.file, fixed.line)
    return True
