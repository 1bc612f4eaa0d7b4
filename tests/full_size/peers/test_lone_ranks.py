"""What the ranks of `pitfalls fit` get from peers that are not running."""

import ast
import textwrap

import pytest

START = """
import os, psutil, torch, torch.distributed as dist
from pitfalls.full_size import peers, uncomputed
from pitfalls.trace.log import UNGUARDED

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))

def cuda(values):
    return torch.tensor(values, device=device)

def note(**values):
    os.write(os.open("notes", os.O_WRONLY | os.O_APPEND | UNGUARDED), f"{rank, values}\\n".encode())
"""


@pytest.fixture
def notes(python, script, tmp_path):
    """What each rank that ran has noted."""

    def run(source, nodes, nproc):
        (tmp_path / "notes").touch()
        name = script(START + textwrap.dedent(source) + "note(has_ended=True)")
        result = python("-m", "pitfalls", "fit", "--nodes", nodes, "--nproc", nproc, name)
        found = {}
        for rank, values in map(ast.literal_eval, (tmp_path / "notes").read_text().splitlines()):
            found.setdefault(rank, {}).update(values)
        assert found and all(each.pop("has_ended", False) for each in found.values()), result.stderr
        return found

    return run


def test_two_ranks_stand_for_thousands(notes):
    source = """
        store = dist.TCPStore("localhost", 1, size, rank == 0)
        if rank == 0:
            store.set("run", "first")
        store.set(f"port/{rank}", "mine")
        note(store=(store.get("run"), store.get("port/9"), store.add("arrivals", 1)))

        dist.init_process_group("nccl", device_id=device)
        mesh = dist.init_device_mesh("cuda", (8, 64, 8), mesh_dim_names=("pp", "dp", "tp"))
        gloo = dist.new_group(backend="gloo")
        names = dist.get_backend(), dist.get_backend(gloo), gloo.name()
        note(names=names, communicators=peers.communicators())
        try:
            dist.all_reduce(torch.ones(1))
        except RuntimeError as error:
            note(refusal=str(error))

        tokens, most, on_cpu = cuda([3]), cuda([3]), torch.tensor([2.0])
        dist.all_reduce(tokens, group=mesh["dp"].get_group())
        dist.all_reduce(most, dist.ReduceOp.MAX)
        dist.all_reduce(on_cpu, group=gloo)
        slots = torch.zeros(size, device=device)
        slots[rank] = 5
        dist.all_reduce(slots)
        note(sums=(tokens.item(), most.item(), on_cpu.item(), slots.unique().tolist()))

        numbers, flags, objects = cuda([0] * size), cuda([9] * size), [None] * size
        dist.all_gather_into_tensor(numbers, cuda([rank]))
        dist.all_gather_into_tensor(flags, cuda([0]))
        dist.all_gather_object(objects, f"of {rank}", group=gloo)
        note(gathers=(numbers.tolist() == list(range(size)), flags.sum().item()), objects=objects[:2])

        seed, loss = [f"from {rank}"], torch.ones(2**20, device=device).sum()
        dist.broadcast_object_list(seed)
        dist.all_reduce(loss)
        dist.barrier()
        note(seed=seed, is_unknown=uncomputed.is_unknown(loss), sockets=psutil.Process().net_connections())
    """
    alike = {
        "store": (b"first", b"mine", 4096),
        "names": ("nccl", "gloo", "gloo"),
        "communicators": 4,
        "refusal": "No backend type associated with device type cpu",
        "sums": (3 * 64, 3, 2 * 4096, [5]),
        "gathers": (True, 0),
        "seed": ["from 0"],
        "is_unknown": True,
        "sockets": [],
    }
    assert notes(source, 512, 8) == {
        0: alike | {"objects": ["of 0", "of 0"]},
        4095: alike | {"objects": ["of 0", "of 4095"]},
    }


@pytest.mark.slow
def test_only_the_first_pipeline_runs_and_its_stages_get_real_shapes(notes):
    source = """
        dist.init_process_group()
        rings, _ = dist.new_subgroups(16)
        after, before = (rank // 16 * 16 + (rank + step) % 16 for step in (1, -1))
        given, got = cuda([7]), cuda([0])
        both = [dist.P2POp(dist.irecv, got, before, rings), dist.P2POp(dist.isend, given, after, rings)]
        for work in dist.batch_isend_irecv(both):
            work.wait()

        shape = cuda([0, 0] if rank else [300, 1000])
        if rank >= 16:
            dist.irecv(shape, rank - 16).wait()
            dist.recv(torch.empty(shape.tolist(), device=device), rank - 16)
        if rank < 32:
            dist.send(shape + 1, rank + 16)
            dist.send(torch.empty((shape + 1).tolist(), device=device), rank + 16)
        note(shape=shape.tolist(), ring=got.item())
    """
    shapes = {0: [300, 1000], 16: [301, 1001], 32: [302, 1002]}
    assert notes(source, 6, 8) == {rank: {"shape": shape, "ring": 7} for rank, shape in shapes.items()}
