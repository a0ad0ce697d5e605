"""Masks arguments that look like secrets, since reports get shared."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from dpdoctor.record.run import Run

MASK = "***"

# The name's last word: --hf-token and api_key=, but not --tokenizer, --max-tokens or --pad-token.
_NAME = re.compile(
    r"(?!.*(pad|eos|bos|unk|mask|sep|cls)[-_]token$)(.*[-_.+])?"
    r"(token|secret|password|passwd|pwd|credentials?|auth|apikey|(api|access|secret|private|wandb|comet)[-_]key)",
    re.IGNORECASE,
)
_VALUE = re.compile(r"(?<=://)[^/\s:@]+:[^/\s@]+(?=@)|\b(?:hf_|gh[pousr]_|sk-|xox[bp]-|AKIA)[A-Za-z0-9_-]{16,}")
_ASSIGNMENT = re.compile(r"""(?<![\w.+-])([\w.+-]+)=([^\s&"']+)""")


def secrets_in(argv: Sequence[str]) -> Iterator[str]:
    for previous, word in zip(["", *argv], argv, strict=False):
        if previous.startswith("-") and _NAME.fullmatch(previous) and not word.startswith("-"):
            yield word
        yield from (value for name, value in _ASSIGNMENT.findall(word) if _NAME.fullmatch(name))
        yield from _VALUE.findall(word)


def masked(words: Sequence[str]) -> list[str]:
    pattern = _pattern(words)
    return [pattern.sub(MASK, word) if pattern else word for word in words]


def _pattern(words: Sequence[str]) -> re.Pattern[str] | None:
    secrets = sorted(filter(None, set(secrets_in(words))), key=len, reverse=True)
    return re.compile("|".join(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])" for secret in secrets)) if secrets else None


def mask_secrets(run: Run) -> None:
    words = [*run.script.argv, *(word for command in run.refused_commands for word in command.split())]
    if (pattern := _pattern(words)) is None:
        return
    run.script.argv = [pattern.sub(MASK, word) for word in run.script.argv]
    run.refused_commands = [pattern.sub(MASK, command) for command in run.refused_commands]
    # An error often repeats the argument that it objects to.
    for error in filter(None, [run.script.error, *(trace.error for trace in run.processes)]):
        error.message = pattern.sub(MASK, error.message)
        error.traceback = error.traceback and pattern.sub(MASK, error.traceback)
