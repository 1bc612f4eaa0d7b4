"""Records collectives where they reach the dispatcher, so those that DDP starts from C++ are seen too."""

import re
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from pitfalls.frames import hide_our_frames
from pitfalls.probe.records import Collective
from pitfalls.probe.snapshots import dtype_name
from pitfalls.virtual.dispatch import has_subclass
from pitfalls.virtual.placement import tensors_in

_NAMES = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}

# The innermost of these functions on the stack says who started a collective.
_ORIGINS = {
    "_verify_param_shape_across_processes": "DDP compares the models",
    "_sync_module_states": "DDP copies rank 0's model",
    "_sync_module_buffers": "DDP copies rank 0's buffers",
    "_pre_forward": "DDP agrees on its buckets",
    "_engine_run_backward": "gradients, in backward",
    "foreach_all_gather": "FSDP gathers weights",
    "foreach_reduce": "FSDP reduces gradients",
    "notify_join_context": "Join counts active ranks",
    "_check_global_requires_backward_grad_sync": "Join asks who will sync",
    "_find_common_rank": "Join picks a rank to copy",
    "_get_num_nonjoined_procs": "Join counts active ranks",
    "main_hook": "Join stands in",
}


def _origin() -> str:
    frame: Any = sys._getframe(1)
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith(("torch.", "pitfalls.")):
            return f"your call in {frame.f_code.co_name}"
        if frame.f_code.co_name in _ORIGINS:
            return _ORIGINS[frame.f_code.co_name]
        if frame.f_code.co_qualname.startswith("SyncBatchNorm."):
            return "SyncBatchNorm"
        frame = frame.f_back
    return "PyTorch"


def _describe(operator: Any, args: Any) -> Collective | None:
    arguments = {formal.name: value for formal, value in zip(operator._schema.arguments, args)}
    if "process_group" in arguments:
        group = dist.ProcessGroup.unbox(arguments["process_group"])
    elif "group_name" in arguments:  # the functional collectives, which DTensor uses
        group = arguments["group_name"]
        group = dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group  # type: ignore[arg-type]
    else:
        return None
    name = re.sub(r"^_|(_base|_into_tensor|_tensor|_single)?_?$", "", operator._opname)
    inputs = tensors_in(value for formal, value in arguments.items() if "input" in formal) or tensors_in(args)
    payload = ""
    if inputs and "barrier" not in name:
        payload = f"{sum(tensor.numel() for tensor in inputs)} × {dtype_name(inputs[0].dtype)}"
    members = tuple(dist.get_process_group_ranks(group))
    return Collective(dist.get_rank(), group.group_name, members, _NAMES.get(name, name), payload, _origin())


class _Collectives(TorchDispatchMode):
    def __init__(self, emit: Callable[[Any], None]) -> None:
        super().__init__()
        self.emit = emit

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the guard would add a frame to every traceback

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_subclass(types) and not torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return NotImplemented  # let DTensor go first, and see the collectives that it starts
        try:
            with torch._C.DisableTorchFunction():
                if func.namespace in ("c10d", "_c10d_functional") and (collective := _describe(func, args)):
                    self.emit(collective)  # before the call, which may never return
                return func._op(*args, **kwargs)
        except BaseException as error:
            hide_our_frames(error)
            raise


def watch(emit: Callable[[Any], None]) -> None:
    """From now on, on this thread. Only child processes call this, so it is never undone."""
    if not any(isinstance(mode, _Collectives) for mode in _get_current_dispatch_mode_stack()):
        torch._C._push_on_torch_dispatch_stack(_Collectives(emit))
