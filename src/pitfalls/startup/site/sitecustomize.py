"""Python imports this at start-up when its folder is on PYTHONPATH. See `pitfalls.startup`."""

import importlib.machinery
import importlib.util
import os
import sys

from _pitfalls_imports import AfterImport


def run_shadowed_sitecustomize() -> None:
    others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


AfterImport("torch", lambda: importlib.import_module("pitfalls.startup").run_hooks())
if folder := os.environ.get("_PITFALLS_OUTPUT_FOLDER"):
    importlib.import_module("pitfalls.startup.capture").install(folder)
if os.environ.get("_PITFALLS_HINT"):
    importlib.import_module("pitfalls.startup.hint").install()
run_shadowed_sitecustomize()
