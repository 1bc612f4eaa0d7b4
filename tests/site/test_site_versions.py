"""The libraries' versions come from requirements.txt, and no chapter has to type them."""

import re

from pitfalls.catalogue import chapters
from tools import ROOT, copies, libraries, notebooks

TRANSFORMERS = f"Transformers {libraries.pins()['transformers']}"


def test_a_section_on_frameworks_has_their_versions_and_links_to_the_list(page, site):
    page.goto((site / "notebooks/ddp/mean-of-means.html").as_uri())
    note = page.locator("#with-trainer-accelerate-or-lightning > .versions")
    assert TRANSFORMERS in note.inner_text() and "PEFT" not in note.inner_text()
    note.get_by_role("link").click()
    page.wait_for_url("**/running.html#*")
    assert all(pin in page.inner_text("#versions") for pin in libraries.pins().values())


def test_every_chapter_that_runs_or_discusses_a_framework_has_its_version(site):
    for chapter in chapters().values():
        notebook = notebooks.read(ROOT / f"{chapter.page}.ipynb")
        names = set(libraries.needed(notebook))
        if "\n## With Trainer" in f"\n{notebooks.prose(notebook)}":
            names.add("transformers")
        on_site = "".join(
            re.findall(r'class="chapter-note versions">.*', (site / f"{chapter.page}.html").read_text())
        )
        in_copy = "".join(re.findall(r"(?m)^\[Versions\].*", notebooks.prose(copies.readable(notebook))))
        assert all(each in on_site and each in in_copy for each in libraries.versions(names)), chapter.id
