"""loss-scaling's `StepGuard` beside accumulation, BatchNorm, FSDP and a resume, against one process."""

import copy
import os
import re
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.parallel import DistributedDataParallel

from pitfalls import launch, virtual_gpus
from tests.book.assembly import changed, run, state
from tools.readers.blocks import in_short

GUARD = in_short("loss-scaling", "1.1")


@pytest.fixture(autouse=True)
def gpus():
    with virtual_gpus(2):
        yield


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 2)).cuda()


def batches():
    """Five groups of two, and a short one. The second has a NaN on rank 0, the third an inf on rank 1."""
    torch.manual_seed(1)
    x, y = torch.randn(11, 16, 4), torch.randn(11, 16, 2)
    x[2, 0, 0], y[5, 1, 1] = torch.nan, torch.inf
    return list(zip(x.cuda(), y.cuda()))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)


def without_the_bad_groups():
    model, data = build(), batches()
    optimizer = sgd(model)
    for group in (data[0:2], data[6:8], data[8:10], data[10:]):
        optimizer.zero_grad()
        torch.stack([F.mse_loss(model(x), y) for x, y in group]).mean().backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.3) > 0.3
        optimizer.step()
    return state(model)


def wrapped(wrapper):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    model = nn.SyncBatchNorm.convert_sync_batchnorm(build())
    if wrapper == "FSDP2":
        return fully_shard(model)
    return FullyShardedDataParallel(model) if wrapper == "FSDP1" else DistributedDataParallel(model)


def accumulate(wrapper, model, optimizer, scaler, dtype, loader):
    """no-sync-placement's loop, changed as the two chapters say."""
    guard, loop = GUARD, in_short("no-sync-placement")
    if wrapper == "FSDP1":
        clip = re.search(r"In FSDP1: (.*?\)),", guard)[1]
        guard = changed(guard, ("nn.utils.clip_grad_norm_(self.model.parameters(), max_norm)", clip))
    if wrapper == "FSDP2":
        loop = re.sub(r"with nullcontext.*", "if True:", loop)
    loop = changed(
        loop,
        ("F.mse_loss(model(x), y)", "autocast(lambda: F.mse_loss(model(x), y))()"),
        ("loss.backward()", "scaler.scale(loss).backward()"),
        ("optimizer.step()", "guard.step(0.3)"),
    )
    guard = run(guard)["StepGuard"](model, optimizer, scaler)
    names = {"model": model, "optimizer": optimizer, "scaler": scaler, "guard": guard, "loader": loader}
    run(loop, **names, accumulation_steps=2, autocast=torch.autocast("cuda", dtype=dtype))
    return guard.skipped


def share(rank):
    return [(x[rank::2], y[rank::2]) for x, y in batches()]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2", "FSDP1"])
def test_bad_groups_leave_no_trace(wrapper, dtype):
    def train(rank):
        model = wrapped(wrapper)
        kind = ShardedGradScaler if wrapper == "FSDP1" else torch.amp.GradScaler
        scaler = kind(init_scale=1024, enabled=dtype == torch.float16)
        skipped = accumulate(wrapper, model, sgd(model), scaler, dtype, share(rank))
        return skipped, scaler.get_scale(), state(model)

    expected = 2, 256.0 if dtype == torch.float16 else 1.0, without_the_bad_groups()
    torch.testing.assert_close(launch(train, backend="nccl"), [expected] * 2, atol=5e-3, rtol=0)


def test_a_resume_just_before_a_bad_group_is_exact():
    def train(rank, stops):
        saved = None
        for start, stop in zip([0, *stops], stops):
            model = wrapped("DDP")
            parts = (
                model,
                torch.optim.AdamW(model.parameters(), fused=True),
                torch.amp.GradScaler(init_scale=1024),
            )
            for part, its_state in zip(parts, saved or []):
                part.load_state_dict(its_state)
            accumulate("DDP", *parts, torch.float16, share(rank)[start:stop])
            saved = copy.deepcopy([part.state_dict() for part in parts])
        return state(model)

    whole, resumed = (launch(train, stops, backend="nccl") for stops in ([11], [2, 11]))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)


@pytest.mark.parametrize("enabled", [False, True])
def test_under_fsdp2_a_nan_in_one_shard_makes_both_ranks_skip(enabled):
    def train(rank):
        model, scaler = wrapped("FSDP2"), torch.amp.GradScaler(init_scale=4, enabled=enabled)
        guard, before = run(GUARD)["StepGuard"](model, sgd(model), scaler), state(model)
        scaler.scale(model(share(rank)[0][0]).sum()).backward()
        if rank == 1:
            model[2].weight.grad.to_local().fill_(torch.nan)
        assert not torch.tensor(guard.step().item()).isfinite()
        torch.testing.assert_close(state(model), before)
        return guard.skipped, scaler.get_scale()

    assert launch(train, backend="nccl") == [(1, 2 if enabled else 1)] * 2


@pytest.mark.parametrize(
    ("dtype", "pattern", "steps"),
    [
        (torch.bfloat16, [True] * 19 + [False] + [True] * 30, 40),
        (
            torch.float16,
            [True, False] * 30,
            35,
        ),  # the 17th takes the scale below 1, and the 18th stops the job
    ],
)
def test_every_rank_stops_at_the_same_step_and_keeps_no_graph(dtype, pattern, steps):
    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()

    def train(rank):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        model, alive, calls = DistributedDataParallel(build()), weakref.WeakSet(), []
        model.register_forward_pre_hook(lambda *_: calls.append(len(alive)))
        x, y = share(rank)[0]
        loader = [(x * torch.nan if is_bad and rank == 1 else x, y) for is_bad in pattern]
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: alive.add(saved := Saved(tensor)) or saved, lambda saved: saved.tensor
        )
        with hooks, pytest.raises(FloatingPointError):
            run(in_short("loss-scaling"), model=model, optimizer=sgd(model), loader=loader, dtype=dtype)
        return calls

    assert launch(train, backend="nccl") == [[0] * steps] * 2
