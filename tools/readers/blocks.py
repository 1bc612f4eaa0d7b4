"""The code blocks of a chapter's "In short", and how one is pasted into a program."""

import re
import textwrap
from dataclasses import dataclass
from typing import Any

from tools import notebooks


@dataclass(frozen=True)
class Block:
    language: str  # python, diff or bash
    text: str

    @property
    def paragraphs(self) -> list[str]:
        """A blank line inside a function or a loop does not end one."""
        return re.split(r"(?<=\n)\n+(?=\S)" if self.language != "diff" else r"(?<=\n)\n+", self.text + "\n")

    @property
    def copied(self) -> str:
        """What the site's copy button gives."""
        if self.language != "diff":
            return self.text
        return "\n".join(line[1:] for line in self.text.splitlines() if not line.startswith("-"))


def blocks_of(notebook: Any) -> list[Block]:
    found = re.findall(r"(?ms)^ *```(\w*)\n(.*?)\n *```$", notebook.cells[0].source)
    return [Block(language, text) for language, text in found if language != "text"]


def paragraphs_in(blocks: list[Block], part: str) -> list[tuple[int, int]]:
    """Indices of block and paragraph. "2" is the second block, and "2.1" or "2.1-3" are its paragraphs."""
    match = re.fullmatch(r"([1-9]\d*)(?:\.([1-9]\d*)(?:-(\d+))?)?", part)
    if not match or int(match[1]) > len(blocks):
        raise ValueError(f'"In short" has no part {part!r}')
    index = int(match[1]) - 1
    count = len(blocks[index].paragraphs)
    first, last = int(match[2] or 1), int(match[3] or match[2] or count)
    if not first <= last <= count:
        raise ValueError(f'"In short" has no part {part!r}: that block has {count} paragraphs')
    return [(index, number) for number in range(first - 1, last)]


def select(blocks: list[Block], part: str) -> Block:
    chosen = paragraphs_in(blocks, part)
    text = "\n".join(blocks[index].paragraphs[number] for index, number in chosen)
    return Block(blocks[chosen[0][0]].language, text.rstrip("\n"))


def in_short(chapter_id: str, part: str = "1") -> str:
    """The code that a reader copies, for tests that combine the fixes of several chapters."""
    (path,) = (path for path in notebooks.paths() if path.stem == chapter_id)
    return textwrap.dedent(select(blocks_of(notebooks.read_plainly(path)), part).copied)


def _code(line: str) -> str:
    return re.sub(r"(^|\s)#\s.*", "", line).strip()


def _indentation(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def find(cells: list[str], wanted: str) -> tuple[int, int, int]:
    """The cell, first line and end of the one place that has these lines, whatever their indentation.

    Comments and blank lines do not count either.
    """
    needle, places = [code for line in wanted.splitlines() if (code := _code(line))], []
    for index, cell in enumerate(cells):
        lines = [(number, code) for number, line in enumerate(cell.split("\n")) if (code := _code(line))]
        for start in range(len(lines) - len(needle) + 1 if needle else 0):
            window = lines[start : start + len(needle)]
            if [code for _, code in window] == needle:
                places.append((index, window[0][0], window[-1][0] + 1))
    if len(places) != 1:
        raise ValueError(f"the program has these lines {len(places)} times, and not once:\n{wanted}")
    return places[0]


def put(cells: list[str], code: str, anchor: str, how: str = "replace") -> list[str]:
    """Pastes `code` in place of the lines `anchor`, or "before" or "after" them, indented as their first."""
    index, start, end = find(cells, anchor)
    lines = cells[index].split("\n")
    where = {"replace": slice(start, end), "before": slice(start, start), "after": slice(end, end)}[how]
    lines[where] = textwrap.indent(textwrap.dedent(code), _indentation(lines[start])).split("\n")
    return [*cells[:index], "\n".join(lines), *cells[index + 1 :]]


def apply_diff(cells: list[str], diff: str) -> list[str]:
    """Blank lines and `...` separate the hunks. Each finds its place by its old lines."""
    for hunk in re.split(r"(?m)^(?: *\.\.\. *(?:#.*)?| *)\n", diff + "\n"):
        lines = hunk.splitlines()
        if not any(line[0] in "+-" for line in lines):
            continue
        old = [line[1:] for line in lines if line[0] != "+" and _code(line[1:])]
        if not old:
            raise ValueError(f"this hunk has no old line, so say where it goes:\n{hunk}")
        index, start, end = find(cells, "\n".join(old))
        program = cells[index].split("\n")
        shift = len(_indentation(program[start])) - len(_indentation(old[0]))
        new = [line[1:] for line in lines if line[0] != "-"]
        program[start:end] = [" " * shift + line if shift >= 0 else line[-shift:] for line in new]
        cells = [*cells[:index], "\n".join(program), *cells[index + 1 :]]
    return cells
