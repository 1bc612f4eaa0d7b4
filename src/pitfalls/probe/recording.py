"""`record`: gathers the events of this process and of those that it starts."""

import importlib
import os
import pickle
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from pitfalls import startup
from pitfalls.probe.records import Batch, Collective, ParallelCall, Record, Transfer, Worker
from pitfalls.probe.tracing import tracer
from pitfalls.probe.watcher import Watcher
from pitfalls.ranks.janitor import scratch_folder


def _watch(folder: Path, in_child: bool) -> None:
    def emit(event: Any) -> None:
        # Straight to a file, so that a process that hangs or is killed has still told us.
        with (folder / str(os.getpid())).open("ab") as file:
            file.write(pickle.dumps(event))

    sys.settrace(tracer(Watcher(emit, in_child).watched))


def start_in_child(folder: str) -> None:
    # Optimizers and DDP import this. Traced, that takes twice as long, and each forked worker repeats it.
    importlib.import_module("torch._dynamo")
    torch.autograd.set_multithreading_enabled(False)
    _watch(Path(folder), in_child=True)


def _events(folder: Path) -> Iterator[Any]:
    for path in sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime_ns):
        with path.open("rb") as file:
            while file.peek(1):
                yield pickle.load(file)


@contextmanager
def record() -> Iterator[Record]:
    """Records what `DataParallel`, loaders, worker processes and ranks do in the block, for `draw`.

    The record is filled in when the block ends, also if it ends in an error.
    """
    result, previous = Record(), sys.gettrace()
    with (
        scratch_folder() as folder,
        startup.environment(startup.passing_on(startup.RECORD_FOLDER, str(folder))),
        torch.autograd.set_multithreading_enabled(False),  # real GPUs run backward on threads we cannot trace
    ):
        _watch(folder, in_child=False)
        try:
            yield result
        finally:
            sys.settrace(previous)
            lists: dict[type, list[Any]] = {
                ParallelCall: result.calls,
                Transfer: result.transfers,
                Worker: result.workers,
                Collective: result.collectives,
                Batch: result.batches,
            }
            for event in _events(folder):
                lists[type(event)].append(event)
            result.workers.sort(
                key=lambda worker: [int(number) for number in re.findall(r"\d+", worker.name)]
            )
            result.collectives.sort(key=lambda collective: collective.rank)
