"""Starts the tracker in each Python process of a run. Python imports this from PYTHONPATH as it starts."""

import importlib.util
import os
import sys


def _start_tracker(here: str) -> None:
    # By path, since the script may run under an interpreter that has no dpdoctor installed.
    package = os.path.dirname(os.path.dirname(here))
    spec = importlib.util.spec_from_file_location("dpdoctor", os.path.join(package, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["dpdoctor"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    importlib.import_module("dpdoctor.startup").start()


def _report_fault(problem: str) -> None:
    try:
        # Telling the launcher ends the run. An old Python may be some tool's, and the script may survive its failure.
        if sys.version_info >= (3, 10):  # noqa: UP036
            exchange = importlib.import_module("dpdoctor.record.exchange")
            exchange.Exchange(os.environ["DPDOCTOR_RUN"]).write_fault(problem)
            return
    except Exception:
        pass
    print(problem, file=sys.stderr, flush=True)


def _boot() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if "DPDOCTOR_RUN" in os.environ:
        try:
            _start_tracker(here)
        except KeyboardInterrupt:
            # Python would call this a fatal error, and print our frames.
            os._exit(130)
        except Exception as error:
            try:
                _report_fault(f"dpdoctor cannot start inside {sys.executable}: {error!r}.")
                importlib.import_module("dpdoctor.errors").print_if_debugging(error)
            finally:
                # Python would carry on, and the script would run with no write guard.
                os._exit(4)
    # Hand over to the user's own. If there is none, `site` expects the error, and the name stays free.
    del sys.modules[__name__]
    __import__(__name__)


if __name__ == "sitecustomize":
    _boot()
