import os
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import comm

from pitfalls import launch, virtual_gpus
from pitfalls.virtual import dispatch, faults


def ones(gpu):
    return torch.ones(4, device=gpu)


def assigned(source, gpu):
    target = ones(gpu) * 2
    target[:] = source
    return target


def copied_as_a_list(source, gpu):
    torch._foreach_copy_(targets := [ones(gpu) * 2], [source])
    return targets[0]


COPIES = {
    "to": lambda source, gpu: source.to(gpu),
    "to another dtype": lambda source, gpu: source.to(gpu, torch.float16),
    "inference": torch.inference_mode()(lambda source, gpu: source.cuda(gpu)),
    "as_tensor": lambda source, gpu: torch.as_tensor(source, device=gpu),
    "copy_": lambda source, gpu: (ones(gpu) * 2).copy_(source),
    "setitem": assigned,
    "foreach": copied_as_a_list,
    "scatter": lambda source, gpu: comm.scatter(source, [gpu])[0],
    "gather": lambda source, gpu: comm.gather([source], destination=gpu),
    "broadcast": lambda source, gpu: comm.broadcast(source, [gpu])[0],
}


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_only_copies_between_the_pair_are_corrupt(copy):
    with virtual_gpus(3, fault="corrupt:0-2"):
        lost = {(a, b) for a in range(3) for b in range(3) if copy(ones(a), b).tolist() != [1] * 4}
        assert lost == {(0, 2), (2, 0)}


def test_a_copy_through_the_host_is_sound_and_a_gradient_is_not():
    with virtual_gpus(2, fault="corrupt:0-1"):
        source = ones(0).requires_grad_()
        (source.cpu().to(1).sum() + source.to(1).sum()).backward()
        assert source.grad.tolist() == [1] * 4


def test_gpus_have_their_physical_numbers(monkeypatch):
    with virtual_gpus(3, fault="corrupt:0-2"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0,1")
        assert [ones(0).to(gpu).sum().item() for gpu in (1, 2)] == [0, 4]


@pytest.mark.parametrize("setting", ["NCCL_P2P_DISABLE=1", "NCCL_P2P_LEVEL=LOC"])
def test_nccls_variables_cure_nccl_and_no_other_copy(monkeypatch, setting):
    with virtual_gpus(2, fault="corrupt:0-1"):
        assert comm.reduce_add([ones(0), ones(1)]).tolist() != [2] * 4
        monkeypatch.setenv(*setting.split("="))
        assert comm.reduce_add([ones(0), ones(1)]).tolist() == [2] * 4
        assert comm.broadcast(ones(0), [1])[0].tolist() == [1] * 4
        assert nn.DataParallel(nn.Identity())(ones(0)).tolist() == [1, 1, 0, 0]


def test_a_copy_that_hangs_waits_for_ever(monkeypatch):
    def wait(event, timeout=None):
        raise TimeoutError(f"waits for {timeout}")

    with virtual_gpus(3, fault="hang:0-1"), monkeypatch.context() as patch:
        patch.setattr(threading.Event, "wait", wait)
        assert ones(0).to(2).to(1).tolist() == [1] * 4
        with pytest.raises(TimeoutError, match="waits for None"):
            ones(0).to(1)


def test_a_slow_gpu_spends_ten_times_the_cpu_time(monkeypatch):
    with virtual_gpus(2, fault="slow:1"):
        spent = []
        for tensor in (ones(0), ones(1)):
            ticks = iter(range(100))
            monkeypatch.setattr(faults.time, "thread_time", ticks.__next__)
            tensor.neg()
            spent.append(next(ticks))
        assert spent == [1, 11]


def test_a_wrong_gpu_errs_in_products_alone():
    with virtual_gpus(2, fault="wrong:1"):
        for product in (torch.matmul, nn.functional.linear, lambda a, b: (a[None] @ b[None])[0]):
            results = [product(*[torch.eye(3, device=gpu)] * 2).cpu() for gpu in (0, 1)]
            assert [(result != torch.eye(3)).sum() for result in results] == [0, 1]
        assert (ones(1) + ones(1)).tolist() == [2] * 4


def test_ecc_fails_kernels_and_copies_of_one_gpu():
    with virtual_gpus(2, fault="ecc:1"):
        tensor = torch.empty(4, device=1)
        for use in (tensor.sum, tensor.cpu, lambda: ones(0).to(1), lambda: ones(1)):
            with pytest.raises(torch.AcceleratorError, match="CUDA error: uncorrectable ECC error"):
                use()
        assert ones(0).sum() == 4


def test_shm_takes_peer_access_away_and_fails_data_parallel():
    with virtual_gpus(2, fault="shm"):
        assert not torch.cuda.can_device_access_peer(0, 1)
        assert ones(0).to(1).tolist() == [1] * 4
        with pytest.raises(RuntimeError, match="NCCL Error 2: unhandled system error"):
            nn.DataParallel(nn.Linear(1, 1).cuda())(ones(0)[:, None])


def test_a_fault_is_announced_and_ends_with_its_block(capsys):
    with virtual_gpus(2):
        with virtual_gpus(2, fault="corrupt:0-1"):
            assert ones(0).to(1).sum() == 0
        assert ones(0).to(1).sum() == 4
        assert dispatch.around is None
    assert capsys.readouterr().out.startswith("Injected fault: direct copies between virtual GPUs 0 and 1")
    with pytest.raises(ValueError, match="GPU 2"):
        virtual_gpus(2, fault="ecc:2")


def sums_of_pairs(rank):
    torch.cuda.set_device(gpu := int(os.environ["LOCAL_RANK"]))
    sums = []
    for ranks, is_disabled in (([0, 1], 0), ([2, 3], 0), ([1, 2], 0), ([2, 3], 1)):
        os.environ["NCCL_P2P_DISABLE"] = str(is_disabled)
        group = dist.new_group(ranks)
        if rank in ranks:
            dist.all_reduce(total := ones(gpu), group=group)
            sums.append(total[0].item())
    return sums, str(torch.cuda.get_device_properties(gpu).uuid)


def test_nccl_is_corrupt_only_in_groups_that_use_the_link():
    with virtual_gpus(2, fault="corrupt:0-1@1"):
        sums, uuids = zip(*launch(sums_of_pairs, world_size=4, nodes=2, backend="nccl"))
    assert sums == ([2], [2, 2], [1, 2, 2], [1, 2])
    assert len(set(uuids)) == 4


def without_and_with_shared_memory(rank):
    torch.cuda.set_device(rank)
    with pytest.raises(dist.DistBackendError, match=r"(?s)ncclSystemError.*/dev/shm/nccl-.*No space left"):
        dist.barrier(dist.new_group())
    os.environ["NCCL_SHM_DISABLE"] = "1"
    dist.all_reduce(total := ones(rank))
    return total.tolist()


def test_nccl_needs_shared_memory_unless_it_is_disabled():
    with virtual_gpus(2, fault="shm"):
        assert launch(without_and_with_shared_memory, backend="nccl") == [[2] * 4] * 2


def messages(rank):
    torch.cuda.set_device(rank)
    ended = []
    for source, target in ((0, 2), (2, 1), (0, 1)):
        if rank in (source, target):
            work = dist.isend(ones(rank), target) if rank == source else dist.irecv(ones(rank), source)
            try:
                ended.append(work.wait(timedelta(seconds=30 if 2 in (source, target) else 1)))
            except RuntimeError:
                ended.append(False)
    return ended


def test_only_messages_between_the_pair_hang():
    with virtual_gpus(3, fault="hang:0-1"):
        assert launch(messages, world_size=3, backend="nccl") == [[True, False], [True, False], [True, True]]


@pytest.mark.slow
def test_a_hang_ends_with_every_ranks_watchdog_and_no_code_is_blamed(python, script):
    name = script("""
        import os, datetime, torch, torch.distributed as dist
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        dist.group.WORLD._get_backend(torch.device("cuda")).set_timeout(datetime.timedelta(seconds=3))
        dist.all_reduce(torch.ones(1, device="cuda"))
    """)
    result = python("-m", "pitfalls", "run", "--nproc", 3, "--fault", "hang:0-2", name)
    assert result.returncode and result.stderr.startswith("pitfalls run: Injected fault")
    for rank in range(3):
        assert f"[Rank {rank}] Watchdog caught collective operation timeout" in result.stderr
    report = result.stderr.partition("no rank is to blame")[2]
    assert "pitfalls doctor" in report and "notebooks/ddp" not in result.stderr, result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run --fault hang", "a fault is one of"),
        ("run --fault ecc:2", "the last virtual GPU is 1"),
        ("run --fault shm@1", "the last node is 0"),
        ("check --fault shm", "unrecognized arguments"),
    ],
)
def test_the_option_is_checked(python, script, words, message):
    result = python("-m", "pitfalls", *words.split(), script("print('started')"))
    assert (result.returncode, result.stdout) == (2, "") and message in result.stderr
