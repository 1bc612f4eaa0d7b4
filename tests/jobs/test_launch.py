import linecache
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from pitfalls import launch, virtual_gpus
from tests.processes import eventually, is_deadlocked, is_running, timeout_counts_from
from tests.quick import only_first


def cell(source):
    """Defines things as a notebook does: in `__main__`, with the source in linecache and in no file."""
    source, namespace = textwrap.dedent(source), {"__name__": "__main__", "torch": torch, "dist": dist}
    linecache.cache["<cell 1>"] = (0, None, source.splitlines(keepends=True), "<cell 1>")
    exec(compile(source, "<cell 1>", "exec"), namespace)
    return namespace


def all_reduce(rank):
    total = torch.tensor(rank + 1)
    dist.all_reduce(total)
    return total.item()


def test_results_come_by_rank():
    assert launch(lambda rank, base: (base + rank, all_reduce(rank)), 10, world_size=3) == [
        (10, 6),
        (11, 6),
        (12, 6),
    ]


def test_output_is_labelled_and_in_rank_order(capsys):
    def talk(rank):
        if rank == 0:
            dist.barrier()
        print("from Python")
        os.write(2, b"from C \xff, with no newline")
        if rank == 1:
            dist.barrier()

    launch(talk)
    lines = ["from Python", "from C \ufffd, with no newline"]
    assert capsys.readouterr().out.splitlines() == [
        f"[rank {rank}] {line}" for rank in (0, 1) for line in lines
    ]


def test_a_notebooks_class_comes_back_as_itself_and_unharmed():
    names = cell("""
        scale = 1
        class Box:
            def size(self): return scale
    """)
    box_class, method = names["Box"], names["Box"].size
    boxes = launch(lambda rank: box_class(), backend=None)
    names["scale"] = 2
    assert [type(box) for box in boxes] == [box_class] * 2
    assert box_class.size is method and boxes[0].size() == 2


def test_a_notebooks_function_may_change_torchs_settings():
    names = cell("""
        import torch
        import torch._dynamo
        def configure(rank):
            torch.backends.cudnn.benchmark = True
            torch._dynamo.config.optimize_ddp = False
            return torch.backends.cudnn.benchmark, torch._dynamo.config.optimize_ddp
    """)
    assert launch(names["configure"], world_size=1, backend=None) == [(True, False)]


def test_a_failure_has_the_ranks_own_exception_and_lines(capsys):
    names = cell("""
        class Odd(Exception):
            def __init__(self, a, b): super().__init__(f"{a} and {b}")
        def fail(rank):
            if rank == 0:
                dist.barrier()
            try:
                {}["key"]
            except KeyError as error:
                raise Odd(rank, 2) from error
    """)
    with pytest.raises(names["Odd"], match=r"^1 and 2$") as caught:
        launch(names["fail"])
    text = "".join(traceback.format_exception(caught.value))
    assert "raise Odd(rank, 2) from error" in text and '{}["key"]' in text and "src/pitfalls" not in text
    assert capsys.readouterr().out == "[rank 1] raised Odd\n"


def test_the_lowest_rank_is_raised_even_if_it_fails_last(capsys):
    event = multiprocessing.get_context("forkserver").Event()

    def fail(rank, event):
        event.set() if rank else event.wait()
        raise ValueError(min(rank, 1))

    with pytest.raises(ValueError, match=r"^0$"):
        launch(fail, event, world_size=3)
    assert "[rank 1, rank 2] raised ValueError: 1" in capsys.readouterr().out


def test_a_hang_says_where_each_rank_stands():
    names = cell("""
        def stall(rank):
            if rank == 0:
                dist.all_reduce(torch.ones(1))
    """)
    with pytest.raises(TimeoutError) as caught, timeout_counts_from(is_deadlocked):
        launch(names["stall"], timeout=0.01)
    for part in ("rank 0 is in all_reduce", "dist.all_reduce(torch.ones(1))", "rank 1 has returned"):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    "die, message",
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 1 was killed by SIGKILL"),
        (lambda: os._exit(3), "rank 1 exited with status 3"),
        (lambda: sys.exit(4), r"rank 1 raised SystemExit\(4\)"),
    ],
)
def test_a_dead_rank_is_named_and_not_its_echo(die, message):
    with pytest.raises(ChildProcessError, match=f"^{message}$"):
        launch(lambda rank: die() if rank else dist.barrier())


def test_shared_tensors_stay_shared_and_others_do_not_become_so():
    shared, private = torch.zeros(3).share_memory_(), torch.zeros(3)

    def write(rank, view):
        view[rank] = private[rank] = 1
        return private.is_shared()

    assert launch(write, shared[1:], backend=None) == [False, False]
    assert (shared.tolist(), private.tolist(), private.is_shared()) == ([0, 1, 1], [0, 0, 0], False)


def test_ranks_are_fresh_processes(monkeypatch):
    def look(rank):
        loader = torch.utils.data.DataLoader([rank], num_workers=1, collate_fn=lambda batch: batch)
        return os.environ.get("LATE"), torch.rand(1).item(), list(loader)

    launch(look)
    monkeypatch.setenv("LATE", "yes")
    late, draws, batches = zip(*launch(look))
    assert late == ("yes", "yes") and draws[0] != draws[1] and batches == ([[0]], [[1]])


def test_it_listens_on_loopback_only():
    def addresses(rank):
        dist.barrier()
        return {c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}

    assert launch(addresses) == [{"127.0.0.1"}] * 2


def test_it_falls_back_to_spawn(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: ["spawn"])
    assert launch(lambda rank: (all_reduce(rank), os.getppid())) == [(3, os.getpid())] * 2


def test_nothing_outlives_a_call(tmp_path, monkeypatch):
    launch(all_reduce)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    families = launch(lambda rank: [os.getpid(), subprocess.Popen(["sleep", "600"]).pid])
    assert eventually(lambda: not any(is_running(pid) for family in families for pid in family))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("how", only_first([signal.SIGKILL, signal.SIGINT]))
def test_nothing_outlives_an_interrupted_or_killed_parent(how, tmp_path):
    program = f"""
        import os, pathlib, signal, time, pitfalls
        parent = os.getpid()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def spin(rank):
            pathlib.Path({str(tmp_path)!r}, f"{{os.getpid()}}.pid").touch()
            sum(range(10**15))  # holds the GIL, so no thread of the rank could clean up
        pitfalls.launch(abs)
        if (forked := os.fork()) == 0:  # it has a copy of each of our pipes
            while list(pathlib.Path({str(tmp_path)!r}).glob("t/pitfalls-*")) or os.getppid() == parent:
                time.sleep(0.05)
            os._exit(0)
        pitfalls.launch(spin)
    """
    temporary = tmp_path / "t"  # short, since the path of a socket in it may have only 107 bytes
    temporary.mkdir()
    environment = os.environ | {"TMPDIR": str(temporary), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(program)], env=environment) as parent:
        assert eventually(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
        family = [child.pid for child in psutil.Process(parent.pid).children(recursive=True)]
        parent.send_signal(how)
    assert {int(path.stem) for path in tmp_path.glob("*.pid")} < set(family)
    assert eventually(lambda: not any(map(is_running, family)) and not list(Path(temporary).iterdir()))


@pytest.mark.parametrize(
    "args, options, error, message",
    [
        (["train"], {}, TypeError, "needs a function"),
        ([print], {"world_size": 0}, ValueError, "from 1 to 16"),
        ([print], {"timeout": 0}, ValueError, "positive"),
        ([print], {"world_size": 3, "nodes": 2}, ValueError, "no multiple of 2"),
        ([print], {"backend": "mpi"}, ValueError, "backend must be"),
        ([print, (x for x in ())], {}, TypeError, "cannot pickle 'generator'"),
        ([lambda rank: (x for x in ())], {}, TypeError, "cannot be sent back"),
    ],
)
def test_bad_input_is_refused(args, options, error, message):
    with pytest.raises(error, match=message):
        launch(*args, **options)


def test_hundreds_of_shared_tensors_and_a_queue_arrive():
    tensors = [torch.zeros(2).share_memory_() for _ in range(400)]
    queue = multiprocessing.get_context("forkserver").SimpleQueue()

    def write(rank):
        for number, tensor in enumerate(tensors):
            tensor[rank] = number
        queue.put(rank)

    launch(write, backend=None)
    assert torch.stack(tensors).T.tolist() == [list(range(400))] * 2 and {queue.get(), queue.get()} == {0, 1}


def test_threads_may_launch_at_once(gpus):
    main, environment = sys.modules["__main__"], dict(os.environ)

    def job(number):
        assert sys.modules["__main__"] is main and os.environ == environment
        return launch(lambda rank: (number, all_reduce(rank), torch.cuda.device_count()))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(job, range(9))) == [[(number, 3, 2)] * 2 for number in range(9)]


def on_gpu(rank, variable):
    torch.cuda.set_device(int(os.environ[variable]))
    total = torch.ones(1, device="cuda")
    dist.all_reduce(total)
    return total.device.index, total.item()


@pytest.mark.parametrize("world_size, devices", [(2, [0, 0]), (4, [0, 1, 0, 1])])
def test_each_node_has_its_own_gpus(world_size, devices):
    with virtual_gpus(4):
        results = launch(on_gpu, "LOCAL_RANK", world_size=world_size, nodes=2, backend="nccl")
        assert results == [(device, world_size) for device in devices]
        with pytest.raises(torch.AcceleratorError, match="invalid device ordinal"):
            launch(on_gpu, "RANK", world_size=world_size, nodes=2, backend="nccl")


def test_nodes_share_out_real_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,6,5,4")
    offered = launch(lambda rank: os.environ["CUDA_VISIBLE_DEVICES"], world_size=4, nodes=2, backend=None)
    assert offered == ["7,6", "7,6", "5,4", "5,4"]


def test_a_rank_can_join_as_it_would_under_torchrun():
    def join(rank):
        dist.init_process_group("gloo")
        return all_reduce(rank)

    assert launch(join, backend=None) == [3, 3]
