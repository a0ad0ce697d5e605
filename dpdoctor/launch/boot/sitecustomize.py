"""Starts the probe in each Python process of a run. Python imports this from PYTHONPATH as it starts."""

import importlib.util
import os
import sys


def _start_probe(here: str) -> None:
    # By path, since the script may run under an interpreter that has no dpdoctor installed.
    package = os.path.dirname(os.path.dirname(here))
    spec = importlib.util.spec_from_file_location("dpdoctor", os.path.join(package, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["dpdoctor"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    importlib.import_module("dpdoctor.probe.start").start()


def _hand_over_to_the_users_own() -> None:
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


def _boot() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if "DPDOCTOR_RUN" in os.environ:
        try:
            _start_probe(here)
        except Exception as error:
            # Python would carry on, and the script would run with no write guard.
            print(f"dpdoctor: cannot start inside {sys.executable}: {error!r}", file=sys.stderr, flush=True)
            os._exit(4)
    _hand_over_to_the_users_own()


if __name__ == "sitecustomize":
    _boot()
