"""The blocks on data and checkpoints, beside the rest of a real job."""

import os
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

from pitfalls import launch, virtual_gpus
from tests.book import assembly
from tools.readers.blocks import in_short

ATOMIC = in_short("checkpoint-race", "1.1")
EVALUATION = in_short("padded-evaluation")
LOADING = in_short("map-location")
SEEDS = in_short("repeated-randomness")
STREAM = in_short("duplicated-samples")


def run(block, **names):
    return assembly.run(block, DistributedSampler=DistributedSampler, **names)


def on_nodes(function, world_size=2):
    def main(rank):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        return function(rank)

    with virtual_gpus(2):
        return launch(main, world_size=world_size, nodes=world_size, backend="nccl")


def test_a_save_that_fails_halfway_leaves_the_old_checkpoint(tmp_path):
    save, path = run(ATOMIC)["save_atomically"], tmp_path / "model.pt"
    save({"step": 1}, path)
    with mock.patch("os.fsync", side_effect=OSError("No space left on device")), pytest.raises(OSError):
        save({"step": 2}, path)
    assert torch.load(path) == {"step": 1}
    save({"step": 3}, path)
    assert torch.load(path) == {"step": 3} and os.listdir(tmp_path) == ["model.pt"]


@pytest.mark.parametrize(
    ("mmap", "atomic", "is_right"), [(False, False, True), (True, True, True), (True, False, False)]
)
def test_saving_over_a_mapped_checkpoint_changes_adams_step(tmp_path, mmap, atomic, is_right):
    def main(rank):
        save, path = run(ATOMIC)["save_atomically"] if atomic else torch.save, tmp_path / "state.pt"
        block = LOADING.replace('"cpu"', '"cpu", mmap=True') if mmap else LOADING
        for _ in range(2):  # a job, and its restart
            model = nn.Linear(64, 64).cuda()
            optimizer = torch.optim.AdamW(model.parameters())
            if path.exists():
                run(block, path=path, model=model, optimizer=optimizer)
            model(torch.ones(64).cuda()).sum().backward()
            optimizer.step()
            save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
        return [state["step"].item() for state in optimizer.state.values()]

    try:
        steps = on_nodes(main, world_size=1)
    except ChildProcessError:  # SIGBUS, if a step lies beyond the end of the emptied file
        steps = None
    assert (steps == [[2, 2]]) == is_right


def test_a_stream_gives_all_ranks_equal_batches_and_no_record_twice():
    def batches(rank, ranks, workers, count):
        with mock.patch.multiple(dist, get_rank=lambda: rank, get_world_size=lambda: ranks):
            records = run(STREAM, read_records=lambda: range(count))["Records"]()
        return [batch.tolist() for batch in DataLoader(records, 2, num_workers=workers)]

    def main(_):
        cases = [(3, 0, 14), (2, 2, 13), (3, 2, 4), (3, 0, 2)]
        return {case: [batches(rank, *case) for rank in range(case[0])] for case in cases}

    for (ranks, _, count), shards in launch(main, world_size=1)[0].items():
        assert len({tuple(map(len, shard)) for shard in shards}) == 1
        records = sorted(record for shard in shards for batch in shard for record in batch)
        assert records == list(range(count - count % ranks))


def test_the_book_has_one_way_to_seed():
    assert SEEDS in in_short("inexact-resume")


class Noise:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()], dtype=torch.float64)


@pytest.mark.parametrize("workers", [0, 2])
def test_no_draw_repeats_and_a_resumed_job_draws_what_the_whole_one_does(workers):
    def job(rank, epochs):
        seed_cpu = run(SEEDS)["seed_cpu"]
        seed_cpu(0)
        loader = DataLoader(random_split(Noise(), [4, 2])[0], 2, num_workers=workers)
        draws = []
        for epoch in epochs:
            torch.cuda.manual_seed(seed_cpu(0, epoch, rank))
            draws.append([*torch.cat(list(loader)).flatten().tolist(), torch.rand((), device="cuda").item()])
        return draws

    results = on_nodes(lambda rank: (job(rank, [0, 1]), job(rank, [1])))
    for part in (slice(None, -1), slice(-1, None)):  # the dataset's draws, and the GPU's
        draws = [draw for whole, _ in results for epoch in whole for draw in epoch[part]]
        assert len(set(draws)) == len(draws)
    assert all(whole[1:] == resumed for whole, resumed in results)


def classifier():
    torch.manual_seed(0)
    layers = nn.BatchNorm1d(4, momentum=0.5), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)
    model = nn.Sequential(*layers).cuda()
    model[2].eval()  # frozen
    model.register_buffer("seen", torch.zeros(()).cuda())
    return model


def sharded(model):
    fully_shard(model[1])
    return fully_shard(model)


BROADCAST = "broadcast_buffers" if torch.__version__ < (2, 13) else "forward_sync_buffers"
WRAPPERS = {
    "DDP": DDP,
    "DDP without the broadcast": lambda model: DDP(model, **{BROADCAST: False}),
    "SyncBatchNorm": lambda model: DDP(nn.SyncBatchNorm.convert_sync_batchnorm(model)),
    "FSDP": sharded,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_evaluation_scores_rank_0s_model_and_does_not_disturb_training(wrapper):
    points = torch.randn(317, 4, generator=torch.Generator().manual_seed(1))
    labels = (points.sum(1) > 0).long()
    # Without padding, rank 0 would have a batch more of the first, and rank 1 none of the second.
    test_sets = [TensorDataset(points[16:], labels[16:]), TensorDataset(points[:1], labels[:1])]

    def train(rank, evaluates):
        count_correct, scores = run(EVALUATION)["count_correct"], []
        model = WRAPPERS[wrapper](inner := classifier())
        inner, optimizer = getattr(model, "module", inner), torch.optim.SGD(model.parameters(), lr=0.3)
        modes = [module.training for module in model.modules()]
        for x, y in zip(points[rank:16:2].chunk(2), labels[rank:16:2].chunk(2), strict=True):
            optimizer.zero_grad()
            F.cross_entropy(model(x.cuda()), y.cuda()).backward()
            optimizer.step()
            inner.seen.fill_(rank)
            if evaluates:
                scores = [count_correct(model, each, 50) for each in test_sets]
        assert [module.training for module in model.modules()] == modes
        assert inner.seen == rank or wrapper in ("DDP", "SyncBatchNorm")  # which copy rank 0's anyway
        state = inner.state_dict().items()
        return scores, {k: (v.full_tensor() if hasattr(v, "full_tensor") else v).cpu() for k, v in state}

    def main(rank):
        (scores, _), (_, state) = results = train(rank, True), train(rank, False)
        if rank == 0:
            torch.testing.assert_close(results[0][1], state)
        (alone := classifier().eval()).load_state_dict(state)
        hits = [alone(x.cuda()).argmax(1).cpu() == y for x, y in (each.tensors for each in test_sets)]
        return scores, [[each.sum().item(), len(each)] for each in hits]

    (rank_0, expected), (rank_1, _) = on_nodes(main)
    assert rank_0 == rank_1 == expected


def test_an_optimizer_built_after_an_evaluation_under_fsdp_has_every_shard():
    def main(rank):
        model = sharded(classifier())
        shards = list(model.parameters())
        run(EVALUATION)["count_correct"](model, TensorDataset(torch.ones(4, 4), torch.ones(4).long()), 2)
        return all(now is before for now, before in zip(model.parameters(), shards, strict=True))

    assert on_nodes(main) == [True, True]
