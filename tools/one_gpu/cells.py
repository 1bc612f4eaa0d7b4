"""Runs one notebook's cells in this process, without Jupyter: `python -m tools.one_gpu.cells NOTEBOOK`.

It writes what it finds to `result.json` in the current folder, after each cell. With `--start-cuda`
after the notebook, the real GPU has been used before the first cell.
"""

import importlib.util
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import pitfalls
from pitfalls.catalogue import chapters
from pitfalls.child.config import Config
from pitfalls.exercises import RIGHT
from pitfalls.jobs import forkserver
from tools import notebooks, outputs
from tools.cell_runner import execute, report
from tools.one_gpu import selection
from tools.one_gpu.plugin import note


def _shown(cell_outputs: list[Any]) -> str:
    """Without what differs between any two runs, or between `repr` and IPython's layout."""
    values = [output["data"]["text/plain"] for output in cell_outputs if "data" in output]
    text = "\n".join([notebooks.printed(cell_outputs), *values, notebooks.error_of(cell_outputs) or ""])
    text = outputs.apply({r"<cell [\w ]+>": "<cell>", r"(?m)^Using \d+ \w+ GPU.*$": ""}, text)
    return " ".join(outputs.apply(outputs.SANITISERS, text).split())


def _findings(path: Path, namespace: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Its kind, the cell, and the text. The first failure ends it, as later cells build on earlier ones."""
    notebook = notebooks.read_plainly(path)
    for number, cell in enumerate(notebooks.code_cells(notebook), 1):
        yield "unfinished", (name := f"cell {number}"), ""
        if Config.of().plugin and selection.is_skipped(cell):
            note(f"{name} was skipped, as it asks for virtual GPUs on any machine")
            continue
        got = execute(cell.source, name, namespace)
        if not outputs.agree_in_any_wording(got, cell.outputs, chapters().get(path.stem)):
            expected = notebooks.error_of(cell.outputs) or "no error"
            yield "failure", name, f"Expected {expected[:300]}\n{report(got)}"
            return
        if _shown(got) != _shown(cell.outputs):
            yield "other_text", name, _shown(got)[:1000]
    for check in notebooks.code_cells(notebook, "check"):
        yield "unfinished", "solution", ""
        got = execute(notebooks.solved_exercise(notebook), "cell solution", namespace)
        if "exercise" not in notebooks.tags(check) and not notebooks.error_of(got):
            got = execute(check.source, "cell check", namespace)
        if RIGHT not in notebooks.printed(got):
            yield "failure", "solution", report(got)


def _start_cuda() -> None:
    import torch

    torch.ones(1, device="cuda").item()


def main(path: Path, result: Path, starts_cuda: bool) -> None:
    if starts_cuda:
        _start_cuda()
    forkserver.context()  # its import of torch overlaps with ours
    if importlib.util.find_spec("matplotlib") is None:
        vars(pitfalls)["draw"] = lambda *args, **kwargs: note("nothing was drawn, as matplotlib is missing")
    # `launch` sends by value what `__main__` defines.
    module = sys.modules["__main__"] = ModuleType("__main__")
    found: dict[str, dict[str, str]] = {"failure": {}, "other_text": {}}
    for kind, cell, text in _findings(path, vars(module)):
        found[kind] = {cell: text} if kind == "unfinished" else found[kind] | {cell: text}
        result.write_text(json.dumps(found), "utf-8")
    result.write_text(json.dumps(found | {"unfinished": {}}), "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path("result.json").resolve(), "--start-cuda" in sys.argv)
