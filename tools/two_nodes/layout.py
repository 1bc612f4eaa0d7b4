"""Spreads the ranks of every job that this process starts over two nodes."""

import re
from unittest import mock

from pitfalls.jobs import machines


def node_count(world_size: int, wanted: int) -> int:
    """Nodes are equal in size, so an odd number of ranks gets a node each."""
    return wanted if wanted > 1 else world_size if world_size % 2 else 2


SPREAD = mock.patch.object(machines, "count", node_count)


def without_hidden_gpus(cell: str) -> str:
    """A script with hidden GPUs always runs as one node. Virtual ones need no hiding."""
    return re.sub(r"\A(%%run_script(?=.*--nproc).*) --cpu", r"\1", cell)
