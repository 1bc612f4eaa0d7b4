"""The two scripts of complete-script, as a reader downloads them, and how the tests edit and run them."""

import contextlib
import functools
import io
import json
import os
import runpy
import sys
from unittest import mock

import torch
import torch.distributed as dist

from pitfalls import launch, virtual_gpus
from tools import ROOT, notebooks
from tools.readers.trials import edited

sys.path.append(str(ROOT / "book/_ext"))

from book_downloads import patched

SCRIPTS = DDP, FSDP = ["train.py", "train_fsdp.py"]

# Edits of the part that a reader replaces.
UNUSED_LAYER = [["        self.head =", "        self.unused = nn.Linear(16, 16)\n        self.head ="]]
BATCH_NORM = [  # its channels are the positions, so every batch is padded to one length
    ["nn.GELU(), ", "nn.BatchNorm1d(11), nn.GELU(), "],
    [
        '    return {"tokens"',
        "    tokens = F.pad(tokens, (0, 11 - tokens.shape[1]))\n"
        "    targets = F.pad(targets, (0, 11 - targets.shape[1]), value=IGNORE)\n"
        '    return {"tokens"',
    ],
]


def bad_samples(condition):
    """The training samples whose `index` meets the condition make `forward` divide by zero."""
    return [
        ["self.noise, 0), ", f"self.noise, 0) + 32 * (self.size > 37 and {condition}), "],
        ["self.embed(tokens)", "self.embed(tokens % 32) / (tokens < 32).unsqueeze(-1)"],
    ]


@functools.cache
def source(script):
    cells = notebooks.code_cells(notebooks.read_plainly(ROOT / "notebooks/foundations/complete-script.ipynb"))
    (text,) = (cell.source.partition("\n")[2] + "\n" for cell in cells if "--source train" in cell.source)
    (diff,) = (
        shown for cell in cells if (shown := notebooks.printed(cell.outputs)).startswith("--- train.py")
    )
    return text if script == DDP else patched(text, diff.split("\n", 2)[2])


def download(folder, script, edits=()):
    (folder / script).write_text(edited([source(script)], edits)[0])
    return folder / script


def as_main(path, command):
    """Runs the script in this rank, in its folder. Returns what it printed."""
    os.chdir(path.parent)
    sys.argv = [path.name, "--workers=0", *command.split()]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(path), run_name="__main__")
    return printed.getvalue()


def _in_turn(rank, path, commands):
    results = []
    with mock.patch.object(dist, "destroy_process_group"), contextlib.ExitStack() as stack:
        for command in commands:
            try:
                results.append(as_main(path, command))
            except (ValueError, FloatingPointError) as error:  # those that every rank raises
                if len(commands) == 1:
                    raise
                results.append(repr(error))
            stack.enter_context(mock.patch.object(dist, "init_process_group"))
    return results


def start(function, *args, ranks=2, nodes=2):
    with virtual_gpus(4):
        return launch(function, *args, world_size=ranks, nodes=min(nodes, ranks), backend=None, timeout=300)


def run(path, *commands, **layout):
    """Runs the commands in turn, in one set of ranks. Returns what each printed or, of several, raised."""
    return ["".join(each) for each in zip(*start(_in_turn, path, commands, **layout))]


def weights(out):
    return torch.load(out / "model.pt")


def metrics(out):
    """By step, and without those that depend on the clock."""
    steps = {}
    for entry in map(json.loads, (out / "metrics.jsonl").read_text().splitlines()):
        for varies in ("time", "samples_per_second"):
            entry.pop(varies, None)
        steps.setdefault(entry.pop("step"), {}).update(entry)
    return steps
