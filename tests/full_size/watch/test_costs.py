"""FLOPs, traffic and waits."""

import inspect

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pitfalls.full_size.watch.costs import Costs
from pitfalls.trace.memory import Traffic


@pytest.mark.parametrize(("recomputes", "factor"), [(False, 6), (True, 8)])
def test_a_step_takes_six_flops_for_each_weight_and_token(measure, recomputes, factor):
    def program():
        model = nn.Sequential(
            *(nn.Linear(1024, 1024, bias=False, device="cuda") for _ in range(3)), nn.Tanh()
        )
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(100):
            x = torch.ones(4, 512, 1024, device="cuda", requires_grad=True)
            (checkpoint(model, x, use_reentrant=True) if recomputes else model(x)).sum().backward()
            optimizer.step()

    assert measure(program).profile.flops == factor * (3 * 1024**2) * (4 * 512)


def test_each_row_of_a_grouped_product_meets_one_expert(measure):
    def program():
        rows, experts = (
            torch.ones(shape, device="cuda").bfloat16() for shape in [(4096, 512), (4, 512, 1024)]
        )
        torch._grouped_mm(rows, experts, torch.arange(1, 5, device="cuda", dtype=torch.int32) * 1024)

    assert measure(program).profile.flops == 2 * 4096 * 512 * 1024


def test_what_has_no_plain_shape_does_not_fail_the_job(measure):
    def program():
        nested = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)]).cuda()
        torch.bmm(nested * 2, nested.transpose(1, 2))
        table = nn.Embedding(8, 8, sparse=True, device="cuda")
        optimizer = torch.optim.SparseAdam(table.parameters())
        table(torch.tensor([1, 2], device="cuda")).sum().backward()
        optimizer.step()

    found = measure(program)
    assert found.profile.steps == 1
    assert [(each.text, each.changes_sizes) for each in found.doubts] == [
        ("The FLOPs of `bmm` could not be counted.", False)
    ]


@pytest.mark.parametrize(
    ("name", "given", "received", "sent"),
    [
        ("all_reduce", 800, 800, 1400),
        ("all_gather", 100, 800, 700),
        ("reduce_scatter", 800, 100, 700),
        ("all_to_all", 800, 800, 700),
        ("gather", 100, 800, 0),
        ("gather", 100, 0, 100),
    ],
)
def test_what_a_ring_of_eight_sends(monkeypatch, name, given, received, sent):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    costs, sides = Costs(), [[torch.empty(size, dtype=torch.uint8)] for size in (given, received)]
    for _ in range(2):
        costs.add_collective(name, tuple(range(8)), *sides)
    assert costs.traffic(5) == (Traffic(name, 8, True, 2, 2 * sent, 4),)


def test_a_group_within_a_node_crosses_none(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    costs = Costs()
    costs.add_collective("send", (5, 6), [torch.empty(10)], [])
    assert costs.traffic(5) == (Traffic("send", 2, False, 1, 40, 2),)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_what_a_virtual_kernel_reads_is_no_wait(measure, dtype):
    def program():
        x = torch.ones(1, 2, 8, 8, dtype=dtype, device="cuda", requires_grad=True)
        torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1).sum().backward()

    assert measure(program).profile.waits == ()


def test_the_lines_that_wait(measure):
    def program():
        x, cpu = torch.ones(4, device="cuda"), torch.ones(4)
        mask, counts = x > 0, x.long()
        x[0].item()  # waits
        bool(x[0])  # waits
        f"{x[0]:.2f}"  # waits
        x.tolist()  # waits
        repr(x)  # waits
        x.cpu()  # waits
        cpu.cuda()  # waits
        cpu.to("cuda", torch.float16)  # waits
        x.copy_(cpu)  # waits
        torch.tensor([1.0], device="cuda")  # waits
        x.nonzero()  # waits
        x[mask]  # waits
        x[[0, 1]]  # waits
        x.unique()  # waits
        x.repeat_interleave(counts)  # waits
        torch.cuda.synchronize()  # waits
        torch.cuda.current_stream().synchronize()  # waits
        torch.cuda.current_stream().record_event().synchronize()  # waits
        cpu.cuda(non_blocking=True), x.to("cpu", non_blocking=True), x.copy_(cpu, non_blocking=True)
        x[mask] = 0
        x[counts], x.to("cuda:1"), x.half(), x.repeat_interleave(counts, output_size=4)
        cpu[0].item(), cpu.tolist(), repr(cpu), torch.cuda.current_stream().query(), x * torch.tensor(2.0)

    waits = measure(program).profile.waits
    marked = [line.strip() for line in inspect.getsource(program).splitlines() if line.endswith("# waits")]
    assert [(each.line.source, each.count) for each in waits] == [(line, 1) for line in marked]
