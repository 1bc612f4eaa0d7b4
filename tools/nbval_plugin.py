"""Makes plain `pytest --nbval notebooks` strict, and adds tests to each notebook.

The first applies `notebook_rules`. After the cells come the answers to the exercise, with the solution last,
and the pastes of "In short": see `tools.readers`.
"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import nbformat
import pytest
from nbval.plugin import IPyNbCell, IPyNbFile

from pitfalls.catalogue import chapters
from pitfalls.exercises import RIGHT
from tools import kernels, notebook_rules, notebooks, outputs, verification
from tools.readers import items, rules, trials
from tools.recorder import Recorder

_REAL_GPUS = pytest.StashKey[int]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("nbval")
    group.addoption(
        "--any-wording",
        action="store_true",
        help="for other torch versions: check assertions and catalogue entries, not the text of outputs",
    )
    group.addoption("--write-record", metavar="FOLDER", type=Path, help="write a verification record there")


def pytest_configure(config: pytest.Config) -> None:
    option = config.option
    if option.nbval_lax:
        raise pytest.UsageError(
            "--nbval-lax compares no outputs, so it would pass a wrong book. Use --nbval."
        )
    if option.nbval and getattr(option, "dist", "no") not in ("no", "loadscope", "loadfile"):
        raise pytest.UsageError("A notebook's cells must run in one process. Add --dist loadscope.")
    option.nbval_current_env = option.nbval_kernel_name is None
    option.nbval_cell_timeout = min(option.nbval_cell_timeout, notebooks.CELL_SECONDS)
    if option.nbval:
        # Real GPUs only when asked for, so that a record always says what it ran on.
        os.environ.setdefault("PITFALLS_GPUS", "virtual")
        os.environ.pop("NCCL_DEBUG", None)  # some machines set it, and NCCL would print into the outputs
    if os.environ.get("PITFALLS_GPUS") == "real":
        config.stash[_REAL_GPUS] = len(verification.describe_torch(True)["real_gpus"])
    if (count := config.stash.get(_REAL_GPUS, 2)) < 2:
        raise pytest.UsageError(
            f"Running the book on real GPUs needs at least two, and torch sees {count}. It never falls "
            "back to virtual ones. With one GPU, try `make test-one-gpu`; with none, `make test`."
        )
    if option.write_record and not hasattr(config, "workerinput"):  # once, not in each parallel worker
        config.pluginmanager.register(Recorder(option.write_record, not option.any_wording))


@pytest.hookimpl(wrapper=True)
def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> Any:
    collectors = yield
    return [
        Notebook.from_parent(parent, path=file_path) if isinstance(collector, IPyNbFile) else collector
        for collector in collectors
    ]


class Notebook(IPyNbFile):
    def setup(self) -> None:
        is_plain = self.config.option.nbval_current_env and os.environ["PITFALLS_GPUS"] == "virtual"
        with (
            kernels.nbval_over_unix_sockets(),
            kernels.forked() if is_plain and sys.platform == "linux" else nullcontext(),
        ):
            super().setup()

    def collect(self) -> Iterator[pytest.Item]:
        self.sanitize_patterns.update(outputs.SANITISERS)
        cells = list(super().collect())
        code = "\n".join(cell.source for cell in notebooks.code_cells(self.nb))
        needed = max(map(int, re.findall(r"\buse_gpus\((\d+)\)", code)), default=0)
        if needed > self.config.stash.get(_REAL_GPUS, needed):  # it is then left out of the record too
            pytest.skip(f"{self.path.stem} needs {needed} GPUs")
        yield Rules.from_parent(self, name="rules")
        for cell in cells:
            kind = AnyWordingCell if self.config.option.any_wording else IPyNbCell
            yield kind.from_parent(
                self, name=cell.name, cell_num=cell.cell_num, cell=cell.cell, options=cell.options
            )
        to_try = trials.trials_of(self.path)
        yield from items.answers(self, to_try)
        if notebooks.code_cells(self.nb, "exercise"):
            options = {"skip": False, "check": True, "check_exception": False}
            yield Solution.from_parent(self, name="solution", cell_num=len(cells), cell=None, options=options)
        yield from items.pastes(self, to_try)


class Rules(pytest.Item):
    def runtest(self) -> None:
        notebook, chapter = notebooks.read(self.path), chapters().get(self.path.stem)
        problems = list(notebook_rules.problems(notebook, chapter))
        if chapter and self.path.parent.name == chapter.part:
            problems += rules.problems(notebook, trials.trials_of(self.path), bool(chapter.kinds))
        if problems:
            pytest.fail("\n".join(problems), pytrace=False)


class AnyWordingCell(IPyNbCell):
    def compare_outputs(self, test: list[Any], ref: list[Any], skip_compare: Any = None) -> bool:
        error, expected = notebooks.error_of(test), notebooks.error_of(ref)
        self.comparison_traceback = [f"Expected: {expected}", f"Got: {notebooks.printed(test)}{error}"]
        return outputs.agree_in_any_wording(test, ref, chapters().get(self.path.stem))


class Solution(IPyNbCell):
    def runtest(self) -> None:
        (check,) = notebooks.code_cells(self.parent.nb, "check")
        source = notebooks.solved_exercise(self.parent.nb)
        if "exercise" not in notebooks.tags(check):
            self.cell = nbformat.v4.new_code_cell(source)  # never run, so nbval compares nothing
            super().runtest()
            source = check.source
        self.cell = nbformat.v4.new_code_cell(source, execution_count=1)
        super().runtest()

    def compare_outputs(self, test: list[Any], ref: list[Any], skip_compare: Any = None) -> bool:
        self.comparison_traceback = ["The check rejects the solution:", notebooks.printed(test)]
        return RIGHT in notebooks.printed(test)
