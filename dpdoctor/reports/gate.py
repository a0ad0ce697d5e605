"""The gate's outcome: a few lines on a terminal, GitHub's annotations and summary, and JUnit XML."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from xml.etree import ElementTree

from dpdoctor.analysis.problems import not_reached
from dpdoctor.errors import ExitCode
from dpdoctor.record.results import Judgement
from dpdoctor.reports import markdown, wording
from dpdoctor.reports.text import visible
from dpdoctor.reports.view import Paragraph, Part, Sentence, Style
from dpdoctor.units import counted


def _name(judgement: Judgement) -> str:
    return shlex.join(judgement.run.script.argv)


def _outcome(judgement: Judgement) -> str:
    return "FAILED" if judgement.breaches else "PASSED"


def _not_reached(judgement: Judgement) -> list[str]:
    """Return what the limits were not held against."""
    run = judgement.run
    stopped = f"The script was stopped after {counted(run.steps, 'step')}, and the limits were held against those."
    return [stopped] * (run.script.ending == "stopped" and bool(judgement.passed)) + not_reached(run)


def report(judgement: Judgement) -> list[Part]:
    run = judgement.run
    where = f" ({wording.heading(run)[0]})" if run.devices else ""
    style: Style = "error" if judgement.breaches else "good"
    lines = [Sentence(f"{_name(judgement)}{where}", label=_outcome(judgement), label_style=style)]
    for breach in judgement.breaches:
        place = (
            f"At {wording.place(breach.file, breach.line)}."
            if breach.file and breach.file not in breach.message
            else ""
        )
        lines.append(Sentence(breach.message, label=f"{breach.limit}:", depth=1))
        lines += [Sentence(text, depth=2) for text in (breach.cause, place) if text]
    lines += [Sentence(f"{limit}: ok, {text}", "aside", depth=1) for limit, text in judgement.passed.items()]
    lines += [Sentence(text, label="not reached:", depth=1) for text in _not_reached(judgement)]
    return [Paragraph(lines)]


def github_annotations(judgement: Judgement, prefix: str) -> str:
    """Return GitHub's workflow commands. `prefix` is the working folder's path from the repository's root."""

    def escaped(text: str, is_property: bool = False) -> str:
        text = visible(text).replace("%", "%25")
        return text.replace(":", "%3A").replace(",", "%2C") if is_property else text

    lines = []
    for breach in judgement.breaches:
        file = breach.file and (breach.file if breach.file.startswith("/") else prefix + breach.file)
        place = f"file={escaped(file, True)},line={breach.line}," if file and breach.line else ""
        message = escaped(f"{breach.message} {breach.cause}".strip())
        lines.append(f"::error {place}title=dpdoctor {breach.limit}::{message}\n")
    lines += [f"::notice title=dpdoctor not reached::{escaped(text)}\n" for text in not_reached(judgement.run)]
    return "".join(lines)


def step_summary(judgement: Judgement) -> str:
    lines = [f"## dpdoctor check {_outcome(judgement).lower()}: {markdown.escape(_name(judgement))}", ""]
    for breach in judgement.breaches:
        texts = [breach.message, breach.cause, wording.place(breach.file, breach.line)]
        lines.append(f"- **{breach.limit}**: {markdown.escape(' '.join(texts).strip())}")
    lines += [f"- {limit}: ok, {markdown.escape(text)}" for limit, text in judgement.passed.items()]
    lines += [f"- not reached: {markdown.escape(text)}" for text in _not_reached(judgement)]
    report = markdown.markdown(judgement.run)
    return "\n".join([*lines, "", "<details><summary>The report</summary>", "", report, "</details>", "", ""])


def junit(judgements: Sequence[Judgement]) -> str:
    def text(value: str) -> str:
        # XML cannot hold control characters, even escaped.
        return visible(value).replace("\ufffe", "?").replace("\uffff", "?")

    root = ElementTree.Element("testsuites", name="dpdoctor check")
    for judgement in judgements:
        name = text(_name(judgement))
        kinds = ["failure" if b.exit_code == ExitCode.GATE_FAILED else "error" for b in judgement.breaches]
        counts = {
            "tests": len(kinds) + len(judgement.passed),
            "failures": kinds.count("failure"),
            "errors": kinds.count("error"),
        }
        suite = ElementTree.SubElement(root, "testsuite", {"name": name, **{key: str(n) for key, n in counts.items()}})
        for breach, kind in zip(judgement.breaches, kinds, strict=True):
            place = {"file": text(breach.file), "line": str(breach.line)} if breach.file else {}
            title = f"{breach.limit} {breach.message}" if breach.limit == "fail-on" else breach.limit
            case = ElementTree.SubElement(suite, "testcase", {"classname": name, "name": text(title), **place})
            details = filter(None, [breach.cause, wording.place(breach.file, breach.line)])
            ElementTree.SubElement(case, kind, message=text(breach.message)).text = "\n".join(map(text, details))
        for limit in judgement.passed:
            ElementTree.SubElement(suite, "testcase", classname=name, name=limit)
        if missed := _not_reached(judgement):
            ElementTree.SubElement(suite, "system-out").text = "\n".join(map(text, missed))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'
