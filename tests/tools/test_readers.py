"""The trials of "In short" and of the exercises must be able to fail."""

import os
import re
import subprocess
import sys

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from tools import ROOT, notebooks
from tools.readers import blocks, rules, trials
from tools.readers.trials import Answer, Paste, Put, Trials

IMPORTS = """\
import os
from math import sqrt
import torch
from pitfalls import launch, use_gpus, verdict
use_gpus(2)"""
BROKEN = """\
def main(rank):
    gpu = 0  # the bug
    torch.cuda.set_device(gpu)
    return gpu == int(os.environ["LOCAL_RANK"])


results = launch(main)
assert results == [True, False]"""
BLOCK = """\
```python
gpu = int(os.environ["LOCAL_RANK"])

gpu = rank

gpu = 1

gpu = helper()
```"""
SOLUTION = "<summary>Solution</summary>\n\n```diff\n-answer = 0\n+answer = 2\n```"


def chapter(block=BLOCK):
    def code(source, tag):
        return new_code_cell(source, metadata={"tags": [tag]})

    cells = [new_markdown_cell(block), code(IMPORTS, "setup"), code(BROKEN, "broken")]
    cells += [code('def helper():\n    return int(os.environ["LOCAL_RANK"])', "fixed")]
    cells += [code("answer = 0", "exercise"), code("with verdict():\n    assert answer > 1", "check")]
    return new_notebook(cells=[*cells, new_markdown_cell(SOLUTION)])


def paste(part, proof="assert all(results)"):
    return f'[[paste]]\nput = [{{ part = "{part}", replace = "gpu = 0" }}]\nproof = "{proof}"\n'


def answer(kind, value):
    return f'[[{kind}]]\nname = "{value}"\nedits = [["2", "{value}"]]\n'


# The test's name, its trial, and what its failure must say.
CASES = [
    ("paste 1", paste("1.1"), None),
    ("paste 2", paste("1.2"), "fails on two nodes"),
    ("paste 3", paste("1.3"), "does not cure"),
    ("paste 4", paste("1.4"), "does not cure(?s:.*)name 'helper' is not defined"),  # only a later cell has it
    ("paste 5", paste("1.1", "assert results"), "passes without the block"),
    ("paste 6", paste("1.1", "assert all(reslts)"), "has a slip"),
    ("wrong: 1", answer("wrong", 1), None),
    ("wrong: 4", answer("wrong", 4), "should say ✗"),
    ("wrong: typo", answer("wrong", "typo"), "does not run"),
    ("right: 3", answer("right", 3), None),
    ("right: -1", answer("right", -1), "should say ✓"),
]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("part")
    nbformat.write(chapter(), folder / "toy.ipynb")
    (folder / "toy.toml").write_text("".join(trial for _, trial, _ in CASES))
    (folder / "here.py").write_text(
        f"import pathlib, tools.readers.trials as t\nt.FOLDER = pathlib.Path({str(folder.parent)!r})"
    )
    options = ["-p", "tools.nbval_plugin", "-p", "here", "--noconftest", "--color=no", "--nbval", "-v", "-k"]
    command = [sys.executable, "-m", "pytest", *options, "not rules and not solution", folder]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True).stdout


@pytest.mark.slow
@pytest.mark.parametrize(("name", "complaint"), [(name, complaint) for name, _, complaint in CASES])
def test_a_trial_fails_for_its_reason_only(report, name, complaint):
    assert f"::{name} {'FAILED' if complaint else 'PASSED'}" in report
    if complaint:
        assert re.search(complaint, re.search(rf"(?s)_ toy: {name} _+\n(.*?)\n(___|===)", report)[1])


WHOLE = [Paste("assert results", [Put("1", replace="gpu = 0")])]
TWO_WRONG = [Answer("one", []), Answer("two", [])]


@pytest.mark.parametrize(
    ("block", "pastes", "wrong", "problem"),
    [
        (BLOCK, WHOLE, TWO_WRONG, None),
        ("No code.", [], TWO_WRONG, "no block to paste"),
        (BLOCK, [Paste("assert results", [Put("1.1-3")])], TWO_WRONG, "part 1.4 .* pasted by no trial"),
        (f"{BLOCK}\n- Or:\n  ```python\n  gpu = 2\n  ```", WHOLE, TWO_WRONG, "part 2.1 .* no trial"),
        (BLOCK, [Paste("print(results)")], TWO_WRONG, "asserts nothing"),
        (BLOCK, [Paste("assert results", no_fault="None")], TWO_WRONG, "must cure a broken program"),
        (BLOCK, WHOLE, TWO_WRONG[:1], "at least 2 wrong answers"),
        ("```diff\n for x in y:\n+    f()\n     for z in x:\n```", WHOLE, TWO_WRONG, "invalid Python"),
        ("```bash\nif true; then\n```", WHOLE, TWO_WRONG, "not valid shell"),
        ("```python\ngpu = sqrt(0)\n```", WHOLE, TWO_WRONG, "must import sqrt"),
    ],
)
def test_the_rules_name_what_is_missing(block, pastes, wrong, problem):
    found = list(rules.problems(chapter(block), Trials(pastes, wrong), is_pitfall=True))
    assert len(found) == bool(problem) and all(re.search(problem, each) for each in found)


def test_a_diff_finds_its_place_at_any_depth_and_refuses_to_guess():
    cells = ["class A:\n    def f(self):\n        return 1  # the bug", "x = f()\ny = 1\ny = 1"]
    diff = " def f(self):\n-    return 1\n+    return 2\n ...\n-x = f()\n+x = g()"
    assert blocks.apply_diff(cells, diff) == [
        "class A:\n    def f(self):\n        return 2",
        "x = g()\ny = 1\ny = 1",
    ]
    for line, count in (("y = 1", 2), ("y = 3", 0)):
        with pytest.raises(ValueError, match=f"{count} times"):
            blocks.apply_diff(cells, f"-{line}\n+y = 2")


def test_a_fixed_cell_cannot_stand_in_for_the_block():
    with pytest.raises(ValueError, match="fixed cell"):
        Paste("assert True", cells=["def helper"]).broken(chapter())


def test_every_file_of_trials_has_its_chapter():
    files = {path.relative_to(trials.FOLDER).with_suffix("") for path in trials.FOLDER.glob("*/*.toml")}
    assert files <= {path.relative_to(ROOT / "notebooks").with_suffix("") for path in notebooks.paths()}
