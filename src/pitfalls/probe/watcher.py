"""What to note when `DataParallel`, a worker process or a rank calls one of PyTorch's functions."""

from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch._utils import ExceptionWrapper
from torch.nn.parallel import comm, gather, parallel_apply
from torch.nn.parallel._functions import Broadcast
from torch.optim import Optimizer

from pitfalls.probe import collectives
from pitfalls.probe.loaders import LoaderWatcher
from pitfalls.probe.records import Cargo, ParallelCall, Replica, Transfer, Worker
from pitfalls.probe.snapshots import describe, dtype_name, outputs, sharing, snapshot
from pitfalls.probe.tracing import OnCall, OnExit, Variables


class Watcher:
    def __init__(self, emit: Callable[[Any], None], in_child: bool) -> None:
        self.emit = emit
        self.call: ParallelCall | None = None
        self.names: dict[int, str] = {}  # of the wrapped model's tensors
        self.reducing: list[str] = []
        self.watched: dict[Any, OnCall] = {
            nn.DataParallel.forward: self._data_parallel,
            parallel_apply: self._replicas,
            gather: self._gather,
            comm.broadcast_coalesced: self._broadcast,
            comm.reduce_add_coalesced: self._reduce,
            Broadcast.forward: self._name_future_gradients,
            Broadcast.backward: self._recall_gradient_names,
            BaseProcess.run: self._worker,
            dist.init_process_group: lambda variables: collectives.watch(emit) if in_child else None,
            **LoaderWatcher(emit).watched,
        }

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

    def _gather(self, variables: Variables) -> OnExit | None:
        if (call := self.call) is None:
            return None
        call.dim = variables["dim"]
        for replica, output in zip(call.replicas, variables["outputs"]):
            replica.outputs = outputs(output)
        return lambda variables, error: None if error else call.outputs.update(outputs(variables["res"]))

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
        optimizer = next((value for value in values if isinstance(value, Optimizer)), None)
        if model is None and optimizer is None:
            return None
        names = ["weights"] if model is None else [name for name, _ in model.named_parameters()]
        worker = Worker(process.name, names, sharing(model, optimizer))

        def on_exit(_: Variables, error: str | None) -> None:
            worker.end, worker.error = sharing(model, optimizer), error
            self.emit(worker)

        return on_exit
