"""sharded-checkpoint's two functions, with Adam, a schedule, tied weights, a late head."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from pitfalls import launch, virtual_gpus
from tools.readers.blocks import in_short

STEPS = 4


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.tied, self.late, self.frozen = (nn.Linear(4, 4) for _ in range(4))
        self.tied.weight = self.body.weight
        self.frozen.requires_grad_(False)

    def forward(self, x, step):
        x = self.tied(self.frozen(self.body(x)).tanh())
        return self.late(x) if step >= 2 else x


def set_up(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)


def train_step(model, optimizer, scheduler, x, step):
    model(x, step).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()


def job(rank, block, out, start):
    """Returns the weights of a run that saves before every step, and of one resumed from each of `start`."""
    from torch.distributed.fsdp import fully_shard

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    exec(block, names := {"dist": dist, "torch": torch})
    x, results = torch.eye(4).chunk(dist.get_world_size())[rank].cuda(), []
    for folder in start:
        model = fully_shard(Net())
        optimizer, scheduler = set_up(model)
        first = 0
        if folder:
            model(x, 0).sum().backward()  # a trial pass, as to measure memory, leaves gradients
            first = names["load_sharded"](model, optimizer, out / folder, step=0, scheduler=scheduler)["step"]
        for step in range(first, STEPS):
            if not folder:
                names["save_sharded"](model, optimizer, out / f"step-{step}", step=step, scheduler=scheduler)
            train_step(model, optimizer, scheduler, x, step)
        results.append({name: value.full_tensor().cpu() for name, value in model.state_dict().items()})
    return results


def test_a_resume_from_any_step_on_any_number_of_ranks_equals_one_process(tmp_path):
    model, block = Net(), in_short("sharded-checkpoint")
    optimizer, scheduler = set_up(model)
    for step in range(STEPS):
        train_step(model, optimizer, scheduler, torch.eye(4), step)

    folders = [f"step-{step}" for step in range(STEPS)]
    with virtual_gpus(2):
        whole, *same = launch(job, block, tmp_path, [None, *folders], nodes=2, backend="nccl")[0]
        other = launch(job, block, tmp_path, folders, world_size=1, backend="nccl")[0]
    torch.testing.assert_close(same, [whole] * STEPS, rtol=0, atol=0)
    torch.testing.assert_close([whole, *other], [model.state_dict()] * (STEPS + 1))


def misuse(rank, block, folder, mistake):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import fully_shard

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    exec(block, names := {"dist": dist, "torch": torch})
    model = fully_shard(Net())
    names["save_sharded"](model, set_up(model)[0], folder)
    if mistake == "the same folder":
        names["save_sharded"](model, set_up(model)[0], folder)
    model = Net()
    model.new = nn.Linear(4, 4)
    try:
        names["load_sharded"](fully_shard(model), set_up(model)[0], folder)
    except dcp.CheckpointException as error:
        raise error.failures[rank][0] from None


@pytest.mark.parametrize(
    "mistake, error, message",
    [("the same folder", OSError, "step-1"), ("a new layer", RuntimeError, r"Missing key .*: model\.new")],
)
def test_a_mistake_is_not_silent(tmp_path, mistake, error, message):
    block = in_short("sharded-checkpoint")
    with virtual_gpus(2), pytest.raises(error, match=message):
        launch(misuse, block, tmp_path / "step-1", mistake, world_size=1, backend="nccl")
