"""Limits on the record's values, for use in annotations: `size: Annotated[int, within(ge=0)]`.

Annotations are evaluated only when a file is decoded, so the script's process never calls these.
"""

from typing import Any


def within(**limits: Any) -> object:
    """Return `msgspec.Meta(**limits)`."""
    import msgspec

    return msgspec.Meta(**limits)


def duration() -> object:
    """Return the limits on a time in seconds."""
    return within(ge=0, lt=1e9)


def speed() -> object:
    """Return the limits on a speed in bytes a second."""
    return within(ge=1e3, le=1e15)
