"""`draw`: picks the figure that suits a record."""

import importlib
from collections.abc import Collection
from typing import TYPE_CHECKING

from pitfalls.figures.canvas import Canvas, Picture

if TYPE_CHECKING:
    from pitfalls.probe.records import Record

# Each view's module, with the part of a record that it needs. The first that has something is the default.
_VIEWS = {
    "timeline": "collectives",
    "replicas": "calls",
    "workers": "workers",
    "traffic": "transfers",
    "samples": "batches",
    "outputs": "calls",
}


def draw(record: "Record", view: str | None = None, *, only: Collection[str] | None = None) -> Picture:
    """A figure of a recorded run.

    `view` is "timeline", "replicas", "workers", "traffic", "samples" or "outputs".
    `only` keeps the named attributes or, in a timeline, the collectives whose name or origin has one of
    the given words.
    """
    # Late, like the views: `from pitfalls import draw, launch` must reach `launch` without importing torch.
    from pitfalls.probe.records import Record

    if not isinstance(record, Record):
        raise TypeError(f"draw needs the record from `with record() as run:`, not {type(record).__name__}")
    if view is not None and view not in _VIEWS:
        raise ValueError(f"view must be one of {', '.join(_VIEWS)}, not {view!r}")
    possible = [name for name, part in _VIEWS.items() if getattr(record, part) and view in (None, name)]
    if not possible:
        raise ValueError(
            f"Nothing was recorded for {f'the {view} view' if view else 'a figure'}. Call a DataParallel, "
            "read from a DataLoader, or start workers or ranks, inside the `with record()` block, and draw "
            "after it has ended."
        )
    canvas = Canvas()
    module = importlib.import_module(f"pitfalls.figures.{possible[0]}")
    module.draw(canvas, record, [only] if isinstance(only, str) else only)
    return Picture(canvas)
