"""The environment that `torchrun` gives a rank, and a cluster a node, with every socket on loopback."""

import random
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pitfalls.child import torchrun
from pitfalls.child.torchrun import LOOPBACK


def loopback_variables() -> dict[str, str]:
    interface = "lo" if sys.platform == "linux" else "lo0"
    return dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], interface)


def free_port() -> int:
    """For a server that starts later. One that the system picks could go to another process meanwhile."""
    for port in random.SystemRandom().sample(range(10_000, 20_000), 100):  # it picks from 32768 up
        with suppress(OSError), socket.create_server((LOOPBACK, port)):
            return port
    raise OSError(f"Found no free port on {LOOPBACK} for the nodes to meet at.")


def node_variables(nodes: int) -> list[dict[str, str]]:
    """For a launcher that runs once on each node. `torchrun` takes those with PET_ as its defaults."""
    shared = {"NNODES": str(nodes), "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(free_port())}
    own = [shared | {"NODE_RANK": str(node)} for node in range(nodes)]
    return [each | {f"PET_{name}": value for name, value in each.items()} for each in own]


@contextmanager
def _store() -> Iterator[int]:
    """Left to itself, a `TCPStore` listens on every interface, whatever address it is given."""
    import torch
    from torch.distributed import TCPStore

    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    use_libuv = torch.__version__ >= "2.11"  # in 2.6 that server takes no open socket
    store = TCPStore(
        LOOPBACK,
        port,
        None,
        True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=use_libuv,
    )
    try:
        yield port
    finally:
        del store


@contextmanager
def rank_variables(world_size: int, nodes: int, folder: Path) -> Iterator[list[dict[str, str]]]:
    """Also hosts the store that `init_process_group()` looks for."""
    with _store() as port:
        yield [
            torchrun.variables(rank, nodes, world_size // nodes, port)
            | loopback_variables()
            | {"TORCHELASTIC_ERROR_FILE": str(folder / f"error-{rank}.json")}
            for rank in range(world_size)
        ]
