"""The libraries' versions, from requirements.txt: listed once, and named where a chapter speaks of them."""

import re
import sys
from pathlib import Path
from typing import Any

from book_tables import add_directive
from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

sys.path.append(str(Path(__file__).parents[2]))

from tools import ROOT, libraries, notebooks


def _versions() -> str:
    (torch,) = re.findall(r"(?m)^torch==(\S+)", (ROOT / "requirements.txt").read_text(encoding="utf-8"))
    return "\n".join(f"- {each}" for each in [f"PyTorch {torch}", *libraries.versions(libraries.pins())])


def _add_note(app: Sphinx, doctree: nodes.document) -> None:
    path = Path(app.env.doc2path(app.env.docname))
    if path.suffix != ".ipynb":
        return
    heading, versions = libraries.spoken_of(notebooks.read_plainly(path))
    if not versions:
        return
    target = {
        "refdomain": "std",
        "reftype": "ref",
        "reftarget": "library-versions",
        "refdoc": app.env.docname,
    }
    note = nodes.paragraph(classes=["chapter-note", "versions"])
    note += addnodes.pending_xref("", nodes.inline(text="Versions"), refexplicit=True, refwarn=True, **target)
    note += nodes.Text(f": {', '.join(versions)}.")
    sections = doctree.findall(nodes.section)
    title = heading.replace("`", "")
    next(each for each in sections if not title or each[0].astext() == title).insert(1, note)


DIRECTIVES = {"versions": _versions}


def setup(app: Sphinx) -> dict[str, Any]:
    add_directive(app, "versions", _versions)
    app.connect("doctree-read", _add_note, priority=450)  # before the status line, so that it lands under it
    return {"parallel_read_safe": True}
