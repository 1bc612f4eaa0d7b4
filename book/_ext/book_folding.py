"""Folds a cell's setup or proof away, and colours scripts. Only the page changes, never the notebook."""

import ast
import html
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from book_outputs import cells, tags
from docutils import nodes
from pygments.lexer import RegexLexer, bygroups, using
from pygments.lexers.python import PythonLexer
from pygments.token import Keyword, Text
from sphinx.application import Sphinx

sys.path.append(str(Path(__file__).parents[2]))

from tools import copies, proofs

_MAGIC = "%%run_script"


class _ScriptLexer(RegexLexer):
    name, flags = "run-script", re.DOTALL
    tokens: ClassVar = {"root": [(rf"({_MAGIC})([^\n]*)(.*)", bygroups(Keyword, Text, using(PythonLexer)))]}


@dataclass(frozen=True)
class Fold:
    shown: str
    folded: str
    label: str  # names are between backticks


def fold(source: str, cell_tags: list[str], error: str = "") -> Fold | None:
    """`error` is the cell's traceback. An assertion that fails is the cell's point, so it stays in sight."""
    lines, statements = source.split("\n"), proofs.parse(source).body
    if "setup" in cell_tags:
        return Fold("", source, copies.setup_label(source))
    if (start := proofs.start(source, error)) is None:
        return None
    proof = [node for each in statements if each.lineno > start for node in ast.walk(each)]
    count = sum(map(proofs.is_assertion, proof))
    label = f"Proof: {count} assertion{'' if count == 1 else 's'}" if count else "Proof"
    if lines[start].startswith("# Proof"):  # its first sentence, if that says more
        comment = re.match(r"(?:#.*\n)+", "\n".join([*lines[start:], ""]))
        sentence = re.split(
            r"\.(?:\s|$)", " ".join(re.sub("(?m)^#", "", comment[0] if comment else "").split())
        )[0]
        label = sentence if len(sentence.split()) > 1 else label
    return Fold("\n".join(lines[:start]).rstrip(), "\n".join(lines[start:]), label)


def _details(label: str, content: nodes.Node) -> list[nodes.Node]:
    summary = re.sub("`([^`]+)`", r"<code>\1</code>", html.escape(label))
    opening = f'<details class="fold"><summary>{summary}</summary>'
    return [nodes.raw("", opening, format="html"), content, nodes.raw("", "</details>", format="html")]


def _fold_cells(app: Sphinx, doctree: nodes.document) -> None:
    for cell in cells(doctree):
        block = next(cell.findall(nodes.literal_block))
        source = block.astext()
        if source.startswith(_MAGIC):
            block["language"] = _ScriptLexer.name
        errors = [
            each.astext() for each in cell.findall(nodes.literal_block) if "traceback" in each["classes"]
        ]
        if (parts := fold(source, tags(cell), "".join(errors))) is None:
            continue
        # Two blocks, so that each copy button copies what is beside it.
        shown = (
            [nodes.literal_block(parts.shown, parts.shown, language=block["language"])] if parts.shown else []
        )
        language = "python" if parts.shown else block["language"]
        folded = nodes.literal_block(parts.folded, parts.folded, language=language)
        block.parent.children = []
        block.parent.extend([*shown, *_details(parts.label, folded)])


def setup(app: Sphinx) -> dict[str, Any]:
    app.add_lexer(_ScriptLexer.name, _ScriptLexer)
    app.connect("doctree-read", _fold_cells, priority=400)  # before `book_outputs` rebuilds the tracebacks
    return {"parallel_read_safe": True}
