"""With live ranks: a deadlock is reported with no timeout to wait for, and a slow rank never is."""

import os
import pkgutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from tqdm import tqdm

from pitfalls import launch
from pitfalls.jobs.monitor import Monitor, Process
from pitfalls.jobs.supervisor import Job
from pitfalls.trace.collectors import collectives, origins
from pitfalls.trace.events import Joined
from tests.deadlocks import assert_not_accused, first_deadlock
from tests.processes import RUN, hang, torchrun
from tests.quick import only_first


@pytest.fixture
def watched(gpus):
    def run(function, backend="gloo", **options):
        def on_device(rank):
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % 2)
            function(rank, torch.ones(2, device="cuda" if backend == "nccl" else "cpu"))

        return first_deadlock(on_device, backend=backend, **options)

    return run


def both_receive(rank, x):
    dist.recv(x, 1 - rank)  # here


def both_send(rank, x):
    dist.send(x, 1 - rank)  # here


def never_received(rank, x):
    if rank == 0:
        dist.send(x, 1)  # here


def received_too_late(rank, x):
    never_received(rank, x)
    dist.all_reduce(x)  # here
    if rank == 1:
        dist.recv(x, 0)


def two_groups(rank, x):
    side = dist.new_group(backend="gloo")
    if rank == 0:
        dist.barrier(side)  # here
    dist.all_reduce(x)  # here


def lone_group(rank, x):
    if rank == 0:
        dist.new_group()  # here
    dist.all_reduce(x)  # here


def late_wait(rank, x):
    if rank == 0:
        handle = dist.all_reduce(x, async_op=True)
        handle.wait()  # here


def wait_by_another_name(rank, x):
    if rank == 0:
        finish = dist.all_reduce(x, async_op=True).wait
        finish()  # here


def all_futures(rank, x):
    if rank == 0:
        futures = [dist.all_reduce(x, async_op=True).get_future().then(lambda done: done.value())]
        torch.futures.wait_all(futures)  # here


def beside_a_heartbeat(rank, x):
    def beat():
        while True:
            time.sleep(0.1)

    threading.Thread(target=beat, daemon=True).start()
    both_receive(rank, x)


def beside_a_loaders_threads(rank, x):
    for _ in tqdm(DataLoader(range(9), num_workers=1, pin_memory=True)):
        both_receive(rank, x)


def future(rank, x):
    if rank == 0:
        dist.all_reduce(x, async_op=True).get_future().wait()  # here


def functional_collective(rank, x):
    if rank == 0:
        functional.all_reduce(x, "sum", dist.group.WORLD).sum()  # here


def train(x, steps, after_step=lambda: None):
    net = DistributedDataParallel(nn.Linear(2, 1).to(x.device))
    optimizer = torch.optim.SGD(net.parameters())
    for _ in range(steps):
        net(x).sum().backward()  # here
        optimizer.step()
        after_step()


def extra_batch(rank, x):
    train(x, 4 - rank)


def skipped_batch(rank, x):
    net = DistributedDataParallel(nn.Linear(2, 1).to(x.device))
    for step in DataLoader(range(4)):
        if rank == 1 and step == 2:
            continue
        net(x).sum().backward()  # here


@pytest.mark.parametrize("backend", only_first(["nccl", "gloo"]))
@pytest.mark.parametrize(
    "program, chapter, ranks, words",
    [
        (both_receive, "send-recv-order", (), "rank 1: waiting for rank 0 in recv (2 × float32)"),
        (both_send, "send-recv-order", (), "rank 1: waiting for rank 0 in send (2 × float32)"),
        (never_received, "send-recv-order", (1,), "Rank 1 finished"),
        (received_too_late, "send-recv-order", (), "rank 1: waiting for rank 0 in all_reduce"),
        (two_groups, "one-rank-only", (), "rank 0: waiting for rank 1 in barrier, collective 1 of group 1"),
        (extra_batch, "uneven-inputs", (1,), "Rank 1 finished after 3 optimizer steps"),
        (skipped_batch, "one-rank-only", (1,), "Rank 1 finished"),
        (functional_collective, "one-rank-only", (0,), "rank 0: waiting for rank 1 in all_reduce"),
    ],
)
def test_a_deadlock_names_the_ranks_the_call_the_line_and_the_chapter(
    watched, backend, program, chapter, ranks, words
):
    finding = watched(program, backend)
    assert (finding.id, finding.ranks) == (chapter, ranks)
    assert words in " ".join([finding.message, *(detail.text for detail in finding.details)]), finding
    waits = [detail for detail in finding.details if "waiting" in detail.text]
    assert waits and all(detail.lines[-1].source.endswith("# here") for detail in waits)
    assert finding.step == (3 if program is extra_batch else 0)


@pytest.mark.parametrize(
    "program",
    [
        lone_group,
        late_wait,
        wait_by_another_name,
        future,
        all_futures,
        beside_a_heartbeat,
        beside_a_loaders_threads,
    ],
)
def test_every_way_of_waiting_is_seen(watched, program):
    assert watched(program).details[0].lines[-1].source.endswith("# here")


def first_isend(rank, x):
    if rank == 0:
        dist.isend(x, 1)  # here
    dist.all_reduce(x)


def synchronize(rank, x):
    dist.barrier()
    if rank == 0:
        dist.all_reduce(x, async_op=True)
        torch.cuda.synchronize()  # here


def batch(rank, x):
    for handle in dist.batch_isend_irecv([dist.P2POp(dist.irecv, x, 1 - rank)]):
        handle.wait()  # here


@pytest.mark.parametrize("program", [both_send, first_isend, synchronize, batch])
def test_every_way_of_waiting_for_nccl_is_seen(watched, program):
    assert watched(program, "nccl").details[0].lines[-1].source.endswith("# here")


def log_on_rank_0(rank, x):
    steps = iter(range(9))

    def log():
        if rank == 0 and next(steps) == 2:
            dist.all_reduce(torch.ones(3))  # as large as the gradients

    train(x, 5, log)


def metric_after_an_extra_batch(rank, x):
    extra_batch(rank, x)
    dist.all_reduce(torch.ones(3))


def metric_after_a_skipped_batch(rank, x):
    skipped_batch(rank, x)
    dist.all_reduce(torch.ones(3))


@pytest.mark.parametrize(
    "program, chapter",
    [
        (log_on_rank_0, "one-rank-only"),
        (metric_after_an_extra_batch, "uneven-inputs"),
        (metric_after_a_skipped_batch, "one-rank-only"),
    ],
)
def test_calls_that_fit_by_chance_are_named_as_the_cause(watched, program, chapter):
    finding = watched(program)
    assert finding.id == chapter and "different places were paired" in finding.message


def uneven_with_a_dead_branch(rank, x):
    net = DistributedDataParallel(nn.Linear(2, 1))
    for step in range(4 - rank):
        if step < 0:
            continue
        net(x).sum().backward()


def skipped_without_continue(rank, x):
    net = DistributedDataParallel(nn.Linear(2, 1))
    for step in DataLoader(range(4)):
        if not (rank == 1 and step == 2):
            net(x).sum().backward()


def barrier_after_a_shorter_loader(rank, x):
    net = DistributedDataParallel(nn.Linear(2, 1))
    for _ in DataLoader(range(3 + rank)):
        net(x).sum().backward()
    dist.barrier()


@pytest.mark.parametrize(
    "program, chapter",
    [
        (uneven_with_a_dead_branch, "uneven-inputs"),  # as extra_batch
        (skipped_without_continue, "one-rank-only"),  # as skipped_batch
        (barrier_after_a_shorter_loader, "uneven-inputs"),
    ],
)
def test_the_chapter_does_not_depend_on_how_the_loop_is_written(watched, program, chapter):
    assert watched(program).id == chapter


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(2, 1) for _ in range(2))

    def forward(self, x):
        return [head(x) for head in self.heads]


@pytest.mark.parametrize("is_sound", [False, True])
def test_a_head_that_one_batch_leaves_out_of_the_loss_is_an_unused_parameter(watched, is_sound):
    def program(rank, x):
        net = DistributedDataParallel(TwoHeads())
        for step in range(3):
            first, second = net(x)
            (first + second if is_sound or (rank, step) != (1, 2) else first).backward()
            dist.barrier()

    finding = watched(program)
    assert (
        finding is None if is_sound else finding.id == "unused-parameters" and "On rank 1" in finding.message
    )


class Experts(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(2))
        self.experts = nn.ModuleList(fully_shard(nn.Linear(2, width)) for width in widths)

    def forward(self, x, count=2):
        return sum(expert(x * self.scale).sum() for expert in self.experts[-count:])


def fit_experts(x, steps=2, widths=(4, 8), count=2):
    model = fully_shard(Experts(widths))
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(steps):
        loss = model(x, count)
        loss.backward()
        optimizer.step()
    return model


def skips_a_unit(rank, x):
    fit_experts(x, count=2 - rank)


def skips_a_unit_of_the_same_size(rank, x):
    fit_experts(x, widths=(4, 4), count=2 - rank)


def validates_after_an_extra_batch(rank, x):
    model = fit_experts(x, steps=2 - rank)
    with torch.no_grad():
        for _ in range(3):
            model(x)


def validates_alone(rank, x):
    model = fit_experts(x)
    if rank == 0:
        for _ in range(2):
            model(x)
    model(x).backward()


def disagreement_report(program):
    def on_device(rank):
        torch.cuda.set_device(rank)
        program(rank, torch.ones(2, device="cuda"))

    with pytest.raises(RuntimeError, match="The ranks disagree") as caught:
        launch(on_device, backend="nccl")
    return caught.value.__notes__[0]


@pytest.mark.parametrize(
    "program, chapter",
    [
        (skips_a_unit, "skipped-module"),
        (skips_a_unit_of_the_same_size, "skipped-module"),
        (validates_after_an_extra_batch, "uneven-inputs"),
        (validates_alone, "one-rank-only"),
    ],
)
def test_ranks_in_different_fsdp_calls_are_told_apart_by_where_their_paths_part(gpus, program, chapter):
    assert f"✗ {chapter}: " in disagreement_report(program)


def ring_of_groups(rank, x):
    pairs = [dist.new_group([first, (first + 1) % 3]) for first in range(3)]
    for group in (pairs[rank], pairs[rank - 1]):
        dist.all_reduce(x, group=group)


def test_a_cycle_over_groups_is_not_blamed_on_sizes(watched):
    finding = watched(ring_of_groups, world_size=3)
    assert (finding.id, finding.ranks) == ("mismatched-collectives", ())
    assert "groups in one order" in finding.fix


@pytest.mark.parametrize(
    "program, fix",
    [
        (lambda rank, x: dist.broadcast(x, 0) if rank else dist.all_reduce(x), "in the same order"),
        (lambda rank, x: dist.broadcast(x, rank), "the same `src`"),
        (lambda rank, x: dist.all_reduce(x, [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank]), "the same `op`"),
        (lambda rank, x: dist.all_reduce(x[rank:]), "Gather the sizes"),
    ],
)
def test_the_fix_of_a_mismatch_is_about_what_differs(gpus, program, fix):
    assert fix in disagreement_report(program).partition("Fix: ")[2]


def test_two_ranks_can_deadlock_while_a_third_is_busy(watched):
    finding = watched(lambda rank, x: hang() if rank == 2 else both_receive(rank, x), world_size=3)
    assert [detail.text.partition(":")[0] for detail in finding.details] == ["rank 0", "rank 1"]


def test_a_first_batch_of_messages_waits_for_every_rank(watched):
    def program(rank, x):
        if rank < 2:
            dist.batch_isend_irecv([dist.P2POp(dist.irecv if rank else dist.isend, x, 1 - rank)])

    finding = watched(program, "nccl", world_size=3, nodes=3)
    assert finding.ranks == (2,) and "waiting for rank 2 in the set-up of NCCL's" in finding.details[1].text


@pytest.mark.slow
def test_a_slow_rank_that_the_watchdog_ends_gets_its_chapter(python, script):
    name = script("""
        import datetime, os, time, torch, torch.distributed as dist
        torch.cuda.set_device(rank := int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        dist.barrier(group := dist.new_group())
        if rank: os.mkdir("asleep"), time.sleep(600)
        while not os.path.exists("asleep"): time.sleep(0.01)
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3), group)
        dist.barrier(group)
    """)
    text = python(*RUN, "--nproc=2", name).stderr
    assert text.count("watchdog-timeout.ipynb") == 1 and "Deadlock" not in text
    assert "because of rank 1" in text and "time.sleep(600)" in text


def slow(rank, x, go):
    if rank:
        go.wait()
    dist.all_reduce(x)


def slow_with_an_open_call(rank, x, go):
    side = dist.new_group()
    if rank == 0:
        handle = dist.all_reduce(x, async_op=True)
        go.wait()
    dist.barrier(side)
    handle.wait() if rank == 0 else dist.all_reduce(x)


class Busy:
    def __init__(self, go):
        self.go = go

    def wait(self):
        while not self.go.is_set():
            torch.ones(200, 200) @ torch.ones(200, 200)


def busy_with_an_open_call(rank, x, go):
    slow_with_an_open_call(rank, x, Busy(go))


def waiting_for_a_future_with_an_open_call(rank, x, go):
    future = torch.futures.Future()
    threading.Thread(target=lambda: future.set_result(go.wait()), daemon=True).start()
    slow_with_an_open_call(rank, x, future)


def slow_second_thread(rank, x, go, start=lambda work: threading.Thread(target=work).start()):
    side = dist.new_group()
    if rank == 0:
        start(lambda: (go.wait(), dist.barrier(side)))
    else:
        dist.barrier(side)
    dist.all_reduce(x)


def slow_daemon(rank, x, go):
    slow_second_thread(rank, x, go, lambda work: threading.Thread(target=work, daemon=True).start())


def slow_pool(rank, x, go):
    slow_second_thread(rank, x, go, ThreadPoolExecutor().submit)


def chain(rank, x, go):
    """Rank 0 waits for 1, which waits for 2, which is slow. Rank 3 has finished, and was never needed."""
    if rank == 2:
        go.wait()
    elif rank < 2:
        dist.recv(x, None if rank else 1)
    if rank in (1, 2):
        dist.send(x, rank - 1)


@pytest.mark.parametrize(
    "program",
    [
        slow,
        slow_with_an_open_call,
        busy_with_an_open_call,
        waiting_for_a_future_with_an_open_call,
        slow_second_thread,
        slow_daemon,
        slow_pool,
        chain,
    ],
)
def test_a_slow_rank_is_not_accused(watched, program):
    assert_not_accused(watched, program, 4 if program is chain else 2)


def test_launch_prints_the_report_and_adds_it_to_its_error(capsys, monkeypatch):
    watch, printed = Job.watch, []

    def until_printed(*arguments):  # then the time is up
        for _ in watch(*arguments):
            yield
            if text := capsys.readouterr().err:
                return printed.append(text)

    monkeypatch.setattr(Job, "watch", until_printed)
    with pytest.raises(TimeoutError) as caught:
        launch(lambda rank: both_receive(rank, torch.ones(1)))
    assert "Deadlock" not in str(caught.value) and "batch_isend_irecv" in caught.value.__notes__[0]
    assert printed[0].count("Deadlock: ranks 0 and 1") == 1


def test_a_call_that_was_refused_does_not_count():
    def program(rank):
        if rank == 0:
            with pytest.raises((RuntimeError, ValueError), match="ProcessGroupGloo::"):
                dist.all_gather([torch.ones(1)] * 2, torch.ones(5))
        dist.all_reduce(torch.ones(1))
        dist.barrier()
        raise KeyError

    with pytest.raises(KeyError) as caught:
        launch(program)
    assert not hasattr(caught.value, "__notes__")


def test_the_collector_knows_every_operator_and_function_that_it_names():
    names = [name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")]
    assert {n for n in names if "ProcessGroup" in str(getattr(torch.ops.c10d, n).default._schema)} <= set(
        collectives.KINDS
    )
    for module, function in origins.SOURCES:
        assert callable(pkgutil.resolve_name(f"{module}:{function}"))


JOB = """
    import os, sys, time, torch, torch.distributed as dist
    def main(rank, fault):
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", f"file://{os.getcwd()}/store-{fault}", rank=rank, world_size=2)
        x = torch.ones(1 + rank * (fault == "sizes"), device="cuda")
        dist.all_reduce(x)
        if fault == "receive":
            dist.recv(x, 1 - rank)
        elif fault == "slow" and rank:
            print("asleep", flush=True); time.sleep(600)
        elif fault == "crash" and rank:
            sys.exit("no data")
        elif fault in ("finish", "crash", "slow") and rank == 0:
            dist.barrier()
        dist.destroy_process_group()
    if __name__ == "__main__":
        if "RANK" in os.environ:
            main(int(os.environ["RANK"]), sys.argv[1])
        else:
            for fault in sys.argv[1:]:
                torch.multiprocessing.start_processes(main, (fault,), 2, start_method="fork")
"""


def interrupted(arguments, folder, stream, sign):
    """Presses Ctrl-C once `sign` has been printed."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(
        [sys.executable, *RUN, "--timeout=120", *arguments], cwd=folder, **pipes
    ) as process:
        before = ""
        while sign not in before and (line := getattr(process, stream).readline()):
            before += line
        os.killpg(process.pid, signal.SIGINT)
        return before, process.stderr.read(), process.wait()


@pytest.mark.parametrize("launcher", only_first(["torchrun", "nproc", "its own"]))
def test_run_reports_a_deadlock_and_ctrl_c_ends_it_with_stacks(launcher, script, tmp_path):
    start = {"nproc": ["--nproc=2"], "torchrun": torchrun(tmp_path), "its own": []}[launcher]
    earlier_job = ["sound"] if launcher == "its own" else []
    arguments = [*start, script(JOB), *earlier_job, "receive"]
    report, rest, status = interrupted(arguments, tmp_path, "stderr", "left to its own timeouts")
    assert report.count("At train.py:9, in main") == 2 and "send-recv-order.ipynb" in report
    assert "rank 0 is in recv" in rest and "rank 1 is in recv" in rest and "Deadlock" not in rest
    assert status not in (0, 124)


@pytest.mark.slow
def test_ctrl_c_shows_a_slow_rank_without_accusing_it(script, tmp_path):
    _, text, status = interrupted(["--nproc=2", script(JOB), "slow"], tmp_path, "stdout", "asleep")
    assert "rank 1 is in main" in text and "Deadlock" not in text and status == 130


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault, words",
    [
        ("finish", "rank 0: waiting for rank 1 in barrier"),
        ("sizes", "rank 1: called all_reduce (2 × float32)"),
        ("crash", None),
    ],
)
def test_run_explains_a_job_that_fails_before_it_can_hang(python, script, fault, words):
    result = python(*RUN, "--nproc=2", script(JOB), fault)
    assert result.returncode == 1
    if words:
        assert words in result.stderr and result.stderr.count("Chapter:") == 1
    else:
        assert "Deadlock" not in result.stderr


def test_a_rank_that_never_joins_is_named(script, tmp_path):
    name = script("""
        import os
        if os.environ["RANK"] == "0":
            import torch.distributed as dist
            dist.init_process_group("gloo")
    """)
    report, _, _ = interrupted(["--nproc=2", name], tmp_path, "stderr", "left to its own timeouts")
    assert "rendezvous" in report and "Rank 1 finished. Rank 0 waits for rank 1" in report


def test_a_rank_that_leaves_the_joining_to_its_child_has_not_left(tmp_path):
    monitor = Monitor(tmp_path / "events")
    monitor._add(Joined("w", 0, 2, os.getpid()))
    left = monitor.worlds["w"].world.left
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        ["sh", "-c", "exec 3<&0; cat <&3 & echo $!"], start_new_session=True, **pipes
    ) as rank:
        child = psutil.Process(int(rank.stdout.readline()))
        monitor.note_exit(rank.pid, rank.wait(), 1, 2)
        assert not left
    while Process(child).is_running():  # its input has closed
        os.sched_yield()
    monitor.note_exit(rank.pid, 0, 1, 2)
    assert list(left) == [1]


@pytest.mark.parametrize("variable", ["LOCAL_RANK", "RANK"])
def test_two_processes_that_claim_one_rank_are_named(watched, variable):
    def program(rank, x):
        dist.init_process_group("gloo", rank=int(os.environ[variable]), world_size=2)
        dist.all_reduce(x)
        dist.destroy_process_group()

    finding = watched(program, None, nodes=2)
    if variable == "RANK":
        assert finding is None
    else:
        assert finding.id == "global-rank-as-device" and "both say that they are rank 0" in finding.message
