import re

from dpdoctor.reports.rule_docs import manual_page
from dpdoctor.rules.engine import all_rules
from tests.support import ROOT, dpdoctor


def test_the_rules_page_is_what_the_rules_pages_say():
    page = (ROOT / "docs" / "rules.md").read_text(encoding="utf-8")
    assert page == manual_page(), "run `make docs`"
    assert re.findall(r"^### (.*)", page, re.M) == ["What it finds", "Why it matters", "Example", "Fix"] * len(
        all_rules()
    )


def test_rules_are_listed_and_explained():
    listed = dpdoctor("rules").stdout
    assert all(rule.name in listed for rule in all_rules())
    assert "Why it matters" in dpdoctor("rules", "large-linear").stdout
    unknown = dpdoctor("rules", "large-liner")
    assert unknown.returncode == 2 and "Did you mean large-linear?" in unknown.stderr
