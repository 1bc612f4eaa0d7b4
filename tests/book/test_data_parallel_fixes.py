"""The `DataParallel` chapters' blocks, pasted into one model, train it as one GPU does."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from pitfalls import launch, virtual_gpus
from tools import notebooks
from tools.readers.blocks import apply_diff, blocks_of, in_short, select

BROKEN = """
class Tagger(nn.Module):
    def __init__(self, use_gate=True):
        super().__init__()
        self.embed = nn.Embedding(10, 2)
        self.rnn = nn.GRU(2, 3)
        self.importance = torch.tensor([1.0, 0.5, 0.25]).cuda()
        self.widen = nn.Linear(3, 4)
        self.layers = [nn.Linear(4, 4).cuda(), nn.Linear(4, 4).cuda()]
        self.mix = self.gated if use_gate else self.plain

    def gated(self, x):
        return self.layers[0](x) * self.layers[1](x).sigmoid()

    def block(self, x):
        return x + self.mix(x)

    def forward(self, tokens, temperature=1.0):
        state = next(self.parameters()).new_zeros(len(tokens), 3)
        x = self.widen(self.rnn(self.embed(tokens), state[None])[0] * self.importance).relu_()
        margin = torch.ones(len(x), device="cuda:0")
        return (self.block(x) * margin[:, None, None] / temperature).transpose(1, 2)
"""
DIFFS = [
    ("stranded-tensor", "1"),
    ("captured-module", "1"),
    ("replica-has-no-parameters", "1"),
    ("wrong-split", "1.1"),
]


def chapter(id_):
    (path,) = (path for path in notebooks.paths() if path.stem == id_)
    return notebooks.read_plainly(path)


@pytest.fixture(scope="module")
def source():
    cells = [BROKEN]
    for id_, part in DIFFS:
        cells = apply_diff(cells, select(blocks_of(chapter(id_)), part).text)
    return "\n".join([*cells, in_short("first-gpu-fills-up", "1.1"), in_short("hooks-race")])


def program(source):
    names = {"torch": torch, "nn": nn, "F": F, "dist": dist, "cross_entropy": F.cross_entropy}
    exec(source, names)
    torch.manual_seed(0)
    return names | {"model": names["Tagger"]()}


def batches():
    """Padding leaves the second GPU fewer labels, or none. The last batch leaves it no sample."""
    generator = torch.Generator().manual_seed(1)
    x, y = (torch.randint(high, (14, 5), generator=generator) for high in (10, 4))
    y[2:4, 1:] = y[6:8] = -100
    return list(zip(x.split([4, 4, 5, 1]), y.split([4, 4, 5, 1])))


def gradients(model):
    return [param.grad.cpu() for param in model.parameters()]


def train(model, summed_loss, scaler):
    """Two micro-batches a step, as vector-loss says to accumulate, with clipping."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    for group in (batches()[:2], batches()[2:]):
        optimizer.zero_grad()
        count = sum((y != -100).sum().item() for _, y in group)
        for x, y in group:
            with torch.autocast("cuda", enabled=scaler.is_enabled()):
                loss = summed_loss(x, y) / count
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        scaler.step(optimizer)
        scaler.update()
    return [param.detach().cpu() for param in model.parameters()]


@pytest.mark.parametrize("float16", [False, True])
def test_they_train_together_with_accumulation_clipping_and_a_short_last_batch(source, float16, gpus):
    def scaler():
        return torch.amp.GradScaler(init_scale=128, enabled=float16)

    alone = program(source)["model"].cuda()
    wanted = train(alone, lambda x, y: F.cross_entropy(alone(x.cuda()), y.cuda(), reduction="sum"), scaler())

    names = program(source)
    model = names["model"]
    names["model"] = names["WithLoss"](model)
    exec(in_short("wrong-first-device", "1.1"), names)
    found = train(model, lambda x, y: names["net"](x, y)[0].sum(), scaler())
    torch.testing.assert_close(found, wanted, rtol=0, atol=2e-4 if float16 else 1e-6)


def test_a_loss_on_hooked_features_and_an_option_survive_a_short_last_batch(source, gpus):
    names = program(source)
    exec(in_short("wrong-first-device", "1.1"), names)
    model, net = names["model"], names["net"]
    for x, _ in batches():
        results = []
        for wrapper in (net, nn.DataParallel(model, device_ids=[1])):
            model.zero_grad()
            output, features = names["call_with_features"](wrapper, model.widen, x)
            (output.mean() + features.square().mean()).backward()
            option = eval(in_short("short-batch"), {"net": wrapper, "x": x})
            results.append([features, option, gradients(model)])
        torch.testing.assert_close(*results)
        assert results[0][0].min() < 0  # as they were before the in-place ReLU


def test_they_keep_working_after_a_move_to_ddp(source):
    x, y = batches()[0]
    ddp_loss = in_short("mean-of-means")  # vector-loss sends the reader there

    def step(rank):
        torch.cuda.set_device(local_rank := int(os.environ["LOCAL_RANK"]))
        names = program(source)
        model = names["model"].cuda()
        net = DDP(model, device_ids=[local_rank])
        logits, features = names["call_with_features"](net, model.widen, x.chunk(2)[rank].cuda())
        labels = y.chunk(2)[rank].cuda()
        names |= {"logits": logits, "labels": labels, "group": [(None, labels)]}
        exec(ddp_loss, names)
        (names["loss"] + features.square().mean()).backward()
        return gradients(model)

    with virtual_gpus(2):
        names = program(source)
        model = names["model"].cuda()
        logits, features = names["call_with_features"](nn.DataParallel(model, [0]), model.widen, x)
        (F.cross_entropy(logits, y.cuda()) + features.square().mean()).backward()
        torch.testing.assert_close(launch(step, backend="nccl"), [gradients(model)] * 2)


def test_lost_write_has_the_hook_of_hooks_race():
    cells = notebooks.code_cells(chapter("lost-write"), "fixed")
    assert any(in_short("hooks-race") in cell.source for cell in cells)
