"""Keeps experiment trackers from recording a trial run."""

from __future__ import annotations

import os
from typing import Any

from dpdoctor.tracker.guard.wrapping import Function, wrap_on_import

_SETTINGS = {
    # Not "offline": that leaves a run on disk, written by a native helper, for `wandb sync` to upload.
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "COMET_MODE": "DISABLED",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}
# These name things on the user's server, which the local store lacks.
_UNSET = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_REGISTRY_URI")


def install(scratch: str) -> None:
    store = f"file://{scratch}/mlflow"
    os.environ.update(_SETTINGS, MLFLOW_TRACKING_URI=store)
    for name in _UNSET:
        os.environ.pop(name, None)
    # An argument in the script would win over the variable.
    wrap_on_import("wandb", "init", _disabled)
    wrap_on_import("mlflow", "set_tracking_uri", lambda function: lambda uri: function(store))


def _disabled(function: Function) -> Function:
    def init(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{**kwargs, "mode": "disabled"})

    return init
