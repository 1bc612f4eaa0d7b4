"""Which chapters one GPU can run, and why not the others."""

import re
from pathlib import Path
from typing import Any

from tools import libraries, notebooks

# A part's or a chapter's subject can rule it out, although it has ranks.
_NEED_TWO_GPUS = {
    "trainer-hidden-dataparallel": "its subject is replicas on two GPUs of one process",
    "device-map-split": "its subject is a model that is split over two GPUs",
    "device-map-under-launcher": "its subject is a model that is split over two GPUs",
    "data-parallel": "its subject is replicas on two GPUs of one process",
    "choosing-a-strategy": "it compares DataParallel and a layer split, on two GPUs of one process",
    "check-your-model": "its subject is replicas on two GPUs of one process",
    "unconvertible-dtype": "its subject is replicas on two GPUs of one process",
    "duplicate-gpu": "its subject is a rank that uses another rank's GPU",
    "map-location": "its subject is a rank that uses another rank's GPU",
    "global-rank-as-device": "it compares two GPUs in one machine with two machines",
    "inside-fsdp": "it shards among the GPUs of one machine, and replicates across machines",
    "state-in-one-process": "its subject is a hook that runs once for two ranks of one machine",
    "visible-devices-set-late": "its subject is the choice between two GPUs",
}


def code(path: Path) -> str:
    return "\n".join(cell.source for cell in notebooks.code_cells(notebooks.read_plainly(path)))


def is_skipped(cell: Any) -> bool:
    """Whether it asks for virtual GPUs on any machine. A chapter's failure is never skipped."""
    return "virtual_gpus(" in cell.source and bool({"setup", "fixed"} & set(notebooks.tags(cell)))


def obstacle(path: Path) -> str:
    source = code(path)
    if "use_gpus(" not in source:
        return "it uses no GPU"
    if reason := _NEED_TWO_GPUS.get(path.stem) or _NEED_TWO_GPUS.get(path.parent.name):
        return reason
    if missing := libraries.missing(notebooks.read_plainly(path)):
        return f"this machine lacks {' and '.join(missing)}"
    return "" if re.search(r"\blaunch\(|--nproc\b", source) else "it starts no ranks"
