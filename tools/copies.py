"""What a chapter needs in a notebook front end, and its source leaves out: anchors, folds and versions."""

import ast
import copy
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from tools import libraries, notebooks, proofs

FOLDED = {"cellView": "form", "jupyter": {"source_hidden": True}}  # for Colab, and for JupyterLab

_MOST_NAMES = 5
_HEADING_OR_CODE = re.compile(r"(?m)^(`{3,})(?s:.*?)^\1$|^#{1,3} (?P<title>.+)$")


def setup_label(source: str) -> str:
    """Names what later cells may use, functions and classes first. Some cells only make their output."""
    if source.startswith("%%run_script"):
        return "Setup: the script behind this output"
    statements = proofs.parse(source).body
    has_imports = any(isinstance(each, ast.Import | ast.ImportFrom) for each in statements)
    names = [each.name for each in statements if isinstance(each, ast.FunctionDef | ast.ClassDef)]
    calls = {proofs.called(node) for each in statements for node in ast.walk(each)}
    if calls & {"draw", "print"} and not (names or has_imports):
        return f"Setup: the code behind this {'figure' if 'draw' in calls else 'output'}"
    names += [
        node.id
        for each in statements
        if isinstance(each, ast.Assign)
        for target in each.targets
        for node in ast.walk(target)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    ]
    names = [f"`{name}`" for name in dict.fromkeys(names) if not name.startswith("_")]
    contents = ["imports"] if has_imports else []
    if names:
        contents.append(f"defines {', '.join(names[:_MOST_NAMES])}{', …' if names[_MOST_NAMES:] else ''}")
    return f"Setup: {'; '.join(contents)}" if contents else "Setup code"


def headings(markdown: str) -> Iterator[tuple[str, str, int]]:
    """Each heading's anchor as the book's links spell it, its text, and where its line starts."""
    seen = Counter[str]()
    for match in _HEADING_OR_CODE.finditer(markdown):
        if match["title"]:
            text = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", match["title"]).replace("`", "")
            slug = re.sub(r"[^\w-]", "", text.lower().replace(" ", "-"))
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug, text, match.start()
            seen[slug] += 1


def anchor(name: str) -> str:
    return f'<a id="{name}" name="{name}"></a>'


def with_anchors(texts: list[str]) -> list[str]:
    """For the pieces of one page. Front ends differ in a heading's id: Jupyter's keeps its case."""
    whole = "\n\0\n".join(texts)
    for slug, _, start in reversed(list(headings(whole))):
        if whole.startswith("##", start):
            whole = f"{whole[:start]}{anchor(slug)}\n\n{whole[start:]}"
    return whole.split("\n\0\n")


def readable(notebook: Any) -> Any:
    notebook = copy.deepcopy(notebook)
    prose = notebooks.markdown_cells(notebook)
    heading, versions = libraries.spoken_of(notebook)
    if versions:
        line = re.compile(rf"(?m)^## {re.escape(heading)}$" if heading else r"\A# .*")
        note = f"[Versions](../../book/running.md#versions): {', '.join(versions)}."
        cell = next(cell for cell in prose if line.search(cell.source))
        cell.source = line.sub(lambda match: f"{match[0]}\n\n{note}\n", cell.source, count=1)
    for cell, text in zip(prose, with_anchors([cell.source for cell in prose])):
        cell.source = text
    for cell in notebooks.code_cells(notebook, "setup"):
        cell.metadata.update(copy.deepcopy(FOLDED))
        if not cell.source.startswith("%%") and notebooks.RAISES not in notebooks.tags(cell):
            # A folded cell shows its first line. That of a cell magic has to stay first.
            cell.source = f"# @title {setup_label(cell.source).replace('`', '')}\n{cell.source}"
    return notebook
