"""Reading a chapter: its cells, their tags, and the solution to its exercise."""

import json
import re
from pathlib import Path
from typing import Any

from tools import ROOT

RAISES = "raises-exception"
CELL_SECONDS = 90  # far below nbval's 2000, so that a real hang fails soon


def paths() -> list[Path]:
    return sorted((ROOT / "notebooks").glob("*/*.ipynb"))


def read(path: Path) -> Any:
    import nbformat

    return nbformat.read(path, as_version=4)


class _Node(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        return self[name]


def read_plainly(path: Path) -> Any:
    """As `read`, for a machine without Jupyter's packages. It cannot be written back."""

    def node(fields: dict[str, Any]) -> _Node:
        texts = {name: "".join(fields[name]) for name in ("source", "text", "text/plain") if name in fields}
        return _Node(fields | texts)

    return json.loads(path.read_text(encoding="utf-8"), object_hook=node)


def tags(cell: Any) -> list[str]:
    return cell.metadata.get("tags", [])


def code_cells(notebook: Any, tag: str | None = None) -> list[Any]:
    return [cell for cell in notebook.cells if cell.cell_type == "code" and tag in (None, *tags(cell))]


def markdown_cells(notebook: Any) -> list[Any]:
    return [cell for cell in notebook.cells if cell.cell_type == "markdown"]


def prose(notebook: Any) -> str:
    return "\n".join(cell.source for cell in markdown_cells(notebook))


def starts_ranks(sources: list[str]) -> bool:
    return any(re.search(r"\blaunch\(|\bnproc\b", source) for source in sources)


def error_of(outputs: list[Any]) -> str | None:
    errors = [
        f"{output['ename']}: {output['evalue']}" for output in outputs if output["output_type"] == "error"
    ]
    return errors[0] if errors else None


def printed(outputs: list[Any]) -> str:
    return "".join(output["text"] for output in outputs if output["output_type"] == "stream")


def solved_exercise(notebook: Any) -> str:
    """The exercise cell with the diff from the Solution dropdown applied. A line "@@" separates hunks."""
    (exercise,) = code_cells(notebook, "exercise")
    diff = re.search(r"<summary>Solution</summary>.*?```diff\n(.*?)\n```", prose(notebook), re.DOTALL)
    if diff is None:
        raise ValueError("there is no Solution dropdown with a diff in it")
    source = f"\n{exercise.source}\n"
    for hunk in re.split(r"(?m)^@@\n", diff[1]):
        lines = hunk.splitlines()
        old, new = ("".join(f"\n{line[1:]}" for line in lines if line[:1] != other) + "\n" for other in "+-")
        if source.count(old) != 1:
            raise ValueError(f"this part of the solution does not match the exercise exactly once:\n{hunk}")
        source = source.replace(old, new)
    return source.strip("\n")
