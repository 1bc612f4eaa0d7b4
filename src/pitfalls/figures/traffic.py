"""What `DataParallel` sent between GPUs: the broadcasts of forward and the reductions of backward."""

from collections.abc import Collection

import torch

from pitfalls.figures.canvas import GAP, NEUTRAL, WIDTH, Canvas, Card, Row, abridged, colours
from pitfalls.probe.records import Cargo, Record, Transfer
from pitfalls.virtual import nccl

MAX_TRANSFERS, MAX_ROWS = 6, 8
_GPU_WIDTH, _ARROW = 0.95, 0.45


def _row(cargo: Cargo, transfer: Transfer) -> Row:
    if transfer.error and getattr(torch, cargo.dtype) not in nccl.DTYPES:
        return Row(cargo.name, cargo.dtype, "NCCL has no such type", "fault")
    if cargo.is_zero:
        return Row(cargo.name, cargo.dtype, "all zeros, and sent all the same", "notice")
    return Row(cargo.name, cargo.dtype)


def draw(canvas: Canvas, record: Record, only: Collection[str] | None) -> None:
    top, side = 0.0, _GPU_WIDTH + _ARROW
    for transfer in record.transfers[:MAX_TRANSFERS]:
        rows = [_row(cargo, transfer) for cargo in transfer.cargo if only is None or cargo.name in only]
        outward = transfer.kind == "broadcast"
        title = "forward: broadcast" if outward else "backward: reduce (the gradients)"
        (box,) = canvas.cards(top, [Card(title, NEUTRAL, abridged(rows, MAX_ROWS))], side, WIDTH - 2 * side)
        y = box.top + box.height / 2
        home, other = transfer.devices[0], transfer.devices[-1]
        for device, left in ((home, 0.0), (other, WIDTH - _GPU_WIDTH)):
            canvas.cards(y - 0.15, [Card(device, colours(device))], left, _GPU_WIDTH)
        near, far = [(_GPU_WIDTH, y), (side, y)], [(WIDTH - side, y), (WIDTH - _GPU_WIDTH, y)]
        legs = [near, far] if outward else [far[::-1], near[::-1]]
        for start, end in legs[: 1 if transfer.error else 2]:
            canvas.arrow(start, end, colours(home if outward else other)[0])
        top = box.bottom + GAP
