"""The built book on small screens."""

import pytest

from tests.quick import in_shares

CHAPTER = "notebooks/data-parallel/stranded-tensor.html"
PHONE = {"width": 390, "height": 700}
LAPTOP = {"width": 1280, "height": 800}

PREPARE = """() => {
  for (const fold of document.querySelectorAll("article details")) fold.open = true;
  document.head.insertAdjacentHTML("beforeend", "<style>* { transition: none !important }</style>");
}"""

# Text in a figure is 9 points, and a figure's `width` counts 120 pixels to the inch.
MEASURE = """() => {
  const all = (selector) => [...document.querySelectorAll(selector)].filter((each) => each.checkVisibility());
  const lineHeight = (line) => parseFloat(getComputedStyle(line).lineHeight);
  const pixels = (image) => (9 / 72) * 120 * image.clientWidth / parseFloat(image.style.width);
  const isChopped = (text, { 0: name, index }) => {
    const range = new Range();
    range.setStart(text, index);
    range.setEnd(text, index + name.length);
    return new Set([...range.getClientRects()].filter((box) => box.width).map((box) => box.top)).size > 1;
  };
  // A word or a name, and in code or a link an id with its hyphens.
  const chopped = all("article :is(td, th), article :is(td, th) *").flatMap((element) =>
    [...element.childNodes].filter((node) => node.nodeType === Node.TEXT_NODE).flatMap((text) => {
      const isId = element.closest("a, code") && /^[\\w-]+$/.test(text.data);
      const names = [...text.data.matchAll(isId ? /.+/g : /\\w+/g)];
      return names.filter((name) => isChopped(text, name)).map(String);
    }),
  );
  const isOutside = (element) => {
    const { left, right } = element.getBoundingClientRect();
    return left < 0 || right > innerWidth || element.scrollWidth > element.clientWidth + 1;
  };
  return {
    width: innerWidth,
    "chopped in tables": chopped.join(),
    "previous or next off the screen": all(".prev-next-area :is(a, p)").filter(isOutside).length,
    "contents off the screen": innerWidth > 1200 && all(".toc-entry a").filter(isOutside).length,
    "too wide": document.documentElement.scrollWidth > innerWidth,
    "cut off": all("article pre:not(.keeps-lines)").filter((e) => e.scrollWidth > e.clientWidth + 1).length,
    "wrapped rows": all(".table-row").filter((row) => row.offsetHeight > 1.5 * lineHeight(row)).length,
    "small figures": all(".cell img.run-figure").filter((image) => !(pixels(image) >= 11)).length,
  };
}"""


@pytest.fixture
def phone(page):
    page.set_viewport_size(PHONE)
    return page


@pytest.fixture
def frame(page, tmp_path):
    """A screen that is never painted, at a third of the cost of a window."""
    (tmp_path / "screen.html").write_text('<iframe style="border: 0; visibility: hidden" hidden></iframe>')
    page.goto((tmp_path / "screen.html").as_uri())
    return page.frames[1]


def resize(frame, **properties):
    script = "(given) => Object.assign(document.querySelector('iframe'), given).offsetWidth"
    frame.page.evaluate(script, properties)


def load(frame, path):
    resize(frame, hidden=True)  # or it would be laid out several times as it loads
    frame.goto(path.as_uri())
    frame.evaluate(PREPARE)


def faults_at(frame, size):
    resize(frame, hidden=False, **size)
    found = frame.evaluate(MEASURE)
    assert found.pop("width") == size["width"]
    return {name: count for name, count in found.items() if count}


@pytest.mark.parametrize("share", in_shares(5))
def test_every_page_loads_cleanly_and_can_be_read_on_a_phone_and_a_laptop(frame, site, share):
    paths = [path for path in sorted(site.rglob("*.html")) if "_static" not in path.parts]
    paths.remove(site / "index.html")  # that one redirects
    faults = {}
    for path in paths[share]:
        load(frame, path)
        for size in (PHONE, LAPTOP):
            if found := faults_at(frame, size):
                faults[path.stem, size["width"]] = found
    assert not faults, "\n".join(map(str, faults.items()))


def test_the_measures_notice_what_the_books_styles_prevent(frame, site):
    load(frame, site / "notebooks/foundations/inside-fsdp.html")
    frame.evaluate("""() => {
      const name = "a_name_that_is_far_too_long_for_its_place_" + "x".repeat(200);
      const table = `<table><td><code>${name}</code></table>`;
      document.querySelector("article").insertAdjacentHTML("beforeend", table);
      for (const each of document.querySelectorAll(".toc-entry a, .prev-next-title")) each.textContent = name;
    }""")
    names = ["chopped in tables", "previous or next off the screen", "contents off the screen"]
    assert not faults_at(frame, LAPTOP).keys() & names
    frame.add_style_tag(content="a, p { overflow-wrap: normal !important } td code { word-break: break-all }")
    assert faults_at(frame, LAPTOP).keys() >= set(names)

    load(frame, site / "notebooks/foundations/inside-fsdp.html")
    assert not faults_at(frame, PHONE)
    styles = ".code-line { white-space: pre } .code-line.table-row { white-space: normal; width: 5ch }"
    frame.add_style_tag(content=f"{styles} img {{ max-width: 50% !important }} h1 {{ width: 500px }}")
    assert faults_at(frame, PHONE).keys() >= {"too wide", "cut off", "wrapped rows", "small figures"}


def test_the_menu_opens(phone, site):
    phone.goto((site / CHAPTER).as_uri())
    phone.locator("button.primary-toggle:visible").click()
    phone.get_by_role("dialog").get_by_role("link", name="Glossary").click()
    phone.wait_for_url("**/glossary.html")


def test_the_contents_drawer_closes_on_the_section_that_was_tapped(phone, site):
    phone.goto((site / CHAPTER).as_uri())
    for name, id_ in [("The fix", "the-fix"), ("The failure", "the-failure")]:
        phone.locator("button.secondary-toggle:visible").click()
        phone.get_by_role("dialog").get_by_role("link", name=name, exact=True).click()
        phone.get_by_role("dialog").wait_for(state="hidden")
        phone.wait_for_function(
            f"Math.abs(document.getElementById('{id_}').getBoundingClientRect().top) < 150"
        )
