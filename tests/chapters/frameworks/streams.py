"""A Hugging Face stream. The book does not install `datasets`, so without it there is a stand-in."""

import importlib.util
import itertools
import sys
import types

import accelerate.data_loader
from torch.utils.data import IterableDataset


class _StandIn(IterableDataset):
    """Has what `prepare_data_loader` and the chapter use of `datasets.IterableDataset`."""

    def __init__(self, files, times=1):
        self.files, self.times, self.n_shards = files, times, len(files)

    def shard(self, num_shards, index):
        return _StandIn(self.files[index::num_shards], self.times)

    def repeat(self, num_times):
        return _StandIn(self.files, num_times)

    def __iter__(self):
        for _ in itertools.count() if self.times is None else range(self.times):
            yield from _samples(self.files)


def _samples(files):
    for file in files:
        for tokens in file:
            yield {"tokens": tokens.tolist()}


def stream_of_files(files):
    """Call it in a rank: it changes the process's modules."""
    if importlib.util.find_spec("datasets"):
        import datasets

        return datasets.IterableDataset.from_generator(_samples, gen_kwargs={"files": files})
    sys.modules["datasets"] = types.SimpleNamespace(IterableDataset=_StandIn)
    accelerate.data_loader.is_datasets_available = lambda: True
    return _StandIn(files)
