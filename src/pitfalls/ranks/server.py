"""The forkserver that ranks are forked from. Nothing here imports torch, so both can import it at once."""

import multiprocessing
import multiprocessing.forkserver
import multiprocessing.util
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from pitfalls import startup
from pitfalls.ranks import janitor


def context() -> Any:
    """Never plain fork, which hangs once this process has run an operator on several threads.

    Starts the server if need be, and does not wait for it.
    """
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    multiprocessing.set_forkserver_preload(["pitfalls.ranks.preload"])
    janitor.remove_at_exit(multiprocessing.util.get_temp_dir())  # holds the server's socket
    with clean_slate(), _in_sessions_of_their_own():
        multiprocessing.forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


@contextmanager
def clean_slate() -> Iterator[None]:
    # multiprocessing would run the calling script again in each rank. The parcel makes that needless.
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        # The server outlives this call, so it must start with no virtual GPUs and no recording.
        with startup.environment(dict.fromkeys(startup.HOOKS)):
            yield
    finally:
        sys.modules["__main__"] = main


@contextmanager
def _in_sessions_of_their_own() -> Iterator[None]:
    """The server and the resource tracker exit when we do. A kernel waits for its process group first."""

    def spawn(path: Any, args: Any, passfds: Sequence[int]) -> int:
        helper = subprocess.Popen(
            args, executable=os.fsdecode(path), pass_fds=passfds, start_new_session=True
        )
        helper.returncode = 0  # multiprocessing looks after it, so Popen must not warn that it still runs
        return helper.pid

    original, multiprocessing.util.spawnv_passfds = multiprocessing.util.spawnv_passfds, spawn
    try:
        yield
    finally:
        multiprocessing.util.spawnv_passfds = original
