"""`# dpdoctor: ignore[rule]` comments."""

from __future__ import annotations

import contextlib
import io
import re
import tokenize
from collections.abc import Iterator

_COMMENT = re.compile(r"#\s*dpdoctor:\s*ignore\[([^\]]*)\]")


def ignored_in(source: str) -> Iterator[tuple[int, str]]:
    """Each rule named in a comment, with its line. The same words inside a string do not count."""
    # A lone line of a compound statement does not tokenize to its end.
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(io.StringIO(source).readline) if "dpdoctor" in source else ():
            if token.type == tokenize.COMMENT and (match := _COMMENT.search(token.string)):
                yield from ((token.start[0], name.strip()) for name in match[1].split(","))
