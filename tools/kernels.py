"""Starts notebook kernels.

nbval's are forked from a server that has imported torch, since imports are half of a chapter's time.
`make refresh` starts a new interpreter for each chapter, so what nbval compares with was made without that.
"""

import atexit
import functools
import gc
import importlib
import json
import logging
import multiprocessing.forkserver
import os
import random
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn
from unittest import mock

import psutil
from jupyter_client.manager import KernelManager

from tools import ROOT

_PRELOADED = (
    "ipykernel.kernelapp",
    "matplotlib.backends.backend_agg",
    "matplotlib.figure",
    "numpy.random",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
)


def over_unix_sockets() -> dict[str, Any]:
    """A kernel manager's options. TCP ports are picked before the kernel starts, so others can take them."""
    connection_file = os.path.join(tempfile.gettempdir(), f"kernel-{uuid.uuid4().hex[:12]}.json")
    return {"transport": "ipc", "connection_file": connection_file}


@contextmanager
def nbval_over_unix_sockets() -> Iterator[None]:
    """For one kernel that nbval starts in the block."""
    with mock.patch("nbval.kernel.KernelManager", functools.partial(KernelManager, **over_unix_sockets())):
        yield


class _Kernel(psutil.Process):
    """As much of `Popen` as jupyter_client uses. Only the server could know the exit status."""

    stdin = stdout = stderr = None

    def poll(self) -> int | None:
        return None if self.is_running() else 0

    def send_signal(self, sig: int) -> None:
        with suppress(psutil.NoSuchProcess):  # or this would hide the error that says the kernel died
            super().send_signal(sig)


@functools.cache
def _server() -> "subprocess.Popen[str]":
    command = [sys.executable, "-m", __name__]
    server = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(server.communicate)
    return server


def _launch(command: list[str], *, cwd: str, env: dict[str, str], **_: Any) -> _Kernel:
    server: Any = _server()
    print(json.dumps([command[command.index("-f") :], str(cwd), env]), file=server.stdin, flush=True)
    return _Kernel(int(server.stdout.readline()))


@contextmanager
def forked() -> Iterator[None]:
    """For the kernels that start in the block."""
    with mock.patch("jupyter_client.provisioning.local_provisioner.launch_kernel", _launch):
        yield


def _fork_instead(_: object, arguments: Sequence[str], kept: Sequence[int]) -> int:
    """In place of starting `python -c CODE`."""
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *kept}:
            with suppress(OSError):  # the listing's own
                os.close(descriptor)
        for name in [name for name in sys.modules if name.startswith(("IPython", "ipykernel"))]:
            del sys.modules[name]  # or libraries would take a rank for a notebook
        exec(arguments[-1], {})
    finally:
        os._exit(0)


class _CurrentStderr:
    """torch's loggers keep the stream that they found at import, and a kernel replaces `sys.stderr` later."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


def _become_a_kernel(arguments: list[str], cwd: str, environment: dict[str, str]) -> NoReturn:
    os.setsid()
    print(os.getpid(), flush=True)  # only now, since jupyter_client notes the process group to signal
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with open(os.devnull, "r+") as nothing:
        for descriptor in range(3):
            os.dup2(nothing.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.modules["torch"].default_generator.seed()
    sys.modules["numpy.random"].seed()
    random.seed()
    # The server of `launch` would import torch too. It is forked now, while this process has one thread.
    multiprocessing.resource_tracker.ensure_running()  # type: ignore[attr-defined]
    multiprocessing.set_forkserver_preload(["pitfalls.child.preload"])
    with mock.patch("multiprocessing.util.spawnv_passfds", _fork_instead):
        multiprocessing.forkserver.ensure_running()
    loggers = (each for each in logging.root.manager.loggerDict.values() if hasattr(each, "handlers"))
    for handler in (handler for each in loggers for handler in each.handlers):
        if type(handler) is logging.StreamHandler:
            handler.setStream(_CurrentStderr())
    sys.modules["ipykernel.kernelapp"].launch_new_instance(arguments)
    sys.exit()


def _serve() -> None:
    del sys.path[0]  # a chapter cannot import from the repository's root
    # A kernel ends when its parent does, and shows figures inline. Both are read at import.
    os.environ |= {
        "JPY_PARENT_PID": str(os.getpid()),
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
    }
    gc.disable()
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if not os.fork():
            _become_a_kernel(*json.loads(line))


if __name__ == "__main__":
    _serve()
