"""Stepping through a figure's frames in the built book, in Chromium."""

import io
import re

import pytest
from PIL import Image, ImageStat

from pitfalls.figures.steps import _MARGIN, _WIDTH
from pitfalls.figures.text import FONT
from tests.quick import only_first
from tests.site.accessibility import assert_accessible
from tools import ROOT, notebooks

RING, FSDP = "notebooks/foundations/inside-all-reduce", "notebooks/foundations/inside-fsdp"
PHONE = {"width": 390, "height": 800}


def stored_frames(chapter):
    """Their descriptions, from the text that nbval compares."""
    cells = notebooks.code_cells(notebooks.read_plainly(ROOT / f"{chapter}.ipynb"))
    texts = [
        "".join(output["data"]["text/plain"]) for cell in cells for output in cell.outputs if "data" in output
    ]
    (text,) = [text for text in texts if text.startswith("Figure: Frame 1 of")]
    return re.split(r" Frame \d+ of \d+\. | \[drawing", text)[1:-1]


def open_figure(page, site, chapter):
    page.goto((site / f"{chapter}.html").as_uri())
    return page.get_by_role("group", name="A figure to step through")


def shown(figure):
    return [image.get_attribute("alt") for image in figure.locator("img:visible").all()]


@pytest.mark.parametrize("chapter", only_first([RING, FSDP]))
def test_next_shows_each_frame_of_the_run_in_turn_and_nothing_moves(page, site, chapter):
    page.set_viewport_size(PHONE)
    figure, frames = open_figure(page, site, chapter), stored_frames(chapter)
    pictures, sizes = set(), set()
    for number, text in enumerate(frames, 1):
        assert shown(figure) == [text]
        assert figure.get_by_role("status").text_content() == f"Frame {number} of {len(frames)}. {text}"
        assert figure.locator("img:visible").evaluate("image => image.naturalWidth") > 0
        pictures.add(figure.locator("img:visible").get_attribute("src"))
        sizes.add(round(figure.bounding_box()["height"]))
        figure.get_by_role("button", name="Next").click(force=number == len(frames))
    assert len(pictures) == len(frames) > 5 and len(sizes) == 1 and shown(figure) == frames[-1:]
    figure.get_by_role("button", name="Back").click()
    assert shown(figure) == [frames[-2]]


def test_the_keyboard_steps_and_stays_on_the_page(page, site):
    figure, frames = open_figure(page, site, RING), stored_frames(RING)
    figure.get_by_role("button", name="Back").focus()
    keys = [("ArrowLeft", 0), ("ArrowRight", 1), ("End", -1), ("ArrowRight", -1), ("Enter", -2), ("Home", 0)]
    keys += [("Tab", 0), ("ArrowRight", 1), ("ArrowUp", 2), ("Tab", 2), ("Space", 3)]  # the slider, then Next
    for key, index in keys:
        page.keyboard.press(key)
        assert shown(figure) == [frames[index]], key
    assert page.url.endswith(f"{RING}.html")


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("chapter", [RING, FSDP])
def test_a_frame_can_be_read_on_a_phone(page, site, chapter, scheme):
    page.set_viewport_size(PHONE)
    page.emulate_media(color_scheme=scheme)
    figure = open_figure(page, site, chapter)
    box = figure.locator("img:visible").bounding_box()
    assert 0 <= box["x"] < box["x"] + box["width"] <= PHONE["width"]
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert FONT / 72 * box["width"] / (_WIDTH + 2 * _MARGIN) >= 11  # the text's size in pixels

    pixels = Image.open(io.BytesIO(figure.locator("img:visible").screenshot())).convert("L")
    assert (ImageStat.Stat(pixels).median[0] < 60) == (scheme == "dark")
    assert pixels.getextrema()[1] - pixels.getextrema()[0] > 150
    assert_accessible(page, ".steps")


def test_paper_and_a_browser_without_scripts_get_every_frame(browser, page, site):
    figure = open_figure(page, site, RING)
    page.emulate_media(media="print")
    assert shown(figure) == stored_frames(RING)
    with browser.new_context(java_script_enabled=False) as context:
        plain = context.new_page()
        plain.goto((site / f"{RING}.html").as_uri())
        assert shown(plain.locator(".steps")) == stored_frames(RING)
