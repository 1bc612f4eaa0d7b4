"""`pitfalls compare`."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from pitfalls import launch
from pitfalls.diagnose.comparison import History, compare
from pitfalls.trace.training import CollectorFailed
from tests.training import heard_by, loss_of, mlp, on_its_gpu, samples, sgd

EVERYTHING = {"weights", "optimizer", "learning-rate", "batch", "random-state"}


def train(rank, folder, restored, steps, layer):
    optimizer, start = sgd(net := DDP(mlp(0, layer))), 0
    if restored is not None:
        state = torch.load(folder / f"{rank}.pt", "cpu")
        net.load_state_dict(state["weights"] if "weights" in restored else DDP(mlp(1, layer)).state_dict())
        if "optimizer" in restored:
            optimizer.load_state_dict(state["optimizer"])
        if "random-state" in restored:
            torch.cuda.set_rng_state(state["random"])
        start = 3
    for step in range(start, steps):
        optimizer.param_groups[0]["lr"] = 0.1 / (
            1 + step - (start if "learning-rate" not in (restored or ()) else 0)
        )
        at = 8 * (step - (start if "batch" not in (restored or ()) else 0)) + 4 * rank
        optimizer.zero_grad()
        loss_of(net, *samples()[at : at + 4]).backward()
        optimizer.step()
        if step == 2:
            state = {"weights": net.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state | {"random": torch.cuda.get_rng_state()}, folder / f"{rank}.pt")


def run(folder, restored=None, steps=6, layer=nn.Dropout):
    with heard_by(found := History(), compares=True):
        launch(on_its_gpu, train, folder, restored, steps, layer(), backend="nccl")
    return found


@pytest.mark.parametrize("forgotten", sorted(EVERYTHING))
def test_it_names_what_a_resume_forgot(gpus, tmp_path, forgotten):
    (finding,) = compare(run(tmp_path), run(tmp_path, EVERYTHING - {forgotten}))[1].findings
    assert (finding.id, finding.differs) == ("inexact-resume", (forgotten,))
    assert finding.step == (0 if forgotten == "weights" else 3)


def test_an_exact_resume(gpus, tmp_path):
    headline, verdict = compare(run(tmp_path), run(tmp_path, EVERYTHING))
    assert "after step 3 of A" in headline and "in the 3 steps" in headline and not verdict.findings


def test_a_random_state_that_nothing_uses_need_not_be_restored(gpus, tmp_path):
    runs = run(tmp_path, layer=nn.Identity), run(tmp_path, EVERYTHING - {"random-state"}, layer=nn.Identity)
    assert compare(*runs)[1].findings == []


def test_runs_with_no_step_in_common_are_no_pass(gpus, tmp_path):
    headline, verdict = compare(run(tmp_path, steps=3), run(tmp_path, EVERYTHING))
    assert "Nothing was compared" in headline and not verdict.checked


def with_a_norm(rank, folder, load):
    teacher, net = mlp(1).requires_grad_(False), DDP(mlp(0, nn.BatchNorm1d(8)))
    optimizer, start = torch.optim.SGD(net.parameters(), 0.1), 0
    if load:
        start = load(net, teacher, torch.load(folder / "saved.pt", "cpu"))
    for step in range(start, 4):
        x = samples()[8 * step + 4 * rank :][0][:4].cuda()
        optimizer.zero_grad()
        (net(x) - teacher(x)).square().mean().backward()
        optimizer.step()
        teacher[0].bias.add_(0.1)
        if (step, rank) == (1, 0):
            torch.save({"net": net.state_dict(), "teacher": teacher.state_dict()}, folder / "saved.pt")


def everything(net, teacher, state):
    net.load_state_dict(state["net"])
    teacher.load_state_dict(state["teacher"])
    return 2


def no_buffers(net, teacher, state):
    return everything(net, teacher, state | {"net": state["net"] | dict(net.named_buffers())})


def no_teacher(net, teacher, state):
    return everything(net, teacher, state | {"teacher": teacher.state_dict()})


def wrong_level(net, teacher, state):
    net.load_state_dict(state, strict=False)
    return 0


def test_a_resume_needs_buffers_and_frozen_models_and_must_not_start_again(gpus, tmp_path):
    def history(load):
        with heard_by(found := History(), compares=True):
            launch(on_its_gpu, with_a_norm, tmp_path, load, backend="nccl")
        return found

    a = history(None)
    results = [compare(a, history(load))[1] for load in (everything, no_buffers, no_teacher, wrong_level)]
    assert [[(each.id, each.differs) for each in result.findings] for result in results] == [
        [],
        [("inexact-resume", ("buffers",))],
        [("inexact-resume", ("frozen-weights",))],
        [("inexact-resume", ("weights",))],
    ]
    assert not results[0].missing and not compare(a, a)[1].missing

    b = copy.deepcopy(a)
    b.opened.add("a checkpoint from elsewhere")
    assert "starts from the beginning" in compare(a, b)[1].missing
    b.add(CollectorFailed("states", "KeyError()"))
    headline, result = compare(a, b)
    assert "KeyError()" in headline and result.missing and not result.checked


@pytest.mark.slow
def test_two_runs_of_one_process_from_the_command_line(python, script, tmp_path):
    name = script("""
        import sys, torch
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(4):
            model(torch.full((1, 2), float(step == int(sys.argv[1]))).cuda()).sum().backward()
            optimizer.step()
    """)
    result = python("-m", "pitfalls", "compare", "--json", "r.json", f"{name} 2", f"{name} 3")
    assert result.returncode == 1 and "The runs diverge at step 3" in result.stdout, result.stderr
    (finding,) = json.loads((tmp_path / "r.json").read_text())["findings"]
    assert (finding["id"], finding["step"], finding["differs"]) == ("unexplained-difference", 2, ["batch"])
