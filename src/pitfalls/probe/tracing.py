"""Calls a handler whenever one of a few Python functions is called, through `sys.settrace`.

Unlike hooks or wrappers, tracing adds no frame and changes no code path: the traceback is the same
with and without it.
"""

import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any

Variables = dict[str, Any]
OnExit = Callable[[Variables, str | None], None]  # gets the function's variables and its error, if any
OnCall = Callable[[Variables], OnExit | None]  # returns what to call when the function ends, if anything


def tracer(watched: dict[Any, OnCall]) -> Callable[[FrameType, str, Any], Any]:
    # By identity: every call is looked up here, and hashing a code object is slow.
    handlers = {id(inspect.unwrap(function).__code__): on_call for function, on_call in watched.items()}

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        on_call = handlers.get(id(frame.f_code))
        on_exit = on_call(frame.f_locals) if on_call else None
        if on_exit is None:
            return None
        frame.f_trace_lines = False
        return _until_exit(on_exit)

    return trace


def _until_exit(on_exit: OnExit) -> Callable[[FrameType, str, Any], Any]:
    error = None

    def trace(frame: FrameType, event: str, details: Any) -> Any:
        nonlocal error
        if event == "exception" and details[0] is not StopIteration:
            error = f"{details[0].__name__}: " + str(details[1]).partition("\n")[0]
        elif event == "return":
            on_exit(frame.f_locals, error)
        return trace

    return trace
