"""Writes each chapter's stand-alone copy, and links to it from the chapter's page."""

import json
import sys
from pathlib import Path
from typing import Any

import nbformat
from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

sys.path.append(str(Path(__file__).parents[2]))

from pitfalls.catalogue import chapters
from tools import colab, notebooks
from tools.one_gpu import notebook as one_gpu

_ONE_GPU = "colab/one-gpu.ipynb"
_SHARED = "colab/shared.js"  # the setup cell, which is most of every chapter's copy


def _address(app: Sphinx) -> colab.Address | None:
    return colab.Address.of(app.config.book_repository) if app.config.book_repository else None


def _links(app: Sphinx, copy: str) -> nodes.paragraph:
    line, root = nodes.paragraph(classes=["chapter-actions"]), "../" * app.env.docname.count("/")
    parts = [f"{copy}.js"] if copy == _ONE_GPU else [f"{copy}.js", _SHARED]
    attributes = f'href="{root}{copy}" download data-parts="{" ".join(root + part for part in parts)}"'
    if address := _address(app):
        line += nodes.reference(text="Open in Colab", refuri=address.in_colab(copy))
    line += nodes.raw("", f"<a {attributes}>Download for Colab or Jupyter</a>", format="html")
    return line


class _OneGpuLinks(SphinxDirective):
    def run(self) -> list[nodes.Node]:
        return [_links(self.env.app, _ONE_GPU)]


def _add_links(app: Sphinx, doctree: nodes.document) -> None:
    chapter = chapters().get(Path(app.env.docname).name)
    if chapter is None or app.env.docname != chapter.page:
        return
    copy = f"colab/{chapter.part}/{chapter.id}.ipynb"
    next(doctree.findall(nodes.section)).insert(1, _links(app, copy))


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="\n")


def _write_part(path: Path, part: object) -> None:
    """For download.js. A script, because a page opened from file:// may not fetch JSON."""
    _write(path, f"document.currentScript.filePart = {json.dumps(part)};\n")


def _write_copies(app: Sphinx, error: Exception | None) -> None:
    if error is not None:
        return
    address, site = _address(app), Path(app.outdir)
    setup_cell, copies = colab.setup_cell(address), {_ONE_GPU: one_gpu.build()}
    for chapter in chapters().values():
        if chapter.page in app.env.found_docs:
            notebook = notebooks.read(Path(app.srcdir, f"{chapter.page}.ipynb"))
            copy = colab.standalone(notebook, chapter.page, setup_cell, address)
            copies[f"colab/{chapter.part}/{chapter.id}.ipynb"] = copy
    _write_part(site / _SHARED, setup_cell.splitlines(keepends=True))
    for name, copy in copies.items():
        _write(site / name, text := nbformat.writes(copy) + "\n")
        stored = json.loads(text)
        if name != _ONE_GPU:
            next(cell for cell in stored["cells"] if cell["id"] == "setup")["source"] = []
        _write_part(site / f"{name}.js", stored)


def setup(app: Sphinx) -> dict[str, Any]:
    app.add_config_value("book_repository", "", "env")
    app.add_directive("one-gpu-notebook", _OneGpuLinks)
    app.connect("doctree-read", _add_links, priority=600)  # after the status line, so that it lands above it
    app.connect("build-finished", _write_copies)
    return {"parallel_read_safe": True}
