"""Records state dicts whose keys differ from the module's only by a wrapper's `module.`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from torch import nn

from dpdoctor.compat import frames
from dpdoctor.compat.patch import wrap
from dpdoctor.record.observations import KeyMismatch
from dpdoctor.tracker.session import Session

_MAX_RECORDS = 8


def watch(session: Session) -> None:
    by_module: dict[int, KeyMismatch] = {}

    @session.shielded
    def loaded(module: nn.Module, given: Iterable[str], outcome: Any) -> None:
        """Record or clear the module's key mismatch. `outcome` is None if the load raised an error."""
        if outcome is None:
            own = _keys(module)
            mismatch = _mismatch(own - set(given), [key for key in given if key not in own], len(own), raised=True)
        elif getattr(outcome, "missing_keys", None):
            mismatch = _mismatch(outcome.missing_keys, outcome.unexpected_keys, len(_keys(module)), raised=False)
        else:
            mismatch = None
        # A script may try one spelling and then the other, on the module or on its wrapper.
        inner = module._modules.get("module") or module
        if mismatch is None:
            by_module.pop(id(inner), None)
        elif len(by_module) < _MAX_RECORDS:
            by_module[id(inner)] = mismatch
        session.trace.observations.key_mismatches = list(by_module.values())

    # With `strict=False` nothing else shows that no key matched.
    @wrap(nn.Module, "load_state_dict")
    def load(original: Any, module: nn.Module, /, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            outcome = original(module, state_dict, *args, **kwargs)
        except RuntimeError:
            loaded(module, state_dict, None)
            raise
        loaded(module, state_dict, outcome)
        return outcome


def _keys(module: nn.Module) -> set[str]:
    """Return the module's keys without calling `state_dict()`, which runs hooks and may talk to other ranks."""
    tensors = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return {name for name, _ in tensors}


def _mismatch(missing: Iterable[str], unexpected: Iterable[str], keys: int, raised: bool) -> KeyMismatch | None:
    wanted = {_bare(key): key for key in missing}
    pairs = [(key, wanted[_bare(key)]) for key in unexpected if isinstance(key, str) and _bare(key) in wanted]
    return KeyMismatch(frames.user_site(), keys, len(pairs), *pairs[0], raised) if pairs else None


def _bare(key: str) -> str:
    return re.sub(r"(?<![^.])module\.", "", key)
