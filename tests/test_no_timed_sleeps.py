"""A test may sleep between two looks at a condition, or for ever. Any other sleep is a guess at a time.

`tests/processes.py` has what to use instead: `eventually`, `hang` and `timeout_counts_from`. Most sleeps are
in programs that a test holds as text, so this reads lines and not syntax trees.
"""

import re
from pathlib import Path

import pytest

from tools import ROOT

SLEEP = re.compile(r"""\b(?:sleep(?:\(|["', ]+(?=\d))|wait_for_timeout\()([\d.]*)""")
LOOP = re.compile(r"(?<![a-z])(?:while\b.*:|until\b.*; do)|\\nwhile\b.*:")
FOR_EVER = 60  # seconds
# Its subject is a time: it must end after torchrun's shortened shutdown timeout, and before the default one.
ALLOWED = "sleep 20; touch saved"


def indentation(line):
    return len(line) - len(line.lstrip())


def timed_sleeps(text):
    """The numbers of their lines."""
    lines = text.replace(ALLOWED, "").splitlines()
    for index, line in enumerate(lines):
        for sleep in SLEEP.finditer(line):
            outer = (
                each for each in lines[index::-1] if each.strip() and indentation(each) < indentation(line)
            )
            is_polling = LOOP.search(line[: sleep.start()]) or next(outer, "").lstrip().startswith("while ")
            is_a_hang = "wait_for" not in sleep[0] and float(sleep[1] or 0) >= FOR_EVER
            if not (is_polling or is_a_hang or sleep[1] == "0"):
                yield index + 1


def test_no_test_sleeps_for_a_while():
    here = Path(__file__)
    paths = [
        path for suffix in ("py", "toml", "sh") for path in here.parent.rglob(f"*.{suffix}") if path != here
    ]
    paths += (ROOT / "tools/parity").glob("*.txt")
    assert len(paths) > 100
    assert [f"{path}:{number}" for path in paths for number in timed_sleeps(path.read_text("utf-8"))] == []


@pytest.mark.parametrize(
    "text, is_timed",
    [
        ("time.sleep(2.5)", True),
        ("time.sleep(rank / 2)", True),
        ("page.wait_for_timeout(500)", True),
        ("shell('sleep 1; touch done')", True),
        ("Popen(['sleep', '3'])", True),
        ("while not got: pass\ntime.sleep(1)", True),
        ("while training():\n    if rank:\n        time.sleep(1)", True),
        ("time.sleep(600)", False),
        ("await asyncio.sleep(0)", False),
        ("while not got: time.sleep(0.05)", False),
        ("while not got:\n    look()\n    time.sleep(0.05)", False),
        ("until [ -e go ]; do sleep 0.1; done", False),
    ],
)
def test_it_tells_them_apart(text, is_timed):
    assert any(timed_sleeps(text)) == is_timed
