"""`make lab` opens on a table of contents, and its links lead to pages that can be read."""

import json
import os
import re
import secrets
import subprocess
from pathlib import Path

import nbformat
import pytest

from tests.processes import eventually
from tools import ROOT, colab, lab, notebooks

pytestmark = pytest.mark.site

expect = pytest.importorskip("playwright.sync_api").expect

KERNEL = {"name": "python3", "display_name": "Python 3"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    lab.prepare(folder)
    (folder / "mine.ipynb").touch()
    lab.prepare(folder)
    return folder


def test_pages_are_plain_markdown_and_the_readers_files_are_kept(folder):
    for path in folder.glob("book/**/*.md"):
        assert not re.search(r"```\{|:::|\{term\}", path.read_text()), path
    assert "launch(" in (folder / "book/library.md").read_text() and (folder / "mine.ipynb").exists()


def test_every_link_leads_to_a_file_and_the_contents_have_every_chapter(folder):
    texts = {path: path.read_text() for path in [folder / "Contents.md", *folder.glob("book/**/*.md")]}
    for path in folder.glob("notebooks/*/*.ipynb"):
        cells = notebooks.read_plainly(path).cells
        texts[path] = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
        assert f"({path.relative_to(folder)})" in texts[folder / "Contents.md"]
    # As a browser does, and not through the symbolic link.
    targets = {
        os.path.normpath(path.parent / link)
        for path, text in texts.items()
        for link in re.findall(r"\]\(<?([\w./-]+\.\w+)[#)]", text)
    }
    assert len(targets) > len(notebooks.paths()) and not [each for each in targets if not Path(each).exists()]


def test_every_link_to_a_section_has_its_anchor(folder):
    texts = {path: path.read_text() for path in folder.glob("book/**/*.md")}
    texts |= {
        path: notebooks.prose(notebooks.read_plainly(path)) for path in folder.glob("notebooks/*/*.ipynb")
    }
    links = [
        (Path(os.path.normpath(path.parent / file)), anchor)
        for path, text in texts.items()
        for file, anchor in re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", text)
    ]
    # The start page's filters are only on the site. Here that page is the table of contents.
    lost = [
        (path, name) for path, name in links if path.name != "index.md" and f'id="{name}"' not in texts[path]
    ]
    assert links and lost == []
    headings = [
        (Path(os.path.normpath(path.parent / file)), id_)
        for path, text in texts.items()
        for file, id_ in re.findall(r"\]\(<([\w./-]*)#heading=(.*?)>\)", text)
    ]
    assert len(headings) > 50
    for path, id_ in headings:
        assert f"#-{id_}\n" in texts[path].replace("`", "").replace(" ", "-") + "\n", (path, id_)


def test_a_copy_is_renewed_unless_its_cells_were_edited(tmp_path, capsys):
    source, copy = tmp_path / "chapter.ipynb", tmp_path / "lab/chapter.ipynb"

    def publish(text):
        nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(text)]), source)
        lab._copy_notebook(source, copy)
        return notebooks.read(copy).cells[0].source

    def save(**fields):
        notebook = notebooks.read(copy)
        notebook.cells[0].update(fields)
        nbformat.write(notebook, copy)

    assert publish("first") == "first"
    save(execution_count=1)
    assert publish("second") == "second"
    save(source="my answer")
    assert publish("second") == "my answer" and capsys.readouterr().out == ""
    assert publish("third") == "my answer" and "Kept your edits" in capsys.readouterr().out


def test_a_link_to_the_notebooks_is_replaced_and_not_written_through(tmp_path):
    (tmp_path / "sources").mkdir()
    (tmp_path / "notebooks").symlink_to(tmp_path / "sources")
    lab.prepare(tmp_path)
    assert not list((tmp_path / "sources").iterdir()) and list(tmp_path.glob("notebooks/*/*.ipynb"))


@pytest.fixture(scope="module")
def address(folder, tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("jupyter")
    token, homes = secrets.token_hex(), ("CONFIG", "DATA", "RUNTIME")
    environment = os.environ | {f"JUPYTER_{name}_DIR": str(tmp_path) for name in homes}
    options = ["--no-browser", "--ip=127.0.0.1", "--port=0", "--LabApp.news_url=None"]
    options += [
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with subprocess.Popen(
        [*lab.command(folder), *options], env=environment | {"JUPYTER_TOKEN": token}
    ) as server:
        try:
            # That file is written after the JSON.
            assert eventually(lambda: any(tmp_path.glob("jpserver-*-open.html")) or server.poll() is not None)
            assert server.poll() is None
            yield f"{json.loads(next(tmp_path.glob('jpserver-*.json')).read_text())['url']}?token={token}"
        finally:
            server.terminate()


@pytest.fixture
def window(browser):
    with browser.new_page() as page:
        page.set_default_timeout(120_000)
        yield page


def open_file(window, address, name):
    window.goto(address.replace("?", f"lab/tree/{name}?reset&"))
    window.locator(".jp-Notebook:visible h1").first.wait_for()


def follow(window, link, heading):
    window.locator(".jp-Notebook:visible").get_by_role("link", name=link, exact=True).click()
    target = window.locator(":is(h2, h3):visible", has_text=re.compile(f"^{heading}¶"))
    expect(target).to_be_in_viewport(timeout=60_000)


@pytest.mark.slow
def test_a_reader_goes_from_the_contents_to_a_chapter_and_on_to_the_reference(window, address, folder):
    name = "notebooks/ddp/unused-parameters.ipynb"
    tracked = (ROOT / name).read_bytes()
    window.goto(address)
    window.get_by_role("link", name="Expected to have finished reduction").click()
    expect(window.locator(".jp-CodeCell").first.locator(".jp-InputPlaceholder")).to_contain_text(
        "Setup: imports", timeout=120_000
    )
    window.locator(".jp-StatusBar-TextItem", has_text="Idle").wait_for()  # the kernel has added its version
    with window.expect_response(lambda reply: reply.request.method == "PUT" and name in reply.url):
        window.keyboard.press("Control+s")
    assert "version" in notebooks.read(folder / name).metadata.language_info
    assert (ROOT / name).read_bytes() == tracked
    window.locator(".jp-Notebook a", has_text="launch").first.dispatch_event("click")
    window.locator(".jp-MarkdownViewer:visible h1", has_text="The library").wait_for()


def made_up(links):
    filler = [nbformat.v4.new_markdown_cell("Text.\n\n" * 20) for _ in range(8)]
    cells = [
        nbformat.v4.new_markdown_cell(f"# Made up\n\n{links}"),
        nbformat.v4.new_code_cell("pass"),
        *filler,
    ]
    cells.append(nbformat.v4.new_markdown_cell("## Why `no_sync`, and when?\n\nText."))
    return nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": KERNEL})


@pytest.mark.slow
def test_links_lead_to_sections_here_in_another_chapter_and_in_a_page(window, address, folder, tmp_path):
    for name in ("notebooks/ddp", "book"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(ROOT / name)
    links = "[here](#why-no_sync-and-when) [chapter](../ddp/mean-of-means.ipynb#try-it)"
    source = tmp_path / (name := "notebooks/part/made-up.ipynb")
    source.parent.mkdir()
    nbformat.write(made_up(f"{links} [page](../../book/running.md#versions)"), source)
    lab._copy_notebook(source, folder / name)
    try:
        open_file(window, address, name)
        for link, heading in [
            ("chapter", "Try it"),
            ("page", "Versions"),
            ("here", "Why no_sync, and when."),
        ]:
            window.get_by_role("tab", name="made-up.ipynb").click()
            follow(window, link, heading)
    finally:
        (folder / name).unlink()


@pytest.mark.slow
def test_a_download_folds_its_first_cell_and_its_links_lead_somewhere(window, address, folder):
    notebook = made_up("[here](#why-no_sync-and-when) [page](../../book/running.md)")
    copy = colab.standalone(notebook, "notebooks/part/made-up", colab.setup_cell(None), None)
    nbformat.write(copy, folder / "saved.ipynb")
    open_file(window, address, "saved.ipynb")
    window.locator("h3", has_text="Run the book").wait_for(state="attached")  # the last cell is drawn
    assert window.locator(".jp-CodeCell").first.bounding_box()["height"] < 80
    follow(window, "here", "Why no_sync, and when.")
    follow(window, "page", "Run the book")
