"""Where a downloaded chapter's links lead: to the published site, or to summaries in its last cell."""

import functools
import posixpath
import re
from typing import Any

import nbformat
from docutils.nodes import make_id

from pitfalls.catalogue import chapters
from tools import ROOT, copies, notebooks

_LINK = re.compile(r"\]\(([\w./-]+\.(?:ipynb|md))(?:#([\w-]+))?\)")

_LAST_CELL = """\
## Pages that this chapter links to

This copy of the book is not published, so here is each page in brief, and its place on the book's site."""


@functools.cache
def prose_of(file: str) -> str:
    if file.endswith(".md"):
        return (ROOT / file).read_text(encoding="utf-8")
    return notebooks.prose(notebooks.read_plainly(ROOT / file))


def _on_site(file: str, slug: str) -> str:
    """The site has ids of its own: a link's `#torchcompile` is `#torch-compile` there."""
    ids = {name: make_id(text) for name, text, _ in reversed(list(copies.headings(prose_of(file))))}
    return f"{posixpath.splitext(file)[0]}.html{f'#{ids.get(slug, slug)}' if slug else ''}"


def _name(file: str) -> str:
    return "page-" + posixpath.splitext(file)[0].partition("/")[2].replace("/", "-")


def _summary(file: str) -> str:
    title, opening, *_ = re.split(r"\n\n+", prose_of(file))
    path = posixpath.splitext(file)[0]
    if (chapter := chapters().get(posixpath.basename(path))) and chapter.page == path:
        opening = chapter.summary or f"{chapter.symptom} {chapter.cause} **Fix:** {chapter.fix}"
    opening = re.sub(
        r"(?s)```.*|\{term\}| <[\w -]+>(?=`)", "", re.sub(r"\[([^\]]+)\]\([^)]+\)", r"\1", opening)
    )
    return f"{copies.anchor(_name(file))}\n\n##{title}\n\n{opening}\n\nWhole page: `{path}.html`"


def relink(notebook: Any, page: str, site: str | None) -> None:
    """Without a site, a link's title is its place there. download.js uses that, once the site is known."""
    files = {}

    def target(link: re.Match[str]) -> str:
        file = posixpath.normpath(posixpath.join(posixpath.dirname(page), link[1]))
        files[file] = place = _on_site(file, link[2] or "")
        return f"]({site}/{place})" if site else f'](#{_name(file)} "{place}")'

    for cell in notebooks.markdown_cells(notebook):
        cell.source = _LINK.sub(target, cell.source)
    if files and not site:
        text = "\n\n".join([_LAST_CELL, *map(_summary, files)])
        notebook.cells.append(nbformat.v4.new_markdown_cell(text, id="linked-pages"))
