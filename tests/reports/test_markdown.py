import re
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from dpdoctor.reports.markdown import escape, markdown
from tests.reports import saved_runs

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def inline_parts(text):
    return [part for token in PARSER.parse(text) for part in token.children or ()]


def shown(text):
    return "".join(part.content for part in inline_parts(text)).replace("\u200b", "")


def test_a_run_has_its_verdict_figures_source_and_fix():
    text = markdown(saved_runs.measured())
    assert "MEASURED on one H200 shown as 4" in text
    assert "**GPU 0 peaks at 4,292 MiB, 6.3× the others." in text
    assert "| gathered-output | 1,000 MiB | \\- | language_model.py:41 |" in text
    assert "42 │ loss = F.cross_entropy(" in text
    assert "```python\nclass WithLoss" in text


def test_a_prediction_says_so():
    text = markdown(saved_runs.predicted())
    assert "PREDICTED for" in text
    assert "ESTIMATED" in text
    assert "MEASURED" not in text


def test_a_comparison_a_refusal_a_fit_and_an_empty_run():
    text = markdown(saved_runs.comparison())
    assert "| DataParallel | DDP |" in text
    assert "| step | 80.0 ms | 20.0 ms |" in text
    assert "**Switch to DDP.**" in text
    assert "Launch with torchrun." in text
    refused = markdown(replace(saved_runs.comparison(), verdict=None, refusal="The batches differ."))
    assert "The batches differ." in refused
    assert "MiB" not in refused
    text = markdown(saved_runs.fit())
    assert "**The largest batch that fits is 32 (predicted).**" in text
    assert "| 36 | runs out of memory |" in text
    assert "never used a GPU" in markdown(saved_runs.never_used_a_gpu())


BLOCK_STARTS = ["# a", "- a", "+ a", "1. a", "12) a", "2024. a", "> a", "===", "---", "___", "```", "    a", "[a]: b"]
INLINE = ["_a_", "__init__.py", "a_b_", "*a*", "~~a~~", "a\\", "\\|", "a | b", "<b>", "<http://a.b>", "![a](b)", "&lt;"]


@pytest.mark.parametrize("text", [*BLOCK_STARTS, *INLINE, "::error::a"])
def test_escaped_text_reads_back_the_same_in_a_paragraph_and_a_cell(text):
    for source in escape(text), f"| {escape(text)} |\n|--|":
        assert {part.type for part in inline_parts(source)} == {"text"}
        assert shown(source) == text.strip()
    assert [token.tag for token in PARSER.parse(escape(text))] == ["p", "", "p"]


def test_nothing_is_left_that_github_would_link():
    assert not re.search(r"@\w|#\d|://|www\.|:smile:", escape("@name #12 https://a.b www.a.b :smile:"))


def test_the_users_text_is_inert():
    text = markdown(saved_runs.hostile())
    assert not re.search("[\x1b\r\udc80]", text)
    assert {part.type for part in inline_parts(text)} == {"text", "strong_open", "strong_close"}
    assert not any("@name" in part.content for part in inline_parts(text))
    assert "html_block" not in {token.type for token in PARSER.parse(text)}
    assert f"The script failed at {saved_runs.SPELLED_OUT}:1." in shown(text)
    (cure,) = (token.content for token in PARSER.parse(text) if token.info == "python")
    assert cure.startswith("```\n=1+1 </script>")
