"""Runs each fixed cell with its ranks spread over two nodes, where RANK and LOCAL_RANK differ."""

import argparse
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools import child_environment, notebooks

_SECONDS = 600  # for one chapter


def _has_ranks_and_fixes(path: Path) -> bool:
    notebook = notebooks.read_plainly(path)
    code = [cell.source for cell in notebooks.code_cells(notebook)]
    return bool(notebooks.code_cells(notebook, "fixed") and notebooks.starts_ranks(code))


def _passes(path: Path) -> bool:
    command = [sys.executable, "-m", "tools.two_nodes.cells", str(path.resolve())]
    with tempfile.TemporaryDirectory(prefix="pitfalls-chapter-") as folder:
        try:
            result = subprocess.run(
                command,
                cwd=folder,
                env=child_environment(PITFALLS_GPUS="virtual"),
                capture_output=True,
                text=True,
                timeout=_SECONDS,
            )
        except subprocess.TimeoutExpired:
            result = subprocess.CompletedProcess(command, 1, f"It took over {_SECONDS} s.", "")
    ending = (
        f"FAILED\n{result.stdout}{result.stderr}"
        if result.returncode
        else f"passed ({result.stdout.strip()})"
    )
    print(f"{path.stem}: {ending}\n", end="", flush=True)
    return result.returncode == 0


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m tools.two_nodes", description=__doc__)
    parser.add_argument("chapters", nargs="*", metavar="ID", help="chapters or paths; all, if none is given")
    parser.add_argument("--jobs", type=int, default=1, help="chapters at a time (%(default)s)")
    options = parser.parse_args(arguments)
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    by_id = {path.stem: path for path in notebooks.paths()}
    named = [by_id.get(name, Path(name)) for name in options.chapters]
    if missing := [path for path in named if path.suffix != ".ipynb" or not path.is_file()]:
        parser.error(f"there is no chapter or notebook {str(missing[0])!r}")
    paths = list(filter(_has_ranks_and_fixes, named or by_id.values()))
    if not paths:
        parser.error("none of those has both ranks and a fixed cell")

    pool = ThreadPoolExecutor(options.jobs)
    try:
        failed = [path.stem for path, passed in zip(paths, pool.map(_passes, paths)) if not passed]
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C, start no more
    print(f"{len(paths) - len(failed)} of {len(paths)} chapters passed on two nodes.")
    if failed:
        print(f"Failed: {' '.join(failed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
