"""Virtual NCCL over time: communicators, queued work, the watchdog, split groups and DDP's hooks."""

import multiprocessing
import os
import re
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from pitfalls import launch, virtual_gpus
from pitfalls.virtual.nccl import tasks
from tests.processes import eventually, hang
from tests.virtual.test_nccl_calls import cuda, on_gpus, ones

pytestmark = [pytest.mark.usefixtures("gpus"), pytest.mark.filterwarnings("ignore")]


def event():
    return multiprocessing.get_context("forkserver").Event()


def start(rank, backend="nccl", gpu=None, **options):
    torch.cuda.set_device(rank)
    dist.init_process_group(backend, device_id=torch.device("cuda", rank if gpu is None else gpu), **options)


def test_queued_calls_run_in_order_and_synchronize_waits_for_them():
    def queue(rank, waiting):
        torch.cuda.set_device(rank)
        dist.barrier()
        x = ones(1)
        if rank == 1:
            waiting.wait()
        works = [dist.all_reduce(x, async_op=True) for _ in range(3)]
        assert rank == 1 or not works[0].is_completed()
        # Rank 1 starts only once rank 0 waits, so a `synchronize` that does not wait finds x unchanged.
        join = tasks.Task.join
        tasks.Task.join = lambda *args: (waiting.set(), join(*args))[1]
        torch.cuda.synchronize()
        value = x.item()
        waiting.set()
        return value, [work.is_completed() and work.wait(timedelta(seconds=1)) for work in works]

    assert launch(queue, event(), backend="nccl") == [(8, [True] * 3)] * 2


def test_a_finished_handle_accepts_a_timeout():
    def wait(rank):
        options = dist.AllreduceOptions()
        options.asyncOp = False
        return dist.group.WORLD.allreduce([ones(1)], options).wait(timeout=timedelta(seconds=1))

    assert on_gpus(wait) == [True, True]


def test_the_wait_of_a_pending_handle_has_a_name_for_profilers():
    def name(rank, asked):
        torch.cuda.set_device(rank)
        dist.barrier()
        if rank == 1:
            asked.wait()
        work = dist.all_reduce(ones(1), async_op=True)
        try:
            return work.wait.__qualname__  # DeepSpeed labels its NVTX ranges with this
        finally:
            asked.set()
            work.wait()

    assert "wait" in launch(name, event(), backend="nccl")[0]


def test_a_message_arrives_although_its_handle_was_dropped():
    def forget(rank):
        dist.barrier()
        if rank == 0:
            dist.isend(cuda([7]), 1)
            dist.destroy_process_group()
            return None
        (work := dist.irecv(x := ones(1), 0)).get_future()
        assert eventually(work.is_completed)
        return x.item()

    assert on_gpus(forget, timeout=10) == [None, 7]


def test_a_callback_runs_at_once_in_the_callers_thread():
    def chain(rank):
        order, future = [], dist.reduce_scatter_tensor(ones(1), ones(2), async_op=True).get_future()
        future.then(lambda done: order.append((done.value()[0].item(), torch.cuda.current_device())))
        return [*order, "after"]

    assert on_gpus(chain) == [[(2, rank), "after"] for rank in range(2)]


@pytest.mark.parametrize(
    "call",
    [
        lambda rank: dist.barrier(device_ids=[0]),
        lambda rank: (dist.recv if rank else dist.send)(torch.ones(1, device=0), 1 - rank),
    ],
)
def test_any_first_call_finds_two_ranks_on_one_gpu(call):
    with pytest.raises(dist.DistBackendError, match="ncclInvalidUsage"):
        launch(call, backend="nccl")


def test_a_barrier_guesses_the_gpu_from_the_rank():
    assert launch(lambda rank: dist.barrier(), backend="nccl") == [None, None]
    with virtual_gpus(1), pytest.raises(dist.DistBackendError, match="ncclInvalidUsage"):
        launch(lambda rank: dist.barrier(), backend="nccl")


def test_device_id_connects_at_once_and_allows_no_other_gpu():
    with pytest.raises(dist.DistBackendError, match="ncclInvalidUsage"):
        launch(lambda rank: start(rank, gpu=0), backend=None)
    with pytest.raises(dist.DistBackendError, match="not on device passed to init_process_group"):
        launch(lambda rank: (start(rank), dist.all_reduce(torch.ones(1, device=1 - rank))), backend=None)


@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_a_mesh_with_device_id_is_made_by_splitting(backend):
    def mesh(rank):
        from torch.distributed.device_mesh import init_device_mesh

        start(rank, backend)
        grid, sums = init_device_mesh("cuda", (2, 2), mesh_dim_names=("replicate", "shard")), []
        some = dist.split_group(split_ranks=[[0, 1, 3]])
        for group in [grid.get_group("replicate"), grid.get_group("shard")] + [some] * (rank != 2):
            dist.all_reduce(x := cuda([10**rank]), group=group)
            sums.append(x.item())
            if backend == "nccl":
                with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
                    dist.all_reduce(torch.ones(1), group=group)
            else:
                dist.all_reduce(torch.ones(1), group=group)
            with pytest.raises(ValueError, match="BAND with NCCL"):
                dist.all_reduce(x.int(), dist.ReduceOp.BAND, group)
        dist.destroy_process_group()
        return sums

    with virtual_gpus(4):
        sums = launch(mesh, world_size=4, backend=None)
    assert sums == [[101, 11, 1011], [1010, 11, 1011], [101, 1100], [1010, 1100, 1011]]


def abandoned(rank, wait=lambda work: work.wait(), **settings):
    """Rank 1 misses the second collective."""
    os.environ.update(settings)
    start(rank, timeout=timedelta(seconds=20))
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.3))
    if rank == 0:
        wait(dist.all_reduce(ones(21), async_op=True))


TIMED_OUT = re.escape(
    "[Rank 0] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=2, OpType=ALLREDUCE, NumelIn=21, NumelOut=21, Timeout(ms)=300) ran for "
)


@pytest.mark.parametrize("wait", [lambda work: work.wait(), hang])
def test_the_watchdog_ends_the_process_whatever_it_is_doing(wait, capsys):
    with pytest.raises(ChildProcessError, match=r"rank 0 .*SIGABRT"):
        launch(abandoned, wait, backend=None)
    log = capsys.readouterr().out
    assert re.search(TIMED_OUT + r"\d+ milliseconds before timing out\.", log)
    assert "PG GUID 0(default_pg) Rank 0]  failure detected by watchdog at work sequence id: 2" in log
    assert "last enqueued work: 2, last completed work: 1" in log
    assert "taking the entire process down" in log


def test_extra_time_lasts_for_one_call(capsys):
    def signal_when_overdue(overdue):
        """Once the watchdog has looked at a call that is past the ordinary timeout, and is back for more."""
        watched, late_looks = tasks.watched, []

        def look():
            if late_looks:
                overdue.set()
            late_looks.extend(task for task in watched() if time.monotonic() - task.began > 0.3)
            return watched()

        tasks.watched = look

    def late(rank, overdue):
        start(rank)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.3))
        dist.group.WORLD._get_backend(torch.device("cuda"))._add_ephemeral_timeout(timedelta(seconds=20))
        if rank == 1:  # arrives when the ordinary timeout has passed
            assert eventually(overdue.is_set)
        else:
            signal_when_overdue(overdue)
        dist.barrier()
        if rank == 0:
            dist.all_reduce(ones(21), async_op=True).wait(timedelta(seconds=0.1))

    with pytest.raises(dist.DistBackendError, match=TIMED_OUT):
        launch(late, event(), backend=None)
    assert (
        "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1"
        not in capsys.readouterr().out
    )


def test_a_blocking_wait_raises_instead():
    with pytest.raises(dist.DistBackendError, match=TIMED_OUT):
        launch(lambda rank: abandoned(rank, TORCH_NCCL_BLOCKING_WAIT="1"), backend=None)
    with pytest.raises(dist.DistBackendError, match=TIMED_OUT):
        launch(abandoned, lambda work: work.wait(timedelta(seconds=0.1)), backend=None)


def test_get_error_tells_of_a_timeout():
    def errors(rank, seen):
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # the process outlives the timeout
        start(rank)
        backend = dist.group.WORLD._get_backend(torch.device("cuda"))
        dist.barrier()
        before = backend.get_error().name
        if rank == 0:
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.1))
            work = dist.all_reduce(ones(1), async_op=True)
            eventually(lambda: backend.get_error().name != before)
            seen.set()
        else:
            seen.wait()
            work = dist.all_reduce(ones(1), async_op=True)
        work.wait()
        return before, backend.get_error().name

    assert launch(errors, event(), backend=None) == [("SUCCESS", "TIMEOUT"), ("SUCCESS", "SUCCESS")]


@pytest.mark.parametrize("backend, device", [("nccl", "cuda"), ("gloo", "cuda"), ("gloo", "cpu")])
def test_debug_detail_names_the_tensors_device(backend, device):
    def detail(rank):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        torch.cuda.set_device(rank)
        dist.init_process_group(backend)
        with pytest.raises(RuntimeError, match="Detected mismatch") as caught:
            dist.all_reduce(torch.ones(rank + 1, device=device))
        return re.findall(r"device=(\w+)", str(caught.value))

    assert launch(detail, backend=None) == [[device] * 2] * 2


@pytest.mark.parametrize("device, backend", [("cuda", "nccl"), ("cpu", "gloo")])
def test_ddps_mixed_precision_is_right_once_its_buckets_are_rebuilt(device, backend):
    """Until then PyTorch reduces uninitialised memory: see Reducer::set_mixed_precision_param_dtype."""

    def gradients(rank):
        torch.cuda.set_device(rank)
        torch.use_deterministic_algorithms(True)  # which fills uninitialised memory with NaN
        precision = nn.parallel.distributed._MixedPrecision(*[torch.bfloat16] * 3)
        net = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, device=device), mixed_precision=precision)
        for _ in range(3):
            net.zero_grad()
            net(torch.full((1, 1), 1.0 + rank, device=device)).sum().backward()
            yield str(net.module.weight.grad.item())

    assert launch(lambda rank: list(gradients(rank)), backend=backend) == [["nan", "1.5", "1.5"]] * 2


def test_debug_detail_is_pytorchs_own_check():
    def detail(rank):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        start(rank)
        dist.all_gather_object(found := [None, None], rank)
        assert found == [0, 1]
        dist.all_reduce(ones(2, 3) if rank else ones(3, 2))

    with pytest.raises(RuntimeError, match=r"Detected mismatch.*SequenceNumber=2, OpType=ALLREDUCE"):
        launch(detail, backend=None)


def test_a_profile_shows_nccl_and_not_gloo():
    def profiled(rank):
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(ones(2, 3))
        return [(e.name, e.input_shapes) for e in profile.function_events if re.match("nccl|gloo", e.name)]

    assert on_gpus(profiled) == [[("nccl:all_reduce", [[2, 3]])]] * 2


@pytest.mark.parametrize("hook", ["bf16", "fp16", "bf16 around PowerSGD", "built-in fp16"])
def test_communication_hooks(hook):
    def gradient(rank):
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

        net = nn.parallel.DistributedDataParallel(nn.Linear(8, 8, bias=False).cuda())
        if hook == "built-in fp16":
            net._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        elif hook == "bf16 around PowerSGD":
            state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
            net.register_comm_hook(state, default_hooks.bf16_compress_wrapper(powerSGD_hook.powerSGD_hook))
        else:
            net.register_comm_hook(None, getattr(default_hooks, f"{hook}_compress_hook"))
        for _ in range(3):
            net.zero_grad()
            net(ones(8) * (1.0001 + 2 * rank)).sum().backward()
        return net.module.weight.grad.device.index, net.module.weight.grad.cpu()

    for rank, (gpu, found) in enumerate(on_gpus(gradient)):
        assert gpu == rank  # and the 0.0001 has been rounded away
        torch.testing.assert_close(found, torch.full((8, 8), 2.0), rtol=0.03 * ("Power" in hook), atol=0)


@pytest.mark.slow
def test_a_process_may_end_with_work_still_queued(python):
    program = """
        import os, torch, torch.distributed as dist
        torch.cuda.set_device(rank := int(os.environ["RANK"]))
        dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
        dist.irecv(torch.ones(1, device="cuda"), 1 - rank)
        dist.barrier()
    """
    result = python("-m", "pitfalls", "run", "--nproc=2", sys.executable, "-c", program, timeout=60)
    assert result.returncode == 0, result.stderr
