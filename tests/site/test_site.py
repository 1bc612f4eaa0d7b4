"""The built book, in Chromium."""

import functools
import html.parser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import pitfalls
from pitfalls.catalogue import chapters
from tests.quick import only_first
from tests.site.accessibility import COLOURS, assert_accessible
from tools import ROOT, verification

CHAPTER = "notebooks/data-parallel/stranded-tensor.html"
SAMPLE = ["book/index.html", "book/find.html", CHAPTER, "book/virtual-gpus.html", "book/glossary.html"]
SAMPLE += ["search.html?q=barrier", "book/index.html?tool=Lightning"]
SIMULATED = {
    *("captured-module", "cpu-tensor-on-nccl", "duplicate-gpu", "hooks-race", "stranded-tensor"),
    *("unconvertible-dtype", "ungatherable-output", "watchdog-timeout", "wrong-first-device", "wrong-split"),
}


class Links(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.links, self.loads, self.ids, self.images = [], [], set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.ids.add(attributes.get("id"))
        if tag == "img":
            self.images.append(attributes)
        if target := attributes.get("href") or attributes.get("src"):
            (self.links if tag == "a" else self.loads).append(target)


@pytest.fixture(scope="module")
def pages(site):
    return {path: Links(path) for path in site.rglob("*.html") if "_static" not in path.parts}


def test_internal_links_lead_somewhere(pages):
    broken, resolve = [], functools.cache(lambda folder, name: (folder / unquote(name)).resolve())
    for path, page in pages.items():
        for link in map(urlsplit, page.links + page.loads):
            target = resolve(path.parent, link.path) if link.path else path
            if not link.scheme and (
                not target.exists() or (link.fragment and link.fragment not in pages[target].ids)
            ):
                broken.append((path.name, link.geturl()))
    assert len(pages) > len(chapters()) and broken == []


def test_no_page_names_another_hosts_script_or_this_machines_paths(pages):
    for path, page in pages.items():
        assert [target for target in page.loads if urlsplit(target).netloc] == []
        text = path.read_text()
        assert "\x1b" not in text, path  # a terminal's colours
        assert not any(
            trace in text for trace in (str(ROOT), str(Path.home()) + "/", "ipykernel_", "site-packages/")
        ), path


def test_figures_have_alt_text_from_their_run(pages, site):
    figures = [image for page in pages.values() for image in page.images]
    assert figures and all(len(image["alt"]) > 40 and "_images" not in image["alt"] for image in figures)
    assert "not moved to cuda:1" in pages[site / CHAPTER].images[0]["alt"]


@pytest.mark.parametrize("name", only_first(SAMPLE, 3))
def test_accessibility(page, site, name):
    context = None if name == CHAPTER else {"exclude": [[".bd-links"]]}  # every page has that menu
    page.goto(f"{site.as_uri()}/{name}")
    assert page.get_attribute("html", "data-theme") == "light"
    assert_accessible(page, context)
    page.add_style_tag(content="* { transition: none !important }")
    page.emulate_media(color_scheme="dark")
    page.wait_for_selector("html[data-theme=dark]")
    assert_accessible(page, context, COLOURS)


def test_a_chapter_loads_little_script_and_still_has_its_icons(page, site, pages):
    scripts = {urlsplit(each).path for each in pages[site / CHAPTER].loads if ".js" in each}
    assert 0 < sum(((site / CHAPTER).parent / each).stat().st_size for each in scripts) < 200_000
    page.goto((site / CHAPTER).as_uri())
    fonts = "async () => [...await document.fonts.ready].filter((each) => each.status === 'loaded').length"
    assert page.evaluate(fonts) and page.locator(".prev-next-area i").first.bounding_box()["width"] > 0


def test_the_menu_marks_and_unfolds_the_page_that_it_is_on(page, site):
    page.goto((site / CHAPTER).as_uri())
    menu = page.locator(".bd-links")
    assert menu.locator("a.current:visible").all_inner_texts() == [chapters()["stranded-tensor"].title]
    assert (menu.locator("li.current.active").count(), menu.locator("details[open]").count()) == (2, 1)


def test_broken_and_fixed_cells_differ_without_colour(page, site):
    page.goto((site / CHAPTER).as_uri())
    broken, fixed = (page.locator(f".cell.is-{tag}").first for tag in ("broken", "fixed"))
    assert [cell.locator(".cell-label").inner_text() for cell in (broken, fixed)] == ["✗ Broken", "✓ Fixed"]
    assert [cell.evaluate("e => getComputedStyle(e).borderLeftStyle") for cell in (broken, fixed)] == [
        "dashed",
        "solid",
    ]
    assert 'File "<cell>"' in broken.inner_text()  # printed angle brackets stay text


def test_chapters_mark_simulated_messages_until_they_are_confirmed(site):
    records = verification.load() + verification.load_one_gpu()
    on_hardware = {chapter for record in records if record.real_gpus for chapter in record.chapters}
    marked = {
        chapter.id
        for chapter in chapters().values()
        if "simulated-note" in (site / f"{chapter.page}.html").read_text()
    }
    assert marked | on_hardware >= SIMULATED
    assert not marked & {"lost-write", "hidden-attributes", "module-prefix", "spawn-pickling", "vector-loss"}


def test_a_chapter_offers_its_copy_and_says_where_it_ran(page, site):
    page.goto((site / CHAPTER).as_uri())
    assert page.get_by_role("link", name="Download for Colab").count() == 1
    assert page.get_by_role("link", name="Open in Colab").count() == 0  # the address is not known
    assert "GPUs" in page.inner_text(".chapter-note")


def test_the_reference_has_each_public_function_with_its_docstring(page, site):
    page.goto((site / "book/library.html").as_uri())
    text = " ".join(page.inner_text("article").split())
    for name in pitfalls.__all__:
        summary = getattr(pitfalls, name).__doc__.splitlines()[0]
        assert f"{name}(" in text and summary.replace("`", "") in text, name
    assert "--nodes N" in text
