"""The catalogue, the notebooks and the table of contents agree."""

import re

import pytest

from pitfalls.catalogue import TOOLS, chapters
from tools import ROOT, notebooks


def test_catalogue_notebooks_and_contents_list_the_same_chapters():
    in_contents = re.findall(r"file: (notebooks/\S+)", (ROOT / "_toc.yml").read_text())
    on_disk = [path.relative_to(ROOT).with_suffix("").as_posix() for path in notebooks.paths()]
    assert sorted(in_contents) == sorted(on_disk) == sorted(chapter.page for chapter in chapters().values())


def test_no_id_is_used_twice():
    files = list((ROOT / "src/pitfalls/catalogue").glob("*/*.toml"))
    assert len(files) == len(chapters())


@pytest.mark.parametrize("chapter", chapters().values(), ids=lambda chapter: chapter.id)
def test_an_entry_is_complete(chapter):
    if chapter.part == "foundations":
        assert chapter.summary and not chapter.kinds
    else:
        assert chapter.symptom and chapter.cause and chapter.fix
        assert chapter.kinds and set(chapter.kinds) <= {"error", "hang", "silent", "memory", "slow"}


def test_the_catalogue_does_not_import_torch(python):
    program = "import sys, pitfalls.cli, pitfalls.catalogue as c; c.chapters(); print('torch' in sys.modules)"
    assert python("-c", program).stdout == "False\n"


def test_every_pitfall_affects_some_tool():
    assert [each.id for each in chapters().values() if each.kinds and not each.affects] == []


def test_tools_have_known_names_and_are_named_once():
    for chapter in chapters().values():
        named = chapter.affects + chapter.handled_by
        assert set(named) <= set(TOOLS) and len(named) == len(set(named)), chapter.id


def test_every_choice_of_the_filter_has_a_chapter():
    assert {tool for each in chapters().values() for tool in each.affects} == set(TOOLS)
    mains = {each.kinds[0] for each in chapters().values() if each.kinds}
    assert mains == {"error", "hang", "silent", "memory", "slow"}


@pytest.mark.parametrize("tool", ["Trainer", "Accelerate", "Lightning", "DeepSpeed"])
def test_a_chapter_speaks_of_the_framework_that_is_said_to_handle_it(tool):
    for chapter in chapters().values():
        if tool in chapter.handled_by:
            assert tool in notebooks.prose(notebooks.read_plainly(ROOT / f"{chapter.page}.ipynb")), chapter.id
