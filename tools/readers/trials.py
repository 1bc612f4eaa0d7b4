"""What to try with a chapter, and the programs that this makes."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tools import ROOT, notebooks, proofs
from tools.readers import blocks

FOLDER = ROOT / "tests/chapters"


def broken_program(notebook: Any) -> list[Any]:
    """The code cells up to the first broken one. If none is broken, only the cell of imports."""
    code = notebooks.code_cells(notebook)
    return code[: code.index((notebooks.code_cells(notebook, "broken") or code)[0]) + 1]


def edited(cells: list[str], edits: list[list[str]]) -> list[str]:
    for old, new in edits:
        if (count := sum(cell.count(old) for cell in cells)) != 1:
            raise ValueError(f"the program has this text {count} times, and not once:\n{old}")
        cells = [cell.replace(old, new) for cell in cells]
    return cells


@dataclass(frozen=True)
class Put:
    """Where a part of "In short" goes. A diff needs no place, unless it only adds lines."""

    part: str = "1"  # see `blocks.paragraphs_in`
    replace: str = ""  # whole lines of the program, as are `before` and `after`
    before: str = ""
    after: str = ""
    # For a shell block: the broken command. The program finds that, or the block, in the variable `COMMAND`.
    command: str | None = None

    def into(self, cells: list[str], notebook: Any) -> list[str]:
        block = blocks.select(blocks.blocks_of(notebook), self.part)
        if self.command is not None:
            return [*cells, f"COMMAND = {block.text!r}"]
        for how in ("replace", "before", "after"):
            if anchor := getattr(self, how):
                return blocks.put(cells, block.copied, anchor, how)
        if block.language != "diff":
            raise ValueError(f"say where part {self.part} goes")
        return blocks.apply_diff(cells, block.text)


@dataclass(frozen=True)
class Paste:
    """One way to use "In short". The proof must fail without it, and pass with it."""

    proof: str  # code that runs after the program, and asserts that it is cured
    put: list[Put] = field(default_factory=lambda: [Put()])
    # The broken program: the cell of imports, then these cells, each named by text that only it has.
    # By default, every cell up to the first broken one. They lose their closing assertions.
    cells: list[str] | None = None
    program: str = ""  # more of it, for a use that no cell shows
    prepare: list[list[str]] = field(default_factory=list)  # [old, new]: edits made in every run
    one_node: str = ""  # why the cured program is not also run on two nodes
    no_fault: str = ""  # for a foundation: why there is no broken program for the block to cure

    def _program(self, notebook: Any) -> list[str]:
        code = notebooks.code_cells(notebook)
        if self.cells is None:
            chosen = broken_program(notebook)
        else:
            chosen = [code[0]]
            for text in self.cells:
                if len(found := [cell for cell in code if text in cell.source]) != 1:
                    raise ValueError(f"{len(found)} cells have this text, and not one: {text}")
                chosen += found
        if not self.no_fault and any("fixed" in notebooks.tags(cell) for cell in chosen):
            raise ValueError("a fixed cell cannot be part of the broken program")
        return edited([*map(_without_proof, chosen), self.program], self.prepare)

    def broken(self, notebook: Any) -> list[str]:
        commands = [f"COMMAND = {put.command!r}" for put in self.put if put.command is not None]
        first, *rest = self._program(notebook)
        return [first, *commands, *rest, self.proof]

    def cured(self, notebook: Any) -> list[str]:
        cells = self._program(notebook)
        count = len(cells)
        for put in self.put:
            cells = put.into(cells, notebook)
        return [cells[0], *cells[count:], *cells[1:count], self.proof]


def _without_proof(cell: Any) -> str:
    """A broken cell's proof asserts the wrong result. An assertion that raises is the failure itself."""
    start = proofs.start(cell.source, notebooks.error_of(cell.outputs) or "")
    return "\n".join(cell.source.split("\n")[:start])


@dataclass(frozen=True)
class Answer:
    """The exercise's solution, changed."""

    name: str
    edits: list[list[str]]  # [old, new]


@dataclass(frozen=True)
class Trials:
    paste: list[Paste] = field(default_factory=list)
    wrong: list[Answer] = field(default_factory=list)  # likely answers that the check must reject
    right: list[Answer] = field(default_factory=list)  # other good answers, which it must accept


def trials_of(notebook_path: Path) -> Trials:
    path = FOLDER / notebook_path.parent.name / f"{notebook_path.stem}.toml"
    fields = tomllib.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    for paste in fields.get("paste", []):
        if "put" in paste:
            paste["put"] = [Put(**each) for each in paste["put"]]
    kinds = {"paste": Paste, "wrong": Answer, "right": Answer}
    return Trials(**{key: [kinds[key](**each) for each in entries] for key, entries in fields.items()})
