"""Opens the notebooks in JupyterLab, on a table of contents: `python -m tools.lab [JupyterLab's options]`.

JupyterLab cannot show the book's pages as they are written, with Sphinx's directives in them. So it is given
a folder with plain Markdown copies of those. The notebooks are copies too, as JupyterLab saves what it opens.
"""

import hashlib
import json
import os
import posixpath
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nbformat
import yaml

from pitfalls.catalogue import chapters
from tools import ROOT, copies, links, notebooks

FOLDER = ROOT / "build/lab"

_OPENING = """\
# PyTorch Parallel Pitfalls

Open a chapter, and choose *Run > Run All Cells*. Some cells are meant to fail. To look up an error, run
`pitfalls explain train.log` in a terminal. These files are copies, in `build/lab`.
A notebook that you edit is kept.
"""
_ONLY_ON_THE_SITE = "*This part is only on the site, which `make book` builds.*"
_SETTINGS = {"@jupyterlab/docmanager-extension:plugin": {"defaultViewers": {"markdown": "Markdown Preview"}}}
_DIRECTIVE = re.compile(r"(?ms)^```\{([\w-]+)\} *([^\n]*)\n(.*?)^```$")


def _entry(entry: dict[str, Any], depth: int = 0) -> list[str]:
    name = entry["file"]
    if name.startswith("notebooks/"):
        title, target = chapters()[posixpath.basename(name)].title, f"{name}.ipynb"
    else:
        title = (ROOT / f"{name}.md").read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        target = f"{name}.md"
    below = [line for section in entry.get("sections", []) for line in _entry(section, depth + 1)]
    line = f"[{title}](/{target})"
    return [f"{'  ' * depth}- {f'**{line}**' if below else line}", *below]


def _contents() -> str:
    lines = [_OPENING]
    for part in yaml.safe_load((ROOT / "_toc.yml").read_text(encoding="utf-8"))["parts"]:
        lines += [
            f"## {part['caption']}",
            "",
            *(line for each in part["chapters"] for line in _entry(each)),
            "",
        ]
    return "\n".join(lines)


def _generators() -> dict[str, Callable[..., str]]:
    """The site's directives that make Markdown, and are quick."""
    sys.path.append(str(ROOT / "book/_ext"))
    import book_catalogue
    import book_reference
    import book_status
    import book_versions

    modules = (book_catalogue, book_reference, book_status, book_versions)
    return {name: generator for module in modules for name, generator in module.DIRECTIVES.items()}


def _plain(page: Path, generators: dict[str, Callable[..., str]]) -> str:
    def expand(directive: re.Match[str]) -> str:
        name, argument, body = directive.groups()
        if name in generators:
            return generators[name](*argument.split())
        if name == "figure":
            return f"![]({argument})"
        if name == "literalinclude":
            return f"```python\n{(page.parent / argument).read_text(encoding='utf-8')}```"
        if name == "glossary":
            terms = re.sub(r"(?m)^(\S.*)", r"**\1**:", re.sub(r"(?m)^:.*\n", "", body))
            return re.sub(r"(?m)^ +", "", terms)
        return _ONLY_ON_THE_SITE

    text = _DIRECTIVE.sub(expand, page.read_text(encoding="utf-8"))
    text = re.sub(r"\{term\}`([^`<]+?)(?: <[^`]+>)?`", r"*\1*", text)
    text = re.sub(r"(?m)^\(([\w-]+)\)=$", lambda target: copies.anchor(target[1]) + "\n", text)
    (text,) = copies.with_anchors([re.sub(r"(?m)^(:::.*|:class:.*)\n?", "", text)])
    return _relinked(text, page)


def _relinked(markdown: str, path: Path) -> str:
    """Links to sections, in the form that JupyterLab follows.

    It looks for a bare `#the-fix` in every open tab. In a notebook that it is still drawing, it finds no
    anchor, but only its own id for a heading, and that only if a URL need not escape it.
    """

    def relink(link: re.Match[str]) -> str:
        file, place = link[1] or path.name, link[2]
        if file.endswith(".ipynb"):
            headings = copies.headings(links.prose_of(os.path.normpath(path.parent / file)))
            title = next((text for slug, text, _ in headings if slug == place), "")
            if title.isascii() and re.fullmatch(r'[^"<>]+', title):
                return f"](<{file}#heading={title.replace(' ', '-')}>)"
        return f"]({file}#{place})"

    return re.sub(r"\]\(([\w./-]*)#([\w-]+)\)", relink, markdown)


def _digest(notebook: Any) -> str:
    return hashlib.sha256(json.dumps([cell.source for cell in notebook.cells]).encode()).hexdigest()


def _copy_notebook(source: Path, target: Path) -> None:
    """Running or saving a copy is no edit: only its cells' text counts."""
    notebook = copies.readable(notebooks.read(source))
    for cell in notebooks.markdown_cells(notebook):
        cell.source = _relinked(cell.source, source)
    notebook.metadata["copied_cells"] = _digest(notebook)
    if target.exists():
        try:
            old = notebooks.read_plainly(target)
            copied, is_edited = old.metadata["copied_cells"], _digest(old) != old.metadata["copied_cells"]
        except (ValueError, KeyError):  # not a file of ours
            copied, is_edited = None, True
        if is_edited:
            if copied != notebook.metadata["copied_cells"]:
                print(f"Kept your edits in {target}. Delete it to get the book's newer version.")
            return
    target.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(notebook, target)


def prepare(folder: Path) -> None:
    """Only what this function makes is replaced, so a file that the reader saved beside it is kept."""
    generators = _generators()
    pages = {path.relative_to(ROOT): path for path in (ROOT / "book").rglob("*.md")}
    texts = {name: _plain(path, generators) for name, path in pages.items() if name != Path("book/index.md")}
    texts[Path("Contents.md")] = texts[Path("book/index.md")] = _contents()
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        relative = text.replace("](/", "](" + "../" * (len(name.parts) - 1))
        (folder / name).write_text(relative, encoding="utf-8")
    if (folder / "notebooks").is_symlink():  # or the copies would overwrite the sources
        (folder / "notebooks").unlink()
    for path in notebooks.paths():
        _copy_notebook(path, folder / path.relative_to(ROOT))
    for shared in ("book/_static", "book/examples"):
        (folder / shared).unlink(missing_ok=True)
        (folder / shared).symlink_to(ROOT / shared)
    (folder / ".settings").mkdir(exist_ok=True)
    (folder / ".settings/overrides.json").write_text(json.dumps(_SETTINGS))


def command(folder: Path) -> list[str]:
    return [
        *(sys.executable, "-m", "jupyterlab"),
        f"--ServerApp.root_dir={folder}",
        f"--LabApp.app_settings_dir={folder / '.settings'}",
        "--LabApp.default_url=/lab/tree/Contents.md",
        "--allow-root",  # most GPU containers have no other user
    ]


if __name__ == "__main__":
    prepare(FOLDER)
    # As if the environment were activated, so that a terminal finds `pitfalls`.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    os.execv(sys.executable, [*command(FOLDER), *sys.argv[1:]])
