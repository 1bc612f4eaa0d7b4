"""The blocks of the chapters on FSDP, tensor and pipeline parallelism, run together against one process."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from pitfalls import launch, virtual_gpus
from tools import ROOT, notebooks
from tools.readers.blocks import in_short

SEEDED = torch.Generator().manual_seed(0)
X, Y = 3 * torch.randn(2, 16, 4, generator=SEEDED)
TOKENS, LABELS = torch.randint(1, 10, (2, 12, 5), generator=SEEDED)
LABELS[0, 1:] = -100
KNOWN = (PipelineStage, ScheduleGPipe, ColwiseParallel, RowwiseParallel, parallelize_module, fully_shard)


def paste(chapter, part, names):
    names.update({"torch": torch, "nn": nn, "F": F, "dist": dist}, **{each.__name__: each for each in KNOWN})
    exec(in_short(chapter, part), names)
    return names


def on_two_nodes(function, world_size=2):
    def main(rank):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.manual_seed(0)
        return function(rank)

    torch.manual_seed(0)
    with virtual_gpus(2):
        return launch(main, world_size=world_size, nodes=2, backend="nccl")


def whole(tensors):
    return [(t.full_tensor() if isinstance(t, DTensor) else t).detach().cpu() for t in tensors]


def accumulate_and_clip(model, x, y, clip=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
    for _ in range(2):
        optimizer.zero_grad()
        for inputs, targets in zip(x.chunk(2), y.chunk(2), strict=True):
            (F.mse_loss(model(inputs).float(), targets) / 2).backward()
        norm = clip() if clip else nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert norm > 1
        optimizer.step()
    return whole([norm.float(), *model.parameters()])


def fsdp2_clipping(model):
    return lambda: paste("sharded-clipping", "2.3", {"model": model})["norm"]


class Scale(nn.Module):
    """A bare parameter in a module of its own."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def reset_parameters(self):
        nn.init.ones_(self.weight)

    def forward(self, x):
        return x * self.weight


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_norm, self.q_norm = nn.LayerNorm(4), Scale()
        self.q, self.out = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        heads = self.q(self.input_norm(x)).view(len(x), -1, 4)
        return x + self.out(self.q_norm(heads).flatten(1))


def block_in_the_text(chapter, word):
    cells = notebooks.read_plainly(ROOT / f"notebooks/{chapter}.ipynb").cells
    (text,) = (cell.source for cell in cells if word in cell.source)
    return text.split("```")[1].removeprefix("python")


def sum_partial_gradients(model):
    exec(block_in_the_text("model-parallel/replicated-weights-drift", "On an older torch"), {"model": model})


@pytest.mark.slow
@pytest.mark.parametrize("dp_size, dtype", [(1, None), (2, None), (2, torch.bfloat16)])
def test_tensor_parallelism_with_meta_init_fsdp_accumulation_and_clipping(tmp_path, dp_size, dtype):
    torch.manual_seed(1)
    torch.save((alone := Attention()).state_dict(), path := tmp_path / "weights.pt")

    def main(rank):
        mesh = init_device_mesh("cuda", (dp_size, 2), mesh_dim_names=("dp", "tp"))
        with torch.device("meta"):
            model = Attention()
        paste("replicated-weights-drift", "1", {"model": model, "tp_mesh": mesh["tp"]})
        if dp_size > 1:
            fully_shard(model, mesh=mesh["dp"], mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
        paste("meta-init", "1", {})["materialize"](model, path)
        mine = slice(mesh["dp"].get_local_rank(), None, dp_size)

        def clip():
            if torch.__version__ < (2, 12) and dp_size == 1:
                sum_partial_gradients(model)
            return fsdp2_clipping(model)()

        return accumulate_and_clip(model, X[mine].cuda(), Y[mine].cuda(), clip)

    results = on_two_nodes(main, 2 * dp_size)
    close = 0.01 if dtype else 1e-5
    expected = [accumulate_and_clip(alone, X, Y)] * len(results)
    torch.testing.assert_close(results, expected, atol=close, rtol=close)


def test_what_the_drift_chapter_warns_of():
    def main(rank):
        model, calls = Attention().cuda().requires_grad_(False), []
        paste("replicated-weights-drift", "1", {"model": model, "tp_mesh": init_device_mesh("cuda", (2,))})
        layer = fully_shard(nn.Linear(4, 4))
        layer.weight.register_hook(calls.append)
        layer(X.cuda()).sum().backward()
        return model.q_norm.weight.requires_grad, calls

    assert on_two_nodes(main) == [(True, [])] * 2


def test_only_an_older_torch_needs_partial_gradients_summed_before_clipping():
    def is_clipped(sums_first):
        model = Attention().cuda()
        paste("replicated-weights-drift", "1", {"model": model, "tp_mesh": init_device_mesh("cuda", (2,))})
        model(X.cuda()).sum().backward()
        if sums_first:
            sum_partial_gradients(model)
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        return model.q_norm.weight.grad.full_tensor().norm().item() < 2e-3

    results = on_two_nodes(lambda rank: (is_clipped(False), is_clipped(True)))
    assert results == [(torch.__version__ >= (2, 12), True)] * 2


def test_the_drift_chapters_block_refuses_weights_that_came_untied():
    line = "keep_whole(model.input_norm, tp_mesh)"
    untied = in_short("replicated-weights-drift").replace(line, f"{line}; keep_whole(model.twin, tp_mesh)")
    tied = untied.replace("# Tied weights", "model.twin.weight = model.input_norm.weight  #")

    def main(rank):
        def parallelize(block):
            model = Attention().cuda()
            model.twin = nn.RMSNorm(model.input_norm.normalized_shape)
            model.twin.weight = model.input_norm.weight
            names = {"model": model, "tp_mesh": init_device_mesh("cuda", (2,))}
            exec(block, names | {each.__name__: each for each in KNOWN})
            return model.twin.weight is model.input_norm.weight

        with pytest.raises(AssertionError, match="tie the weights again"):
            parallelize(untied)
        return parallelize(tied)

    assert on_two_nodes(main) == [True, True]


def test_a_pipeline_with_fsdp_padding_accumulation_and_clipping():
    def build():
        return nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10))

    def main(rank):
        mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("pp", "dp"))
        dp, index = mesh["dp"], mesh["pp"].get_local_rank()
        half = fully_shard(build()[index], mesh=dp)
        device = torch.device("cuda", torch.cuda.current_device())
        stage = PipelineStage(half, index, 2, device, group=mesh["pp"].get_group())
        names = {"stage": stage, "n_microbatches": 2, "dp": dp, "BATCH_SIZE": 4, "MAX_LENGTH": 6, "PAD_ID": 0}
        schedule = paste("pipeline-fixed-shapes", "1.1-2", names)["schedule"]
        tokens, labels = (each[dp.get_local_rank() :: 2].cuda() for each in (TOKENS, LABELS))
        names["labels"] = labels
        count = paste("pipeline-loss-scale", "2", names)["count"]
        for names["tokens"], names["labels"] in zip(tokens.split(4), labels.split(4), strict=True):
            paste("pipeline-fixed-shapes", "1.3", names)["count"] = count / 100  # large enough to clip
            schedule.step(names["tokens"]) if stage.is_first else schedule.step(target=names["labels"])
        return whole([paste("sharded-clipping", "3", names)["norm"], *(p.grad for p in half.parameters())])

    results = on_two_nodes(main, 4)
    model = build()
    (100 * F.cross_entropy(model(TOKENS).flatten(0, 1), LABELS.flatten())).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    assert norm > 1
    expected = [[norm, *(p.grad for p in model[rank // 2].parameters())] for rank in range(4)]
    torch.testing.assert_close(results, expected)


class Adapted(nn.Module):
    def __init__(self, recompute=False):
        super().__init__()
        self.recompute, self.base = recompute, nn.Linear(4, 4).bfloat16().requires_grad_(False)
        self.adapter = nn.Linear(4, 4)

    def forward(self, x):
        return checkpoint(self.compute, x, use_reentrant=False) if self.recompute else self.compute(x)

    def compute(self, x):
        return self.base(x) + self.adapter(x)


class Stack(nn.Module):
    def __init__(self, *blocks):
        super().__init__()
        self.blocks = nn.Sequential(*blocks)

    def forward(self, x):
        return self.blocks(x)


def test_lora_with_meta_init_both_kinds_of_checkpointing_accumulation_and_clipping(tmp_path):
    torch.manual_seed(1)
    torch.save((alone := Stack(Adapted(), Adapted())).state_dict(), path := tmp_path / "weights.pt")

    def main(rank):
        with torch.device("meta"):
            model = Stack(checkpoint_wrapper(Adapted()), Adapted(recompute=True))
        paste("fsdp-mixed-dtypes", "2", {"model": model})
        paste("meta-init", "1", {})["materialize"](model, path)
        assert model.state_dict().keys() == alone.state_dict().keys()
        return accumulate_and_clip(model, X[rank::2].cuda(), Y[rank::2].cuda(), fsdp2_clipping(model))

    results = on_two_nodes(main)
    expected = [accumulate_and_clip(alone.float(), X, Y)] * 2
    torch.testing.assert_close(results, expected, atol=0.01, rtol=0.01, check_dtype=False)


def test_batchnorm_as_a_float32_unit_under_a_bfloat16_policy():
    def build():
        return Stack(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)))

    def main(rank):
        model = build()
        names = {"nn": nn, "torch": torch, "fully_shard": fully_shard, "model": model}
        names["MixedPrecisionPolicy"] = MixedPrecisionPolicy
        exec(block_in_the_text("fsdp/fsdp-mixed-dtypes", "_BatchNorm"), names)
        paste("fsdp-mixed-dtypes", "2", {"model": model})
        return accumulate_and_clip(model, X.cuda(), 3 * Y.cuda()), whole(model.buffers())

    results = on_two_nodes(main)
    expected = accumulate_and_clip(model := build(), X, 3 * Y), whole(model.buffers())
    torch.testing.assert_close(results, [expected] * 2, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("dp_size, error", [(1, "got mixed torch.Tensor"), (2, "must have the same mesh")])
def test_a_plan_that_leaves_weights_out_cannot_be_clipped(dp_size, error):
    def main(rank):
        mesh = init_device_mesh("cuda", (dp_size, 2), mesh_dim_names=("dp", "tp"))
        plan = {"q": ColwiseParallel(), "out": RowwiseParallel()}
        model = parallelize_module(Attention().cuda(), mesh["tp"], plan)
        if dp_size > 1:
            fully_shard(model, mesh=mesh["dp"])
        accumulate_and_clip(model, X.cuda(), Y.cuda())

    with pytest.raises((RuntimeError, ValueError), match=error):
        on_two_nodes(main, 2 * dp_size)


class Tower(nn.Module):
    def __init__(self, paste_part):
        super().__init__()
        self.part, self.language = paste_part, nn.Linear(4, 4)
        self.vision = nn.Sequential(nn.Linear(4, 4), nn.Unflatten(1, (2, 2)), nn.BatchNorm1d(2), nn.Flatten())

    def forward(self, tokens, images):
        if self.part:
            tokens = paste("skipped-module", self.part, dict(locals()))["tokens"]
        elif len(images):
            tokens = torch.cat([self.vision(images), tokens])
        return self.language(tokens).square().mean()


@pytest.mark.parametrize("part", ["1", "2"], ids=["empty batch", "dummy"])
def test_a_skipped_tower_with_batchnorm_and_accumulation(part):
    images = [[Y[:3], Y[:0]], [Y[:0], Y[:0]]]  # by rank and micro-batch

    def main(rank):
        model = Tower(part)
        fully_shard(model.vision)
        fully_shard(model)
        for each in images[rank]:
            model(X[rank::2].cuda(), each.cuda()).backward()
        return whole(p.grad for p in model.parameters()), bool(model.vision[2].running_mean.any())

    gradients, moved = zip(*on_two_nodes(main), strict=True)
    model = Tower(None)
    sum(model(X[rank::2], each) / 2 for rank in (0, 1) for each in images[rank]).backward()
    torch.testing.assert_close(gradients, [[p.grad for p in model.parameters()]] * 2)
    assert moved == (True, part == "2")


def test_full_tensor_under_hsdp_takes_two_placements():
    def main(rank):
        mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("replicate", "shard"))
        weight = fully_shard(nn.Linear(4, 4), mesh=mesh).weight
        (X[rank::4].cuda() @ weight.full_tensor(grad_placements=[Partial("avg")] * 2)).mean().backward()
        return whole([weight.grad])

    results = on_two_nodes(main, 4)
    (X @ (weight := nn.Linear(4, 4).weight)).mean().backward()
    torch.testing.assert_close(results, [[weight.grad]] * 4)


@pytest.mark.slow
@pytest.mark.parametrize("dp_size", [1, 2])
def test_tensor_parallelism_skips_a_bad_batch_and_resumes(tmp_path, dp_size):
    torch.manual_seed(1)
    torch.save((alone := Attention()).state_dict(), path := tmp_path / "weights.pt")

    def main(rank):
        mesh = init_device_mesh("cuda", (dp_size, 2), mesh_dim_names=("dp", "tp"))
        mine = slice(mesh["dp"].get_local_rank(), None, dp_size)
        names = paste("loss-scaling", "1.1", paste("sharded-checkpoint", "1", paste("meta-init", "1", {})))
        for resumed in (False, True):
            with torch.device("meta"):
                model = Attention()
            paste("replicated-weights-drift", "1", {"model": model, "tp_mesh": mesh["tp"]})
            if dp_size > 1:
                fully_shard(model, mesh=mesh["dp"])
            names["materialize"](model, None if resumed else path)
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
            if resumed:
                names["load_sharded"](model, optimizer, tmp_path / "step-1")
            guard = names["StepGuard"](model, optimizer, torch.amp.GradScaler(enabled=False))
            for factor in (1, torch.nan if rank < 2 else 1):  # only the first group has the bad batch
                optimizer.zero_grad()
                F.mse_loss(model(factor * X[mine].cuda()), Y[mine].cuda()).backward()
                if torch.__version__ < (2, 12) and dp_size == 1:
                    sum_partial_gradients(model)
                guard.step()
            assert guard.skipped == 1
            if not resumed:
                names["save_sharded"](model, optimizer, tmp_path / "step-1")
        return whole(model.parameters())

    results = on_two_nodes(main, 2 * dp_size)
    optimizer = torch.optim.AdamW(alone.parameters(), lr=0.05)
    for _ in range(2):
        optimizer.zero_grad()
        F.mse_loss(alone(X), Y).backward()
        nn.utils.clip_grad_norm_(alone.parameters(), 1.0)
        optimizer.step()
    torch.testing.assert_close(results, [whole(alone.parameters())] * len(results), atol=1e-4, rtol=0)


def test_the_policy_for_adapters_keeps_trainable_tied_weights_tied():
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 4), nn.Linear(4, 10, bias=False)).cuda()
        model[2].weight = model[0].weight
        return model

    def fit(model, rows):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(model(TOKENS[rows, 0].cuda()), LABELS[rows, 0].cuda()).backward()
            optimizer.step()
        return {name: value.cpu() for name, value in model.state_dict().items()}

    def main(rank):
        names = {"model": build(), "FSDP": FullyShardedDataParallel, "Block": nn.Identity}
        names["local_rank"] = torch.cuda.current_device()
        paste("fsdp-mixed-dtypes", "1", names)
        return fit(names["model"], slice(rank, None, 2)), fit(build(), slice(None))

    for sharded, alone in on_two_nodes(main):
        torch.testing.assert_close(sharded, alone)
