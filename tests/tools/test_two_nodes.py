"""`make test-two-nodes` can fail: it refuses a fix that works on one machine only."""

import nbformat
import pytest

from tools.two_nodes.__main__ import main

SETUP = """
import os, torch
from pitfalls import launch, use_gpus
use_gpus(2)

def by_rank(rank):
    torch.cuda.set_device(rank)

def by_local_rank(rank):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return int(os.environ["GROUP_RANK"])
"""
SCRIPT = "%%run_script --cpu --nproc 2\nimport os\nassert os.environ['LOCAL_RANK'] == os.environ['RANK']"


def notebook(path, *cells):
    cells = [
        nbformat.v4.new_code_cell(source, metadata={"tags": tags}) for source, *tags in [[SETUP], *cells]
    ]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    return str(path)


@pytest.mark.slow
def test_the_global_rank_as_a_device_fails_and_the_local_rank_passes(tmp_path, capsys):
    right = notebook(
        tmp_path / "right.ipynb",
        ["on_one_node = launch(by_rank)", "broken"],
        ["assert len(on_one_node) == 2 and launch(by_local_rank) == [0, 1]", "fixed"],
        ["assert launch(by_local_rank, world_size=3) == [0, 1, 2]", "fixed"],
    )
    wrong = notebook(tmp_path / "wrong.ipynb", ["launch(by_rank)", "fixed"], [SCRIPT, "fixed"])
    assert main([right, wrong]) == 1
    printed = capsys.readouterr().out
    assert "right: passed (jobs on two nodes: 2)" in printed and printed.endswith("Failed: wrong\n")
    by_launch, by_script = printed.split("Code cell ")[1:]
    assert "invalid device ordinal" in by_launch and "AssertionError" in by_script


@pytest.mark.parametrize(
    "arguments, complaint",
    [
        (["no-such-id"], "no chapter or notebook 'no-such-id'"),
        (["replication"], "none of those has both ranks and a fixed cell"),
        (["--jobs", "0"], "at least 1"),
    ],
)
def test_it_never_passes_for_lack_of_chapters(arguments, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert complaint in capsys.readouterr().err
