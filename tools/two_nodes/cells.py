"""Runs one notebook in this process, with the ranks of its fixed cells on two nodes.

`python -m tools.two_nodes.cells NOTEBOOK` prints its result, and exits with status 1 if a fixed cell fails.
"""

import sys
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from pitfalls.jobs import forkserver, machines
from tools import notebooks
from tools.cell_runner import execute, report
from tools.two_nodes.layout import node_count, without_hidden_gpus


def _run_spread(source: str, name: str, namespace: dict[str, Any]) -> tuple[list[Any], int]:
    """The cell's outputs, and how many of its jobs ran on several nodes."""
    counts = []

    def count(world_size: int, wanted: int) -> int:
        counts.append(node_count(world_size, wanted))
        return counts[-1]

    with mock.patch.object(machines, "count", count):
        outputs = execute(without_hidden_gpus(source), name, namespace)
    return outputs, sum(nodes > 1 for nodes in counts)


def main(path: Path) -> int:
    forkserver.context()  # its import of torch overlaps with ours
    module = sys.modules["__main__"] = ModuleType("__main__")  # `launch` sends by value what it defines
    cells = notebooks.code_cells(notebooks.read_plainly(path))
    while cells and "fixed" not in notebooks.tags(cells[-1]):
        cells.pop()
    jobs, failures = 0, []
    for number, cell in enumerate(cells, 1):
        name = f"cell {number}"
        if "fixed" in notebooks.tags(cell):
            outputs, spread = _run_spread(cell.source, name, vars(module))
            jobs += spread
            if notebooks.error_of(outputs):
                failures.append(f"Code {name}:\n{report(outputs)}")
        else:
            execute(cell.source, name, vars(module))  # only for the names and files that it leaves
    print("\n".join(failures) or f"jobs on two nodes: {jobs}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
