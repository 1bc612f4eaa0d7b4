"""The fixes for wrong gradients and for ranks that take different paths, beside each other."""

import os
import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from pitfalls import launch, virtual_gpus
from tests.book.assembly import changed, run, state, whole
from tools.readers.blocks import in_short, put


@pytest.fixture(autouse=True)
def gpus():
    with virtual_gpus(3):
        yield


def on_ranks(function, *arguments, **options):
    def main(rank):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        return function(rank, *arguments)

    return launch(main, backend="nccl", **options)


def build(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4, bias=False), *middle, nn.Linear(4, 3)).cuda()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)


def padded_batches():
    """Seven for each of two ranks. Rank 1's second is all padding, and so are both ranks' next two."""
    torch.manual_seed(1)
    x, labels = torch.randn(2, 7, 6, 4), torch.randint(3, (2, 7, 6))
    labels[torch.rand(2, 7, 6) < 0.4] = labels[1, 1] = labels[:, 2:4] = -100
    return x.cuda(), labels.cuda()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("wrap", [DDP, fully_shard])
def test_token_counts_with_accumulation_uneven_streams_and_mixed_precision(wrap, dtype):
    loop = changed(
        in_short("no-sync-placement"),
        ("iter(loader)", "until_any_rank_runs_out(loader)"),
        ("(x, y)", "(x, labels)"),
        ("loss.backward()", "scaler.scale(loss).backward()"),
        ("optimizer.step()", "guard.step(0.2)"),
    )
    loss = "with torch.autocast('cuda', dtype=dtype):\n    logits = model(x)\n" + in_short(
        "mean-of-means", "1.2"
    )
    cells = put([loop], loss, "loss = F.mse_loss(model(x), y) / len(group)")
    (loop,) = put(
        cells, in_short("mean-of-means", "1.1"), "for number, (x, labels) in enumerate(group, 1):", "before"
    )
    if wrap is fully_shard:
        loop = re.sub(r"with nullcontext.*", "if True:", loop)

    def train(rank):
        model, (x, labels) = wrap(build()), padded_batches()
        optimizer, scaler = sgd(model), torch.amp.GradScaler(init_scale=1024, enabled=dtype == torch.float16)
        names = run(
            in_short("uneven-inputs", "1.1"), model=model, optimizer=optimizer, scaler=scaler, dtype=dtype
        )
        guard = run(in_short("loss-scaling", "1.1"))["StepGuard"](model, optimizer, scaler)
        for _ in range(2):
            stream = zip(x[rank, : 5 + 2 * rank], labels[rank])
            run(loop, **names, guard=guard, loader=stream, accumulation_steps=2)
        return state(model), guard.skipped

    model, (x, labels) = build(), padded_batches()
    optimizer = sgd(model)
    for group in [slice(0, 2), slice(2, 4), slice(4, 5)] * 2:
        optimizer.zero_grad()
        F.cross_entropy(model(x[:, group].reshape(-1, 4)), labels[:, group].flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
    torch.testing.assert_close(on_ranks(train), [(state(model), 0)] * 2, atol=4e-3, rtol=0)


def test_the_global_batch_is_kept_with_accumulation():
    def train(rank, accumulation_steps):
        torch.manual_seed(1)
        dataset = TensorDataset(torch.randn(20, 4).cuda(), torch.randn(20, 3).cuda())
        names = {"DataLoader": DataLoader, "DistributedSampler": DistributedSampler, "dataset": dataset}
        names = run(
            in_short("global-batch-size"), **names, GLOBAL_BATCH_SIZE=8, accumulation_steps=accumulation_steps
        )
        model = DDP(build())
        run(in_short("no-sync-placement"), **names, model=model, optimizer=sgd(model))
        return state(model)

    torch.testing.assert_close(on_ranks(train, 2), on_ranks(train, 1, world_size=1) * 2)


def test_a_plateau_and_an_early_stop_with_sync_batchnorm_and_validation_on_rank_0():
    epoch = """
for epoch in range(9):
    optimizer.zero_grad()
    F.mse_loss(model(x), y).backward()
    optimizer.step()
    loss_sum, count = (-0.5 if rank else 1) * epoch * len(x), len(x)  # falls only on rank 1
    PLATEAU
    VALIDATE
    should_stop = rank == 0 and optimizer.param_groups[0]["lr"] < 0.01
    STOP
"""
    cells = put([epoch], in_short("diverging-schedules"), "PLATEAU")
    (epoch,) = put(put(cells, in_short("one-rank-only"), "VALIDATE"), in_short("one-rank-only", "2"), "STOP")

    def train(rank):
        torch.manual_seed(1)
        x, y = torch.randn(8, 4).cuda(), torch.randn(8, 3).cuda()

        def validate(model):
            score = F.mse_loss(model.eval()(x), y).item()
            model.train()
            return score

        block = in_short("per-gpu-batchnorm", "1.1")
        model = run(block, model=build(nn.BatchNorm1d(4)), local_rank=rank)["model"]
        optimizer, share = sgd(model), slice(rank, None, dist.get_world_size())
        names = {"scheduler": ReduceLROnPlateau(optimizer, patience=1), "x": x[share], "y": y[share]}
        names = run(epoch, **names, model=model, optimizer=optimizer, validate=validate, rank=rank)
        return names["epoch"], state(model)

    (alone,) = on_ranks(train, world_size=1)
    assert alone[0] == 4
    torch.testing.assert_close(on_ranks(train), [alone] * 2)


@pytest.mark.parametrize("block", [("one-rank-only", "1"), ("per-gpu-batchnorm", "1.2")])
def test_running_alone_on_rank_0_leaves_a_frozen_batchnorm_frozen(block):
    model, samples = nn.Module(), torch.ones(2, 4).cuda()
    model.module = build(nn.BatchNorm1d(4).eval(), nn.Dropout())
    modes = [module.training for module in model.modules()]
    run(in_short(*block), model=model, rank=0, samples=samples, validate=lambda inner: inner(samples))
    assert [module.training for module in model.modules()] == modes


def test_a_reduced_buffer_is_left_alone_in_validation():
    layer = nn.Identity().eval()
    layer.seen = torch.zeros(3, dtype=torch.int64)
    run(in_short("buffer-broadcast"), self=layer, labels=torch.tensor([1]))
    assert not layer.seen.any()


def test_ranks_cannot_agree_after_a_caught_oom():
    def train(rank):
        model, any_rank = DDP(build()), run(in_short("one-rank-only", "2.1"))["any_rank"]
        loss = model(torch.ones(2, 4).cuda()).sum()
        if rank == 0:  # rank 1 has caught an error in place of this
            loss.backward()
        any_rank(rank == 1)

    with pytest.raises(RuntimeError, match="ranks disagree"):
        on_ranks(train)


def test_a_reduced_buffer_survives_accumulation_and_a_resume_on_more_ranks():
    class Counter(nn.Linear):
        def __init__(self):
            super().__init__(1, 1)
            self.register_buffer("seen", torch.zeros(3, dtype=torch.int64))

        def forward(self, labels):
            run(in_short("buffer-broadcast"), self=self, labels=labels)
            return super().forward(labels[:, None].float())

    torch.manual_seed(1)
    labels = torch.randint(3, (3, 6))

    def train(rank, saved):
        model = Counter().cuda()
        model.load_state_dict(saved or model.state_dict())
        model, share = DDP(model), labels[:, rank :: dist.get_world_size()].cuda()
        loader = [(each, each[:, None].float()) for each in share]
        run(
            in_short("no-sync-placement"),
            model=model,
            optimizer=sgd(model),
            loader=loader,
            accumulation_steps=2,
        )
        return state(model)

    for result in on_ranks(train, on_ranks(train, None)[0], world_size=3):
        assert result["seen"].tolist() == (2 * labels.flatten().bincount()).tolist()


@pytest.mark.skipif(
    torch.__version__ < "2.13", reason="the broadcast is an in-place write that autograd sees"
)
def test_two_forward_passes_work_beside_the_buffer_broadcast():
    def gradient(rank, wrap):
        model, x = build(nn.BatchNorm1d(4)), torch.randn(2, 6, 4).cuda()
        net = wrap(model)
        (net(x[0]) - net(x[1])).square().mean().backward()
        return model[0].weight.grad.cpu()

    torch.testing.assert_close(on_ranks(gradient, DDP), [gradient(0, lambda model: model)] * 2)


def test_the_conversion_drops_what_a_subclass_of_batchnorm_adds():
    class WithActivation(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    layer, x = WithActivation(1).eval(), -torch.ones(2, 1)
    assert (layer(x) == 0).all()
    assert (nn.SyncBatchNorm.convert_sync_batchnorm(layer)(x) < 0).all()


def other_statistics(sum_over_ranks, global_mean, model, x):
    """The gradients of the losses that per-rank-statistics lists."""
    truth = (x[:, :3] > 0).float()

    def dice(out):
        out = out.sigmoid()
        return 2 * sum_over_ranks((out * truth).sum()) / sum_over_ranks((out + truth).sum())

    def rmse(out):
        return global_mean((out - truth).flatten() ** 2).sqrt()

    def normalised(out):
        mean = global_mean(out)
        return global_mean(truth * (out - mean) / global_mean((out - mean) ** 2).sqrt()).sum()

    def detection(out):
        return sum_over_ranks((truth * out**2).sum()) / sum_over_ranks(truth.sum()).clamp(min=1)

    gradients = []
    for loss in (detection, dice, rmse, normalised):
        model.zero_grad()
        loss(model(x)).backward()
        gradients.append([whole(p.grad) for p in model.parameters()])
    return gradients


@pytest.mark.parametrize("wrap", [DDP, fully_shard])
def test_global_statistics_with_unequal_and_empty_shares(wrap):
    torch.manual_seed(1)
    x = torch.randn(16, 4)

    def on_a_share(rank):
        names, share = run(in_short("per-rank-statistics")), x.split([5, 11, 0])[rank].cuda()
        return other_statistics(names["SumOverRanks"].apply, names["global_mean"], wrap(build()), share)

    right = other_statistics(lambda total: total, lambda values: values.mean(dim=0), build(), x.cuda())
    torch.testing.assert_close(on_ranks(on_a_share, world_size=3), [right] * 3)
