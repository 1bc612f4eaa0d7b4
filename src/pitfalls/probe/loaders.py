"""Notes which samples a `DataLoader` reads, in whichever process reads them."""

import operator
import os
import time
from collections.abc import Callable, Sized
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info
from torch.utils.data._utils.fetch import _BaseDatasetFetcher, _IterableDatasetFetcher, _MapDatasetFetcher

from pitfalls.probe.records import Batch
from pitfalls.probe.tracing import OnCall, OnExit, Variables


class LoaderWatcher:
    """Each worker makes a new fetcher for each epoch, even a persistent worker. So fetchers count epochs."""

    def __init__(self, emit: Callable[[Any], None]) -> None:
        self.emit = emit
        self.began: dict[int, int] = {}
        self.watched: dict[Any, OnCall] = {
            _BaseDatasetFetcher.__init__: self._new_epoch,
            _MapDatasetFetcher.fetch: self._by_index,
            _IterableDatasetFetcher.fetch: self._from_stream,
        }

    def _new_epoch(self, variables: Variables) -> None:
        self.began[id(variables["self"])] = time.monotonic_ns()

    def _by_index(self, variables: Variables) -> None:
        fetcher = variables["self"]
        size = len(fetcher.dataset) if isinstance(fetcher.dataset, Sized) else 0
        self._note(fetcher, variables["possibly_batched_index"], size)

    def _from_stream(self, variables: Variables) -> OnExit:
        fetcher = variables["self"]

        def on_exit(variables: Variables, _: str | None) -> None:
            if not (fetcher.ended and fetcher.drop_last):
                self._note(fetcher, variables.get("data"), 0)

        return on_exit

    def _note(self, fetcher: Any, samples: Any, dataset_size: int) -> None:
        try:
            numbers = tuple(map(operator.index, samples if fetcher.auto_collation else [samples]))
        except TypeError:  # only a number tells one sample from another
            return
        if numbers:
            rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))
            worker = info.id if (info := get_worker_info()) else None
            self.emit(Batch(rank, worker, self.began.get(id(fetcher), 0), numbers, dataset_size))
