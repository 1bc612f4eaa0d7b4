"""Keeps our frames out of the reader's tracebacks and warnings."""

import functools
import os
import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

_OUR_FOLDER = os.path.dirname(__file__) + os.sep


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def hide_our_frames(error: BaseException) -> None:
    """Call this in an `except` block, then use a bare `raise`, which does not add the frame back."""
    kept: list[TracebackType] = []
    entry, inside = error.__traceback__, False
    while entry is not None:
        module = _module(entry.tb_frame)
        # torch._ops is only there because we call operators from Python.
        inside = module.startswith("pitfalls.") or (inside and module == "torch._ops")
        if not inside:
            kept.append(entry)
        entry = entry.tb_next
    rebuilt = None
    for entry in reversed(kept):
        rebuilt = TracebackType(rebuilt, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = rebuilt


def blame_the_caller(show: Callable[[Any], None], warning: Any) -> None:
    """Wraps `warnings._showwarnmsg`. C++ attributes a warning to the innermost frame, which is often ours."""
    if warning.filename.startswith(_OUR_FOLDER):
        frame: Any = sys._getframe()
        while frame.f_back and _module(frame).startswith(("pitfalls.", "torch._ops", "warnings")):
            frame = frame.f_back
        warning.filename, warning.lineno = frame.f_code.co_filename, frame.f_lineno
    show(warning)


def hidden(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `function` fail as a C++ function would: with no frame of its own."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            hide_our_frames(error)
            raise

    return call
