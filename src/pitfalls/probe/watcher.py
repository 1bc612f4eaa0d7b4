"""Watches a few of PyTorch's Python functions being called, through `sys.settrace`.

Unlike hooks or wrappers, tracing adds no frame and changes no code path: the traceback is the same
with and without it.
"""

import inspect
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch._utils import ExceptionWrapper
from torch.nn.parallel import comm, parallel_apply
from torch.nn.parallel._functions import Broadcast

from pitfalls.probe import collectives
from pitfalls.probe.loaders import LoaderWatcher
from pitfalls.probe.records import Cargo, ParallelCall, Replica, Transfer, Worker
from pitfalls.probe.snapshots import describe, dtype_name, sharing, snapshot

Variables = dict[str, Any]
OnExit = Callable[[Variables, str | None], None]  # gets the function's variables and its error, if any


class Watcher:
    def __init__(self, emit: Callable[[Any], None], in_child: bool) -> None:
        self.emit = emit
        self.call: ParallelCall | None = None
        self.names: dict[int, str] = {}  # of the wrapped model's tensors
        self.reducing: list[str] = []
        watched: dict[Any, Callable[[Variables], OnExit | None]] = {
            nn.DataParallel.forward: self._data_parallel,
            parallel_apply: self._replicas,
            comm.broadcast_coalesced: self._broadcast,
            comm.reduce_add_coalesced: self._reduce,
            Broadcast.forward: self._name_future_gradients,
            Broadcast.backward: self._recall_gradient_names,
            BaseProcess.run: self._worker,
            dist.init_process_group: lambda variables: collectives.watch(emit) if in_child else None,
            **LoaderWatcher(emit).watched,
        }
        # By identity: every call is looked up here, and hashing a code object is slow.
        self.watched = {id(inspect.unwrap(f).__code__): on_call for f, on_call in watched.items()}

    def trace(self, frame: FrameType, event: str, _: Any) -> Any:
        on_call = self.watched.get(id(frame.f_code))
        on_exit = on_call(frame.f_locals) if on_call else None
        if on_exit is None:
            return None
        frame.f_trace_lines = False
        error = None

        def until_exit(frame: FrameType, event: str, details: Any) -> Any:
            nonlocal error
            if event == "exception" and details[0] is not StopIteration:
                error = _summary(details[0], str(details[1]))
            elif event == "return":
                on_exit(frame.f_locals, error)
            return until_exit

        return until_exit

    def _data_parallel(self, variables: Variables) -> OnExit:
        wrapper, model = variables["self"], variables["self"].module
        self.names = {
            id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())
        }
        inputs = [describe(value) for value in (*variables["inputs"], *variables["kwargs"].values())]
        device = str(getattr(wrapper, "src_device_obj", "cpu"))
        call = self.call = ParallelCall(type(model).__name__, device, inputs, snapshot(model))

        def on_exit(_: Variables, error: str | None) -> None:
            call.after, call.error, self.call = snapshot(model), error, None
            self.emit(call)

        return on_exit

    def _replicas(self, variables: Variables) -> OnExit | None:
        if self.call is None:
            return None
        modules = variables["modules"]
        replicas = self.call.replicas = [
            Replica(f"cuda:{gpu}", [describe(value) for value in (*args, *kwargs.values())], snapshot(module))
            for module, args, kwargs, gpu in zip(
                modules, variables["inputs"], variables["kwargs_tup"], variables["devices"]
            )
        ]

        def on_exit(variables: Variables, _: str | None) -> None:
            for index, (replica, module) in enumerate(zip(replicas, modules)):
                replica.after = snapshot(module)
                result = variables.get("results", {}).get(index)
                if isinstance(result, ExceptionWrapper):
                    replica.error = result.exc_type.__name__

        return on_exit

    def _name(self, tensor: Tensor) -> str:
        return self.names.get(id(tensor), "tensor")

    def _transfer(self, kind: str, devices: list[str], cargo: list[Cargo]) -> OnExit:
        return lambda _, error: self.emit(Transfer(kind, devices, cargo, error))

    def _broadcast(self, variables: Variables) -> OnExit:
        cargo = [Cargo(self._name(tensor), dtype_name(tensor.dtype)) for tensor in variables["tensors"]]
        return self._transfer("broadcast", [f"cuda:{gpu}" for gpu in variables["devices"]], cargo)

    def _name_future_gradients(self, variables: Variables) -> None:
        variables["ctx"].pitfalls_names = [self._name(tensor) for tensor in variables["inputs"]]

    def _recall_gradient_names(self, variables: Variables) -> None:
        self.reducing = getattr(variables["ctx"], "pitfalls_names", [])

    def _reduce(self, variables: Variables) -> OnExit:
        by_device = variables["inputs"]
        names, self.reducing = self.reducing or ["tensor"] * len(by_device[0]), []
        cargo = [
            Cargo(name, dtype_name(parts[0].dtype), not any(part.any() for part in parts))
            for name, parts in zip(names, zip(*by_device))
        ]
        return self._transfer("reduce", [str(tensors[0].device) for tensors in by_device], cargo)

    def _worker(self, variables: Variables) -> OnExit | None:
        process = variables["self"]
        values = [inner for value in process._args for inner in (value if type(value) is tuple else [value])]
        model = next((value for value in values if isinstance(value, nn.Module)), None)
        if model is None:
            return None
        worker = Worker(process.name, [name for name, _ in model.named_parameters()], sharing(model))

        def on_exit(_: Variables, error: str | None) -> None:
            worker.end, worker.error = sharing(model), error
            self.emit(worker)

        return on_exit


def _summary(kind: type, message: str) -> str:
    return f"{kind.__name__}: {message.partition(chr(10))[0]}"
