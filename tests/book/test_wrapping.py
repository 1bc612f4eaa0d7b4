"""The blocks that change how DDP wraps a model, beside accumulation, clipping and checkpointing."""

import contextlib
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from pitfalls import launch, virtual_gpus
from tools.readers.blocks import in_short

ACCUMULATE = in_short("no-sync-placement")
CHECKPOINT = in_short("ready-twice")
FIND_UNUSED = in_short("unused-parameters", "2")
FREEZE = in_short("unused-parameters", "1")
UNFREEZE = in_short("changed-after-wrap").partition("...\n")[2]
DATA = torch.randn(6, 2, 2, 3, 4, generator=torch.Generator().manual_seed(0))  # batch, rank, (x, y)
DATA[0, 0, 0] *= 100  # the one micro-batch that uses the expert: on rank 0, under no_sync


def run(block, **names):
    exec(block, names := names | {"torch": torch, "F": F, "DDP": DDP, "checkpoint": checkpoint})
    return names


class Net(nn.Module):
    def __init__(self, has_expert=False, reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.block, self.pooler = (nn.Linear(4, 4) for _ in range(3))
        self.expert = nn.Linear(4, 4) if has_expert else None
        self.reentrant, self.is_plain = reentrant, False

    def forward(self, inputs):
        x = self.backbone(inputs).tanh()
        if self.expert and inputs.abs().max() > 20:
            x = self.expert(x)
        for _ in range(2):
            if self.is_plain:
                x = self.block(x)
            elif self.reentrant:
                x = checkpoint(self.block, x, use_reentrant=True)
            else:
                x = run(CHECKPOINT, self=self, x=x)["x"]
        return x


def clipping_optimizer(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9, weight_decay=0.1)
    parameters = list(model.parameters())

    def clip(*_):
        nn.utils.clip_grad_norm_(parameters, 0.5)

    optimizer.register_step_pre_hook(clip)
    return optimizer


def accumulate(model, optimizer, batches):
    run(ACCUMULATE, model=model, optimizer=optimizer, loader=batches.cuda(), accumulation_steps=2)


def step_alone(model, optimizer, data):
    model.is_plain = True
    for group in data.split(2):
        torch.stack([F.mse_loss(model(x), y) for x, y in group.flatten(0, 1)]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def on_two_nodes(function):
    def main(rank):
        torch.cuda.set_device(local_rank := int(os.environ["LOCAL_RANK"]))
        return function(rank, local_rank)

    with virtual_gpus(2):
        return launch(main, nodes=2, backend="nccl")


@pytest.mark.parametrize("has_expert", [False, True])
def test_unused_layers_with_checkpointing_and_accumulation(has_expert):
    def main(rank, local_rank):
        block = FIND_UNUSED if has_expert else FREEZE
        model = run(block, model=Net(has_expert).cuda(), local_rank=local_rank)["model"]
        accumulate(model, clipping_optimizer(model), DATA[:, rank])
        return model.module.cpu().state_dict()

    alone = Net(has_expert)
    torch.testing.assert_close(on_two_nodes(main), [step_alone(alone, clipping_optimizer(alone), DATA)] * 2)


@pytest.mark.parametrize("keeps_old_wrapper", [False, True])
def test_unfreezing_keeps_the_optimizers_state(keeps_old_wrapper):
    def frozen():
        model = Net()
        model.backbone.requires_grad_(False)
        model.pooler.requires_grad_(False)
        return model

    def main(rank, local_rank):
        wrappers = [DDP(frozen().cuda(), gradient_as_bucket_view=True)]
        optimizer = clipping_optimizer(wrappers[0])
        accumulate(wrappers[0], optimizer, DATA[:2, rank])
        names = {"model": wrappers[0] if keeps_old_wrapper else wrappers.pop(), "local_rank": local_rank}
        exec(UNFREEZE, {"DDP": DDP}, names)
        accumulate(names["model"], optimizer, DATA[2:, rank])
        return names["model"].module.cpu().state_dict()

    optimizer = clipping_optimizer(alone := frozen())
    step_alone(alone, optimizer, DATA[:2])
    alone.backbone.requires_grad_(True)
    torch.testing.assert_close(on_two_nodes(main), [step_alone(alone, optimizer, DATA[2:])] * 2)


def test_a_static_graph_needs_its_first_micro_batch_outside_no_sync():
    def main(rank, syncs_first):
        model = DDP(Net(reentrant=True).cuda(), static_graph=True)
        if syncs_first:
            once, no_sync = [contextlib.nullcontext()], model.no_sync
            model.no_sync = lambda: once.pop() if once else no_sync()
        accumulate(model, clipping_optimizer(model), DATA[:, rank])
        return model.module.cpu().state_dict()

    with pytest.raises(RuntimeError, match="expect_autograd_hooks_ INTERNAL ASSERT FAILED"):
        on_two_nodes(lambda rank, _: main(rank, False))
    expected = step_alone(alone := Net(), clipping_optimizer(alone), DATA)
    torch.testing.assert_close(on_two_nodes(lambda rank, _: main(rank, True)), [expected] * 2)


def test_a_forward_copies_buffers_unless_the_one_before_was_under_no_sync_or_no_grad():
    """The table in inside-ddp."""

    def main(rank, _):
        inner = nn.Linear(4, 4)
        inner.register_buffer("mark", torch.zeros(()))
        model, copied, usual = DDP(inner.cuda()), [], torch.enable_grad
        for context in (usual, model.no_sync, usual, torch.no_grad, usual):
            model.module.mark.fill_(rank)
            with context():
                loss = model(DATA[1, rank, 0].cuda()).sum()
                if loss.requires_grad:
                    loss.backward()
            copied.append(model.module.mark.item() == 0)
        return copied

    assert on_two_nodes(main)[1] == [True, True, False, True, False]
