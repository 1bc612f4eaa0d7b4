"""What virtual NCCL leaves at a timeout: every rank's lines, and the flight recorder's dumps."""

import json
import os
import pickle
import re
import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from pitfalls import launch, virtual_gpus
from pitfalls.virtual.nccl import dumps, recorder
from pitfalls.virtual.nccl.status import Status
from tests.virtual.test_nccl_calls import on_gpus, ones

pytestmark = [pytest.mark.usefixtures("gpus"), pytest.mark.filterwarnings("ignore")]

c10d = torch._C._distributed_c10d


def entries():
    return pickle.loads(c10d._dump_nccl_trace())["entries"]


def lines_of(rank, log):
    return "\n".join(line for line in log.splitlines() if line.startswith(f"[rank {rank}]"))


def chain(rank, prefix, hang):
    """Rank 0 waits for rank 1, which waits in another group for rank 2."""
    os.environ["TORCH_FR_DUMP_TEMP_FILE"] = prefix
    torch.cuda.set_device(rank)
    pairs = [dist.new_group(ranks, group_desc=name) for name, ranks in {"a": [0, 1], "b": [1, 2]}.items()]
    mine = [pairs[:1], pairs, pairs[1:]][rank]
    for group in mine:
        dist.all_reduce(ones(1), group=group)
    dist.barrier()
    # The timeouts differ, so that rank 0 hears the signal before its own.
    c10d = dist.distributed_c10d
    (getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout)(
        timedelta(seconds=0.3 if rank == 1 else 1.2), mine[-1]
    )
    if rank == 2:
        hang()
    dist.all_reduce(ones(2, 3), group=mine[-1])


def test_every_rank_logs_and_dumps(tmp_path, capsys, python):
    with virtual_gpus(3), pytest.raises(ChildProcessError, match="SIGABRT"):
        launch(chain, f"{tmp_path}/trace_", lambda: threading.Event().wait(), world_size=3, backend="nccl")
    log = capsys.readouterr().out
    for rank, group in enumerate(["1(a) Rank 0", "2(b) Rank 0"]):
        own = lines_of(rank, log)
        assert f"{group}]  failure detected by watchdog at work sequence id: 2" in own
        assert re.findall(r"#\d+ (\S+) from", own) == ["all_reduce", "wrapper", "chain"]
        assert "timeout from this local rank" in own and "Observed" not in own
    culprit = lines_of(2, log)
    assert "Rank 2] Observed flight recorder dump signal" in culprit and "Watchdog caught" not in culprit
    assert re.search(r"from  rank [01] and .* work: 1, last completed NCCL work: 1\.", culprit)

    found = [pickle.loads((tmp_path / f"trace_{rank}").read_bytes()) for rank in range(3)]
    assert [dump["entries"][-1]["state"] for dump in found] == ["scheduled", "scheduled", "completed"]
    assert found[1]["pg_config"]["2"] == {"name": "2", "desc": "b", "ranks": "[1, 2]"}
    assert list(found[1]["pg_status"]["2"].values()) == [2, -1, 1]
    assert found[1]["comm_lib_version"].endswith("+virtual")
    result = python("-m", "torch.distributed.flight_recorder.fr_trace", "--prefix", "trace_", tmp_path)
    assert re.search(r"Not all ranks joining.*?missing ranks: \{[12]\}", result.stderr, re.DOTALL)


def test_a_frozen_rank_leaves_nothing_and_holds_nobody_up(tmp_path, capsys, monkeypatch):
    def freeze():
        os.kill(os.getpid(), signal.SIGSTOP)

    monkeypatch.setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "600")
    with virtual_gpus(3), pytest.raises(ChildProcessError, match="SIGABRT"):
        launch(chain, f"{tmp_path}/trace_", freeze, world_size=3, backend="nccl")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["trace_0", "trace_1"]
    assert not lines_of(2, capsys.readouterr().out)


def test_entries_have_the_tensors_that_nccl_would_get():
    def calls(rank):
        x, peer = ones(2, 3, dtype=torch.bfloat16), 1 - rank
        dist.barrier()
        dist.all_gather([x.clone(), x.clone()], x)
        dist.all_gather([ones(1), ones(2)], ones(rank + 1))
        dist.scatter(x, None if rank else [x.clone(), x.clone()])
        dist.all_reduce(ones(4, dtype=torch.complex64))
        (dist.recv if rank else dist.send)(x, peer)
        batch = [dist.P2POp(dist.isend, ones(5), peer), dist.P2POp(dist.irecv, ones(5), peer)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        return entries(), json.loads(c10d._dump_nccl_trace_json(onlyActive=True))

    found, active = on_gpus(calls)[1]
    fields = "profiling_name", "collective_seq_id", "p2p_seq_id", "op_id", "input_sizes", "output_sizes"
    assert [(*(entry[name] for name in fields), entry["state"]) for entry in found] == [
        ("nccl:all_reduce_barrier", 1, 0, 1, [[1]], [[1]], "completed"),
        ("nccl:all_gather", 2, 0, 2, [[2, 3]], [[2, 2, 3]], "completed"),
        ("nccl:_broadcast_oop", 3, 0, 3, [[1]], [[1]], "scheduled"),  # a batch's parts have no state
        ("nccl:_broadcast_oop", 3, 0, 4, [[2]], [[2]], "scheduled"),
        ("nccl:ALLGATHER_coalesced", 3, 0, 4, [], [], "completed"),
        ("nccl:scatter", 4, 0, 5, [[2, 3]], [[0]], "completed"),
        ("nccl:all_reduce", 5, 0, 6, [[4, 2]], [[4, 2]], "completed"),
        ("nccl:recv 1<-0", 5, 1, 7, [[2, 3]], [[2, 3]], "completed"),
        ("nccl:send 1->0", 5, 2, 8, [[5]], [[5]], "scheduled"),
        ("nccl:recv 1<-0", 5, 2, 9, [[5]], [[5]], "scheduled"),
        ("nccl:coalesced", 5, 2, 9, [], [], "completed"),
    ]
    assert [entry["record_id"] for entry in found if entry["is_p2p"]] == [7, 8, 9]
    assert [found[index]["input_dtypes"] for index in (1, 6)] == [["BFloat16"], ["Float"]]
    assert [entry["record_id"] for entry in active["entries"]] == [2, 3, 8, 9]
    assert active["entries"][0]["time_discovered_completed_ns"] == 0 and "frames" not in active["entries"][0]
    assert active["pg_status"]["0"]["last_completed_collective"] == "2"


def test_the_buffer_keeps_the_last_calls_and_backward_has_no_stack(monkeypatch):
    def step(rank):
        net = nn.parallel.DistributedDataParallel(nn.Linear(2, 2).cuda())
        net(ones(1, 2)).sum().backward()
        return entries()

    monkeypatch.setenv("TORCH_NCCL_TRACE_BUFFER_SIZE", "2")
    broadcast, gradients = on_gpus(step)[0]
    assert broadcast["record_id"] + 1 == gradients["record_id"] > 1
    assert [frame["name"] for frame in broadcast["frames"] if frame["filename"] == __file__] == ["step"]
    assert (gradients["frames"], gradients["thread_name"]) == ([], "pt_autograd_0")


@pytest.fixture
def write(tmp_path, monkeypatch, capfd):
    """Dumps as rank 1, and returns what was logged, and the files under a home of its own."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.chdir(tmp_path)
    for name in ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"):
        monkeypatch.delenv(name, raising=False)
    for folder in (".cache/torch", "xdg/torch"):
        (tmp_path / folder).mkdir(parents=True)

    def run(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        dumps.write(Status(0, "0", [0, 1], 1, lambda: None))
        files = {path.name: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
        return capfd.readouterr().err, files

    return run


@pytest.mark.parametrize(
    "prefix, reason",
    [
        (None, "set TORCH_FR_DUMP_TEMP_FILE"),
        (".cache/torch/comm_lib_trace_rank_", "where real jobs leave theirs"),
        ("xdg/torch/comm_lib_trace_rank_", "where real jobs leave theirs"),
        ("absent/trace_", "Error opening file"),
    ],
)
def test_no_dump_is_written(write, prefix, reason):
    log, files = write(**({"TORCH_FR_DUMP_TEMP_FILE": prefix} if prefix else {}))
    assert reason in log and not files


@pytest.mark.parametrize("name", ["trace_1", "trace_7"])
def test_a_real_jobs_dumps_are_neither_replaced_nor_joined(write, tmp_path, name):
    (tmp_path / name).write_bytes(real := c10d._dump_fr_trace())  # gloo's
    log, files = write(TORCH_FR_DUMP_TEMP_FILE="trace_")
    assert f"{name} may be a real job's" in log and files == {name: real}


def test_our_own_dump_is_replaced(write, tmp_path):
    (tmp_path / "trace_1").write_bytes(recorder.dump_pickle(includeCollectives=False))
    (tmp_path / "trace_0.log").write_text("no dump")
    _, files = write(TORCH_NCCL_DEBUG_INFO_TEMP_FILE="trace_")
    assert pickle.loads(files["trace_1"])["entries"] == []
