"""For tests that put together the blocks of several chapters."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from tools.readers.trials import edited

USUAL = {"os": os, "torch": torch, "nn": nn, "F": F, "dist": dist}
USUAL |= {"DDP": DistributedDataParallel, "DataLoader": DataLoader}


def changed(code, *edits):
    return edited([code], edits)[0]


def run(code, **names):
    """Runs code with a script's usual imports, and returns its names."""
    exec(code, names := USUAL | names)
    return names


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).cpu().clone()


def state(model):
    return {key.removeprefix("module."): whole(value) for key, value in model.state_dict().items()}
