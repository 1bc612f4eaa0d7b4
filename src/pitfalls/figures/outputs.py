"""What each replica returned, and what `gather` made of it."""

from collections.abc import Collection

from pitfalls.figures.canvas import FAULT, NEUTRAL, WIDTH, Canvas, Card, Row, abridged, colours
from pitfalls.probe.records import Output, ParallelCall, Record

MAX_REPLICAS, MAX_ROWS = 3, 6
_RESULT_WIDTH, _ARROW = 4.6, 0.6


def _obstacle(name: str, output: Output, call: ParallelCall) -> str:
    """Why `gather` cannot join this. Mirrors gather_map, Gather.forward and torch::cuda::gather."""
    if any(name not in replica.outputs for replica in call.replicas):
        return "another replica has no such item"
    if output.shape is None:
        return "" if output.text == "None" else "not a tensor"
    if output.device == "cpu":
        return "not on a GPU"

    def across(shape: tuple[int, ...]) -> list[int]:
        return [size for dim, size in enumerate(shape) if dim != call.dim % len(shape)]

    first = call.replicas[0].outputs[name].shape
    if first is not None and across(first) != across(output.shape):
        return f"only dimension {call.dim} may differ"
    return ""


def _rows(outputs: dict[str, Output], call: ParallelCall, only: Collection[str] | None) -> list[Row]:
    rows = []
    for name, output in outputs.items():
        if only is None or name in only:
            obstacle = _obstacle(name, output, call) if call.error else ""
            values = output.values and f"= {output.values}"
            rows.append(Row(name, output.text, obstacle or values, "fault" * bool(obstacle)))
    return abridged(rows, MAX_ROWS)


def draw(canvas: Canvas, record: Record, only: Collection[str] | None) -> None:
    call = next((call for call in record.calls if any(replica.outputs for replica in call.replicas)), None)
    if call is None:
        raise ValueError("Nothing was gathered. That takes two GPUs, and a forward that returns on both.")
    replicas = call.replicas[:MAX_REPLICAS]
    cards: list[Card | None] = [
        Card(f"replica {index} returns", colours(replica.device), _rows(replica.outputs, call, only))
        for index, replica in enumerate(replicas)
    ]
    boxes = canvas.cards(0, cards)
    top = boxes[0].bottom
    if call.error:
        canvas.caption(top + 0.2, f"gather raises {call.error.partition(':')[0]}", colour=FAULT)
        return
    canvas.caption(top + _ARROW / 2, f"gather, along dimension {call.dim}")
    result = Card("you get", NEUTRAL, _rows(call.outputs, call, only))
    canvas.cards(top + _ARROW, [result], (WIDTH - _RESULT_WIDTH) / 2, _RESULT_WIDTH)
    for box, replica in zip(boxes, replicas):
        if abs(box.middle - WIDTH / 2) > 1:  # the caption is in the middle
            canvas.arrow((box.middle, top), (box.middle, top + _ARROW), colours(replica.device)[0])
