"""Turns virtual GPUs on and off."""

import importlib
import os
import warnings
from collections.abc import Iterator
from contextlib import _GeneratorContextManager, contextmanager
from types import ModuleType
from typing import Any

import torch

from pitfalls import startup
from pitfalls.virtual.generators import default_generators
from pitfalls.virtual.machine import machine
from pitfalls.virtual.patches import MissingHook, Patches, survey

TESTED_TORCH = ("2.11", "2.13", "2.14")

# Each has `install(patches)`. The modes come last, once everything that they call is in place.
_PARTS = (
    "runtime",
    "legacy",
    "storage",
    "comm",
    "nccl",
    "process_group",
    "autograd",
    "autocast",
    "unsupported",
    "modes",
)

_patches = Patches()


def activate(count: int, *, obey_visibility: bool = False) -> None:
    """Installs `count` virtual GPUs, in place of any that there were."""
    deactivate()
    if ".".join(torch.__version__.split(".")[:2]) not in TESTED_TORCH:
        warnings.warn(
            f"Virtual GPUs are tested on torch {', '.join(TESTED_TORCH)}, not on {torch.__version__}.",
            stacklevel=3,
        )
    try:
        _install(count, obey_visibility)
    except BaseException as error:
        deactivate()
        if isinstance(error, (AttributeError, ImportError)):
            raise MissingHook(f"a private hook ({error})") from error
        raise


def _parts() -> list[ModuleType]:
    return [importlib.import_module(f"pitfalls.virtual.{name}") for name in _PARTS]


def _replacements() -> list[tuple[Any, Any]]:
    return [pair for part in _parts() for pair in getattr(part, "REPLACEMENTS", ())]


def prepare_for_forks() -> None:
    """Does once, in the forkserver, what each rank's `activate` would repeat."""
    survey(original for original, _ in _replacements())


def _install(count: int, obey_visibility: bool) -> None:
    replacements = _replacements()
    changes = startup.passing_on(startup.VIRTUAL_GPUS, str(count))
    if not obey_visibility and "CUDA_VISIBLE_DEVICES" in os.environ:
        changes[startup.IGNORED_VISIBILITY] = os.environ["CUDA_VISIBLE_DEVICES"]  # it is about the real GPUs
    _patches.enter_context(startup.environment(changes))
    machine.reset(count)
    _patches.callback(machine.reset, 0)
    _patches.replace_everywhere(replacements)
    for part in _parts():
        part.install(_patches)


def deactivate() -> None:
    _patches.close()


def start_in_child(count: str) -> None:
    if not machine.installed:
        activate(int(count), obey_visibility=True)


def virtual_gpus(n: int = 2) -> "_GeneratorContextManager[None]":
    """`n` virtual GPUs for a `with` block or a decorated function. Afterwards torch is as it was."""
    startup.check_count("the number of GPUs", n)
    return _virtual_gpus(n)


@contextmanager
def _virtual_gpus(count: int) -> Iterator[None]:
    before = machine.installed
    # This builds tables of torch's functions, which outlast the block. They must be the real ones.
    importlib.import_module("torch._dynamo")
    activate(count)
    try:
        yield
    finally:
        deactivate()
        if before:
            activate(before)


@contextmanager
def borrowed(count: int) -> Iterator[None]:
    """At least `count` of the GPUs that are on. Restarting would reseed them and forget their peaks."""
    torch.cuda.init()  # a seed that is waiting for this must reach the reader's generators
    with Patches() as patches:
        patches.replace(machine, "installed", max(machine.installed, count))
        patches.replace(machine, "started_with", list(range(machine.installed)))
        patches.replace(torch.cuda, "default_generators", default_generators(machine.installed))
        patches.replace(torch.cuda, "_cached_device_count", None)
        for memory in machine.memory:
            patches.callback(setattr, memory, "peak", memory.peak)
        yield
