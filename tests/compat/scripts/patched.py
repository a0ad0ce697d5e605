"""Writes down what dpdoctor patched that the manifest lacks, and then meets a name that torch lacks."""

import contextlib
import json
import pkgutil
import sys

from dpdoctor.compat import patch
from dpdoctor.compat.torch_names import MANIFEST, Names

patched, replace = [], patch.replace
patch.replace = lambda owner, name, value: patched.append((owner, name)) or replace(owner, name, value)
entries = [entry for part in MANIFEST.values() for entry in part]
MANIFEST["tracker"].append(Names("torch._C", "_renamed", without="a detail is lost"))
MANIFEST["simulated"].append(Names("torch.utils.dlpack_next", "_moved", without="another is lost"))
MANIFEST["simulated"].append(Names("torch.utils.flop_counter", "_removed"))

import torch  # noqa: E402

early = [name for name in ("torch._dynamo", "torch.utils.cpp_extension") if name in sys.modules]
torch.ones(1, device="cuda")
listed = set()
for entry in (entry for entry in entries if entry.module in sys.modules):
    for name in entry.names:
        owner, _, last = f"{entry.path}.{name}".lstrip(".").rpartition(".")
        with contextlib.suppress(AttributeError):
            listed.add((id(pkgutil.resolve_name(f"{entry.module}:{owner}")), last))
patched = [(owner, name) for owner, name in patched if getattr(owner, "__module__", owner.__name__).startswith("torch")]
kernels = torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1")
facts = {
    "imported early": early,
    "patched": [name for _, name in patched],
    "unlisted": [f"{owner.__name__}.{name}" for owner, name in patched if (id(owner), name) not in listed],
    # The simulator takes the `_foreach` ops from torch's own list.
    "kernels": [name[6:] for name in kernels if name.startswith("aten::") and not name.startswith("aten::_foreach")],
}
with open(sys.argv[1], "w") as file:
    json.dump(facts, file)

import torch.utils.flop_counter  # noqa: E402
