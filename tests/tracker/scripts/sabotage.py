"""Makes the functions of the tracker that is running in this process raise."""

import inspect
import os
import sys

import dpdoctor

_PACKAGE = os.path.dirname(dpdoctor.__file__)
_TRACKER = os.path.join(_PACKAGE, "tracker")
_CALLERS = (_TRACKER, os.path.join(_PACKAGE, "strategies"))
_MODULES = (
    "dpdoctor.tracker.watchers.",
    "dpdoctor.strategies.dp.hooks.",
    "dpdoctor.strategies.ddp.hooks.",
    "dpdoctor.tracker.step_detector",
    "dpdoctor.compat.frames",
    "dpdoctor.backends.tensors",
)

always = False
# Unless `always` is set, each function fails once for each line that calls it, so that every round gets further.
failed = set()


def _stand_in(*args, _call=None, **kwargs):
    return _call(args, kwargs)


def _break(function):
    real = type(function)(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    real.__kwdefaults__ = function.__kwdefaults__

    def call(args, kwargs):
        caller = sys._getframe(2)
        code, route = caller.f_code, (function.__qualname__, caller.f_code, caller.f_lineno)
        if code.co_filename.startswith(_CALLERS) and (always or route not in failed):
            failed.add(route)
            raise ZeroDivisionError("sabotage")
        return real(*args, **kwargs)

    # The code is swapped, since the tracker already holds many functions. Its frames must not pass for a script's.
    call.__code__ = call.__code__.replace(co_filename=os.path.join(_TRACKER, "sabotage.py"))
    function.__code__ = _stand_in.__code__.replace(co_filename=call.__code__.co_filename)
    function.__kwdefaults__ = {"_call": call}


def begin():
    for name, module in list(sys.modules.items()):
        if name.startswith(_MODULES):
            own = [member for member in vars(module).values() if getattr(member, "__module__", None) == name]
            for member in own + [method for kind in own if inspect.isclass(kind) for method in vars(kind).values()]:
                if inspect.isfunction(member) and not member.__closure__:
                    _break(member)
