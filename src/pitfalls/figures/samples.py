"""Which samples each rank and loader worker read: a row for each epoch, and a column for each sample."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from pitfalls.figures.canvas import FAINT, FAULT, FAULT_TINT, NEUTRAL, WIDTH, Box, Canvas, colours
from pitfalls.probe.records import Batch, Record

MAX_SAMPLES, MAX_ROWS = 12, 12
_LABEL, _ROW, _SPACE, _CAPTION = 1.9, 0.32, 0.05, 0.24


@dataclass
class Reading:
    """One epoch of one reader."""

    rank: int
    worker: int | None
    epoch: int
    batches: list[tuple[int, ...]]


def _readings(batches: list[Batch]) -> list[Reading]:
    readings: dict[tuple[int, int | None, int], Reading] = {}
    epochs: Counter[tuple[int, int | None]] = Counter()
    for batch in sorted(batches, key=lambda batch: (batch.rank, batch.worker or 0, batch.epoch_began)):
        reader = batch.rank, batch.worker
        if (key := (*reader, batch.epoch_began)) not in readings:
            readings[key] = Reading(*reader, epochs[reader], [])
            epochs[reader] += 1
        readings[key].batches.append(batch.samples)
    return list(readings.values())


def _named(samples: set[int]) -> str:
    numbers = ", ".join(map(str, sorted(samples)[:MAX_SAMPLES])) + ", …" * (len(samples) > MAX_SAMPLES)
    return f"sample{'s' * (len(samples) > 1)} {numbers}"


def _label(reading: Reading, has_epochs: bool) -> str:
    worker = f", worker {reading.worker}" * (reading.worker is not None)
    return f"rank {reading.rank}{worker}" + f", epoch {reading.epoch}" * has_epochs


def _box(row: int, column: int, columns: int) -> Box:
    width = (WIDTH - _LABEL) / columns
    return Box(_LABEL + column * width + _SPACE / 2, row * _ROW + _SPACE / 2, width - _SPACE, _ROW - _SPACE)


def _never_reshuffled(readings: list[Reading]) -> bool:
    first = {(each.rank, each.worker): each.batches for each in readings if each.epoch == 0}
    later = [each for each in readings if each.epoch]
    return bool(later) and all(each.batches == first[each.rank, each.worker] for each in later)


def draw(canvas: Canvas, record: Record, only: Collection[str] | None) -> None:
    readings = _readings(record.batches)
    reads = [(each.epoch, sample) for each in readings for batch in each.batches for sample in batch]
    counts = Counter(sample for _, sample in reads)
    everything = sorted({*counts, *range(max(batch.dataset_size for batch in record.batches))})
    repeated = {sample for (_, sample), count in Counter(reads).items() if count > 1}
    missed = {sample for sample in everything if not counts[sample]}
    columns, rows = everything[:MAX_SAMPLES], readings[:MAX_ROWS]

    canvas.text(0, _ROW / 2, "sample", color=FAINT)
    for column, sample in enumerate(columns):
        canvas.text(_box(0, column, len(columns)).middle, _ROW / 2, str(sample), ha="center", color=FAINT)
    has_epochs = any(each.epoch for each in readings)
    for row, reading in enumerate(rows, 1):
        label = _label(reading, has_epochs)
        canvas.text(0, (row + 0.5) * _ROW, label, color=colours(reading.rank)[0])
        canvas.description.append(f"{label} reads {_named({s for batch in reading.batches for s in batch})}.")
        for column, sample in enumerate(columns):
            if steps := [str(step) for step, batch in enumerate(reading.batches, 1) if sample in batch]:
                text = steps[0] + "+" * (len(steps) > 1)
                canvas.tile(_box(row, column, len(columns)), text, colours(reading.rank))

    last = len(rows) + 1
    canvas.text(0, (last + 0.5) * _ROW, "times read", weight="bold")
    for column, sample in enumerate(columns):
        is_fault = sample in repeated or sample in missed
        text, shades = "✗ " * is_fault + str(counts[sample]), (FAULT, FAULT_TINT) if is_fault else NEUTRAL
        canvas.tile(_box(last, column, len(columns)), text, shades)

    def caption(text: str, colour: str = FAINT) -> None:
        canvas.caption(canvas.bottom + _CAPTION * 0.7, text, colour=colour)

    caption("a coloured tile says which of that row's batches had the sample")
    if len(columns) < len(everything):
        caption(f"the first {len(columns)} of {len(everything)} samples")
    if len(rows) < len(readings):
        caption(f"the first {len(rows)} of {len(readings)} rows")
    if repeated:
        caption(f"✗ an epoch has {_named(repeated)} more than once", FAULT)
    if missed:
        caption(f"✗ no epoch has {_named(missed)}", FAULT)
    if _never_reshuffled(readings):
        caption("✗ every epoch has the same batches", FAULT)
