"""For tests that put together the blocks of several chapters."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel


def changed(code, *edits):
    for old, new in edits:
        assert code.count(old) == 1, old
        code = code.replace(old, new)
    return code


def run(code, **names):
    """Runs code with a script's usual imports, and returns its names."""
    exec(
        code,
        names := {"torch": torch, "nn": nn, "F": F, "dist": dist, "DDP": DistributedDataParallel, **names},
    )
    return names


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).cpu().clone()


def state(model):
    return {key.removeprefix("module."): whole(value) for key, value in model.state_dict().items()}
