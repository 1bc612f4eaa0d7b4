"""The start page: one chapter in brief, and the list of chapters that can be filtered."""

import html
import re
import sys
from pathlib import Path
from typing import Any

from book_catalogue import in_book_order, link
from book_tables import add_directive
from docutils import nodes
from sphinx.application import Sphinx

sys.path.append(str(Path(__file__).parents[2]))

from pitfalls.catalogue import TOOLS, Chapter, chapters
from tools import ROOT, notebooks

# Each kind of symptom, with its label and the anchor that chooses it.
_SYMPTOMS = {
    "error": ("It raises an error", "it-raises-an-error"),
    "hang": ("It hangs", "it-hangs"),
    "silent": ("The numbers are wrong", "the-numbers-are-wrong"),
    "memory": ("It runs out of memory", "it-runs-out-of-memory"),
    "slow": ("It is slow", "it-is-slow"),
}


def _choices(name: str, legend: str, choices: list[tuple[str, str, str]]) -> str:
    """Each choice is a value, a label and an id."""
    buttons = "".join(
        f"<label{f' id={id_!r}' if id_ else ''}>"
        f'<input type="radio" name="{name}" value="{value}"{"" if value else " checked"}>{label}</label>'
        for value, label, id_ in [("", "Any", ""), *choices]
    )
    return f"<fieldset><legend>{legend}</legend>{buttons}</fieldset>"


def _item(chapter: Chapter) -> str:
    data = {"symptoms": chapter.kinds, "affects": chapter.affects, "handled": chapter.handled_by}
    attributes = " ".join(f'data-{name}="{"|".join(values)}"' for name, values in data.items())
    return f"<li {attributes}>\n\n{link(chapter)}\n\n{chapter.symptom or chapter.summary}\n\n</li>"


def _part_heading(part: str) -> str:
    page = ROOT / f"book/parts/{part}.md"
    title = page.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
    return f"[{'Foundations' if part == 'foundations' else title}](/book/parts/{part}.md)"


def _chapter_list() -> str:
    listed = in_book_order()
    blocks = [
        '<form id="chapter-filter" class="pst-js-only">'
        + _choices("symptom", "Symptom", [(kind, *words) for kind, words in _SYMPTOMS.items()])
        + _choices("tool", "Tool", [(tool, tool, "") for tool in TOOLS])
        + '<p role="status"></p></form><div id="chapter-results"></div>'
    ]
    for part in dict.fromkeys(chapter.part for chapter in listed):
        items = [_item(chapter) for chapter in listed if chapter.part == part]
        opening = f'<div class="part" id="{part}"><div role="heading" aria-level="3">'
        blocks += [opening, _part_heading(part), "</div><ul>", *items, "</ul></div>"]
    return ":::{container} chapter-list\n\n" + "\n\n".join(blocks) + "\n\n:::"


def _tour(id_: str) -> str:
    """A chapter's first failure, figure, fix and proof, as its notebook stores them."""
    chapter = chapters()[id_]
    notebook = notebooks.read_plainly(ROOT / f"{chapter.page}.ipynb")
    code = notebooks.code_cells(notebook)
    start = code.index(notebooks.code_cells(notebook, "broken")[0])
    failure = next(filter(None, (notebooks.printed(cell.outputs) for cell in code[start:])))
    proof = notebooks.printed(notebooks.code_cells(notebook, "fixed")[0].outputs)
    bundles = (output.get("data", {}) for cell in code[start:] for output in cell.outputs)
    figure = next(bundle for bundle in bundles if "image/png" in bundle)
    source = f"data:image/png;base64,{''.join(figure['image/png']).strip()}"
    alt = html.escape(re.sub(r" \[drawing \w+\]$", "", figure["text/plain"]))
    (fix,) = re.findall(r"(?s)```\w+\n.*?\n```", notebook.cells[0].source)
    steps = [
        ("broken", "1. See it fail", f"{chapter.symptom}\n\n<pre>{html.escape(failure)}</pre>"),
        ("why", "2. See why, drawn from the run", f'<img class="run-figure" src="{source}" alt="{alt}">'),
        ("fix", "3. Paste the fix", fix),
        ("fixed", "4. Check it against one device", f"<pre>{html.escape(proof)}</pre>"),
    ]
    panels = (f'<div class="tour-{name}"><p>{label}</p>\n\n{body}\n\n</div>' for name, label, body in steps)
    return ":::{container} tour\n\n" + "\n\n".join(panels) + "\n\n:::"


def _declare_anchors(app: Sphinx, doctree: nodes.document) -> None:
    """Other pages link to a symptom as they would to a heading."""
    if app.env.docname == app.config.root_doc:
        slugs = app.env.metadata[app.env.docname].setdefault("myst_slugs", {})
        slugs.update({id_: (0, id_, label) for label, id_ in _SYMPTOMS.values()})


def _add_files(app: Sphinx, page: str, *_: object) -> None:
    if page == app.config.root_doc:
        app.add_css_file("start.css")
        app.add_js_file("start.js", loading_method="defer")


def setup(app: Sphinx) -> dict[str, Any]:
    add_directive(app, "chapter-list", _chapter_list)
    add_directive(app, "tour", _tour)
    app.connect("doctree-read", _declare_anchors)
    app.connect("html-page-context", _add_files)
    return {"parallel_read_safe": True}
