"""Lets known downloaders make new real files, so that nothing is fetched twice."""

from __future__ import annotations

from typing import Any

from dpdoctor.probe.guard import policy
from dpdoctor.probe.guard.table import table
from dpdoctor.probe.guard.wrapping import Function, wrap_on_import
from dpdoctor.record import writes

# None of these runs the script's code, but for a progress callback.
_DOWNLOADERS = {
    "urllib.request": ("urlretrieve",),
    "torch.hub": ("download_url_to_file", "_get_cache_or_reload"),
    "torchvision.datasets.utils": ("download_url", "download_file_from_google_drive", "extract_archive"),
    "huggingface_hub.file_download": ("hf_hub_download",),
    "huggingface_hub._snapshot_download": ("snapshot_download",),
}


def install() -> None:
    for module, names in _DOWNLOADERS.items():
        for name in names:
            wrap_on_import(module, name, _downloading)


def _downloading(function: Function) -> Function:
    def download(*args: Any, **kwargs: Any) -> Any:
        written: set[str] = set()
        token = policy.download.set(written)
        try:
            result = function(*args, **kwargs)
        finally:
            policy.download.reset(token)
        # Until here they count as temporary: half a file would pass for a whole one in the next run.
        for path in written:
            table.log(writes.KEPT, path)
        return result

    return download
