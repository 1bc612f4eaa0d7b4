"""What worker processes shared with their parent, and what each had to itself."""

from collections.abc import Collection

from pitfalls.figures.canvas import NEUTRAL, Canvas, Card, Row, colours
from pitfalls.probe.records import Record, Worker

MAX_WORKERS, MAX_ROWS = 4, 4


def _row(name: str, start: str, end: str | None) -> Row:
    change = f"later {end}" * (end != start)
    return Row(name, start, change, "notice" * bool(change))


def _card(index: int, worker: Worker) -> Card:
    start, end = worker.start, worker.end or worker.start
    rows = [Row("weights", start.weights), _row(".grad", start.gradients, end.gradients)]
    if start.state is not None:
        rows.append(_row("optimizer.state", start.state, end.state))
    if worker.error:
        rows.append(Row("", note=worker.error.partition(":")[0], mark="fault"))
    return Card(worker.name, colours(index), rows)


def draw(canvas: Canvas, record: Record, only: Collection[str] | None) -> None:
    workers = record.workers[:MAX_WORKERS]
    names = [name for name in workers[0].parameters if only is None or name in only][:MAX_ROWS]
    rows = []
    if any(worker.start.weights != "private" for worker in workers):
        rows.append(Row(", ".join(names)))
    if any(worker.start.gradients in ("shared", "mixed") for worker in workers):
        rows.append(Row(", ".join(f"{name}.grad" for name in names), mark="notice"))
    else:
        rows.append(Row("", note="no gradients" if rows else "nothing of this model"))
    states = {worker.start.state for worker in workers} - {None}
    if states & {"shared", "mixed"}:
        rows.append(Row("optimizer.state", note="only part of it" * ("mixed" in states)))
    elif states:
        rows.append(Row("", note="no optimizer state"))
    (shared,) = canvas.cards(0, [Card("shared memory", NEUTRAL, rows)])
    boxes = canvas.cards(shared.bottom + 0.5, [_card(*pair) for pair in enumerate(workers)])
    for index, (box, worker) in enumerate(zip(boxes, workers)):
        if worker.start.weights != "private":
            canvas.arrow(
                (box.middle, box.top), (box.middle, shared.bottom), colours(index)[0], arrowstyle="<|-|>"
            )
