"""Whether a patch did what it was for, going by the profiles before and after it."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping

from dpdoctor.record.run import Finding, Run
from dpdoctor.units import format_size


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
    if fixed.kind == "memory" and after.highest_peak >= before.highest_peak:
        return f"the highest peak did not fall ({format_size(after.highest_peak)})"
    return None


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
