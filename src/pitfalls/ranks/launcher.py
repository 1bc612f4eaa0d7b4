"""`launch`: calls a function in several processes, from a notebook."""

import multiprocessing.connection
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from pitfalls import startup
from pitfalls.frames import hide_our_frames
from pitfalls.ranks import janitor, server, transcripts, worker
from pitfalls.ranks.environment import rank_variables
from pitfalls.ranks.failures import Failure
from pitfalls.ranks.shipping import Parcel
from pitfalls.ranks.transcripts import describe_exit
from pitfalls.ranks.waiting import GRACE_SECONDS, STARTUP_SECONDS


@dataclass
class Rank:
    seat: worker.Seat
    parcel: Parcel
    process: Any
    pipe: multiprocessing.connection.Connection
    started: bool = False
    outcome: bytes | Failure | int | None = None  # a result, an exception, or the exit code of a sudden death
    printed: int = 0

    @property
    def label(self) -> str:
        return f"rank {self.seat.rank}"

    def listen(self) -> None:
        try:
            while self.outcome is None and self.pipe.poll():
                message = self.pipe.recv()
                self.started, self.outcome = True, None if isinstance(message, str) else message
        except (EOFError, OSError):
            self.process.join()
        if self.outcome is None:
            self.outcome = self.process.exitcode

    def print_output(self, *, finished: bool) -> None:
        path = self.seat.folder / "output"
        if path.exists():
            with path.open("rb") as file:
                file.seek(self.printed)
                new = file.read()
            new = new if finished else new[: new.rfind(b"\n") + 1]
            self.printed += len(new)
            print(transcripts.labelled(self.label, new.decode("utf-8", "replace").splitlines()), end="")


def launch(
    fn: Callable[..., Any], *args: Any, world_size: int = 2, backend: str | None = "gloo", timeout: float = 60
) -> list[Any]:
    """Calls `fn(rank, *args)` in `world_size` processes, and returns the results by rank.

    The ranks share a process group of `backend`, unless that is None. If a rank fails, its exception is
    raised here. If they run for more than `timeout` seconds, a TimeoutError says where each one stands.
    """
    try:
        _check_arguments(fn, world_size, backend, timeout)
        with ExitStack() as cleanup:
            scratch = cleanup.enter_context(janitor.scratch_folder())
            ranks = []
            for rank in range(world_size):
                environment = dict(os.environ) | rank_variables(rank, world_size)
                environment.pop(startup.OUTPUT_FOLDER, None)
                seat = worker.Seat(rank, world_size, backend, scratch, environment)
                ranks.append(cleanup.enter_context(_running(seat, Parcel((fn, args)))))
            try:
                _wait(ranks, timeout)
            finally:
                for member in ranks:
                    member.print_output(finished=True)
            return _results(ranks, timeout)
    except Exception as error:
        hide_our_frames(error)
        raise


def _check_arguments(fn: Any, world_size: int, backend: str | None, timeout: float) -> None:
    if not callable(fn):
        raise TypeError(f"launch needs a function to call in each rank, not {fn!r}")
    startup.check_count("world_size", world_size)
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if backend not in (None, "gloo", "nccl", "cpu:gloo,cuda:nccl"):
        raise ValueError(f"backend must be 'gloo', 'nccl', 'cpu:gloo,cuda:nccl' or None, not {backend!r}")
    if backend is not None and "nccl" in backend and not torch.cuda.device_count():
        raise RuntimeError("The 'nccl' backend needs GPUs. Call pitfalls.use_gpus() first.")


@contextmanager
def _running(seat: worker.Seat, parcel: Parcel) -> Iterator[Rank]:
    context = server.context()
    ours, theirs = context.Pipe()
    process = context.Process(target=worker.main, args=(seat, parcel, theirs))
    with ours, ExitStack() as cleanup:
        with theirs, server.clean_slate():
            process.start()
        cleanup.callback(process.close)
        cleanup.callback(process.join)
        cleanup.enter_context(janitor.disposing(process.pid))
        yield Rank(seat, parcel, process, ours)


def _wait(ranks: list[Rank], timeout: float) -> None:
    deadline, running, failing = time.monotonic() + STARTUP_SECONDS, False, False
    while (pending := [rank for rank in ranks if rank.outcome is None]) and time.monotonic() < deadline:
        multiprocessing.connection.wait([rank.pipe for rank in pending], timeout=0.1)
        for rank in pending:
            rank.listen()
        ranks[0].print_output(finished=False)  # only the first can be live without mixing the order
        if not failing and any(isinstance(rank.outcome, (Failure, int)) for rank in ranks):
            deadline, failing = time.monotonic() + GRACE_SECONDS, True
        elif not (failing or running) and all(rank.started for rank in ranks):
            deadline, running = time.monotonic() + timeout, True


def _results(ranks: list[Rank], timeout: float) -> list[Any]:
    failures = [(rank, rank.outcome) for rank in ranks if isinstance(rank.outcome, Failure)]
    causes = [(rank, failure) for rank, failure in failures if not failure.is_echo]
    deaths = [
        f"{rank.label} {describe_exit(rank.outcome)}" for rank in ranks if isinstance(rank.outcome, int)
    ]
    if deaths and not causes:
        raise ChildProcessError("; ".join(deaths))
    if failures:
        raise _first_failure(causes or failures)
    if stuck := [rank for rank in ranks if rank.outcome is None]:
        transcripts.request_stacks([rank.process.pid for rank in stuck], [rank.seat.folder for rank in stuck])
        positions = [
            transcripts.position(rank.label, rank.seat.folder)
            if rank in stuck
            else f"{rank.label} has returned."
            for rank in ranks
        ]
        raise TimeoutError("\n".join([f"Still running after {timeout:g} s.", *positions]))
    return [rank.parcel.read_reply(rank.outcome) for rank in ranks if isinstance(rank.outcome, bytes)]


def _first_failure(failures: list[tuple[Rank, Failure]]) -> BaseException:
    """The lowest rank's exception. Which rank failed first is a race."""
    groups: dict[tuple[str, str], list[str]] = {}
    for rank, failure in failures:
        groups.setdefault((failure.type_name, failure.message), []).append(rank.label)
    for position, ((type_name, message), labels) in enumerate(groups.items()):
        ending = f": {message}" if position else ""
        print(transcripts.labelled(", ".join(labels), f"raised {type_name}{ending}".splitlines()), end="")
    rank, failure = failures[0]
    return failure.rebuild(rank.parcel.read_reply)
