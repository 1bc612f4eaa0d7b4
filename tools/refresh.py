"""Executes notebooks and stores their outputs: `python -m tools.refresh [ID or PATH ...]`."""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbval.kernel import CURRENT_ENV_KERNEL_NAME, NbvalKernelspecManager

from tools import kernels, notebooks, outputs

# Tracebacks as a terminal shows them, which is how the reader met the error.
_KERNEL_OPTIONS = [
    "--InteractiveShell.xmode=Plain",
    "--InteractiveShell.colors=nocolor",
    "--HistoryManager.enabled=False",
    "--log-level=ERROR",
]
_METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python", "pygments_lexer": "ipython3"},
}


class RefreshError(Exception):
    pass


def _shortened(value: Any) -> Any:
    if isinstance(value, str):
        return outputs.apply(outputs.SHORTENINGS, value)
    if isinstance(value, list):
        return [_shortened(item) for item in value]
    if isinstance(value, dict):
        return {key: item if key == "image/png" else _shortened(item) for key, item in value.items()}
    return value


def _pictures(notebook: Any) -> list[dict[str, str]]:
    cells = notebooks.code_cells(notebook)
    return [output.data for cell in cells for output in cell.outputs if "image/png" in output.get("data", {})]


def executed(path: Path) -> Any:
    notebook = notebooks.read(path)
    # Fonts render differently from machine to machine. A drawing that has not changed keeps its pixels.
    old_pixels = {data["text/plain"]: data["image/png"] for data in _pictures(notebook)}
    manager = AsyncKernelManager(
        kernel_name=CURRENT_ENV_KERNEL_NAME,
        kernel_spec_manager=NbvalKernelspecManager(),
        **kernels.over_unix_sockets(),
    )
    client = NotebookClient(
        notebook,
        manager,
        timeout=notebooks.CELL_SECONDS,
        record_timing=False,
        coalesce_streams=True,
        shutdown_kernel="immediate",  # as nbval does: unloading torch takes a second or two
        extra_arguments=_KERNEL_OPTIONS,
        on_cell_executed=lambda **_: print(".", end="", flush=True),
    )
    try:
        client.execute(cwd=str(path.parent), cleanup_kc=True)
    except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
        raise RefreshError(str(error)) from None

    for number, cell in enumerate(notebooks.code_cells(notebook), 1):
        if notebooks.RAISES in notebooks.tags(cell) and notebooks.error_of(cell.outputs) is None:
            raise RefreshError(f"Code cell {number} is tagged {notebooks.RAISES}, but did not raise.")
        cell.outputs = nbformat.from_dict(_shortened(cell.outputs))
    for data in _pictures(notebook):
        data["image/png"] = old_pixels.get(data["text/plain"], data["image/png"])
    notebook.metadata = nbformat.from_dict(_METADATA)
    return notebook


def refresh(path: Path) -> bool:
    """True if the file changed. A failure leaves it as it was."""
    text = nbformat.writes(executed(path)) + "\n"
    if text == path.read_text(encoding="utf-8"):
        return False
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, "draft")
        draft.write_text(text, encoding="utf-8", newline="\n")
        draft.replace(path)
    return True


def main(names: list[str]) -> int:
    by_id = {path.stem: path for path in notebooks.paths()}
    paths = [by_id.get(name, Path(name)) for name in names] or list(by_id.values())
    if missing := [path for path in paths if not path.is_file()]:
        print(
            f"There is no chapter or notebook {str(missing[0])!r}. Chapters: {', '.join(by_id)}",
            file=sys.stderr,
        )
        return 2
    os.environ.setdefault("PITFALLS_GPUS", "virtual")
    failures, seconds = 0, []
    for position, path in enumerate(paths, 1):
        print(f"[{position}/{len(paths)}] {path.stem} ", end="", flush=True)
        began = time.monotonic()
        try:
            changed = refresh(path)
            seconds.append(time.monotonic() - began)
            print(" updated" if changed else " unchanged", f"({seconds[-1]:.1f} s)")
        except RefreshError as error:
            print(f" FAILED, and left as it was\n{error}")
            failures += 1
    if len(seconds) > 1:
        print(f"Median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
