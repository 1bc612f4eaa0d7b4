"""The few shapes that every figure is made of: cards, arrows and captions. Units are inches, from the top."""

import hashlib
import io
import textwrap
from dataclasses import dataclass, field
from typing import Any

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch, Rectangle

WIDTH = 6.6
GAP = 0.16
INK, FAINT, FAULT, FAULT_TINT, NOTICE_TINT = "#1b1f24", "#57606a", "#b3261e", "#fde7e5", "#fff6cf"

# One colour a device or rank throughout the book, as (line, tint). They differ under colour blindness too.
_PALETTE = [("#0b62a4", "#dcecf9"), ("#a85a00", "#fdebd2"), ("#087a5a", "#d9f2e9"), ("#8d3f7c", "#f5e2f1")]
NEUTRAL = ("#57606a", "#eceff2")

_LINE, _HEADER, _PAD, _FONT, _CHARACTER = 0.205, 0.3, 0.09, 9.0, 0.0753
_DPI, _CSS_DPI = 200, 100


def colours(owner: int | str) -> tuple[str, str]:
    """For a rank, or a device such as "cuda:1"."""
    index = str(owner).rpartition(":")[2]
    return _PALETTE[int(index) % len(_PALETTE)] if index.isdecimal() else NEUTRAL


@dataclass(frozen=True)
class Row:
    left: str
    right: str = ""
    note: str = ""
    mark: str = ""  # "fault" or "notice". A fault also gets a cross, so that it is not told by colour alone


def abridged(rows: list[Row], limit: int) -> list[Row]:
    """If there are too many: `limit` of them, the marked ones first, and a count of the rest."""
    if len(rows) <= limit:
        return rows
    return [*sorted(rows, key=lambda row: not row.mark)[:limit], Row(f"and {len(rows) - limit} more")]


@dataclass(frozen=True)
class Card:
    title: str
    colours: tuple[str, str]
    rows: list[Row] = field(default_factory=list)

    def describe(self) -> str:
        rows = (
            " ".join(filter(None, [row.left, row.right, row.note and f"({row.note})"])) for row in self.rows
        )
        return f"{self.title}: {'; '.join(rows)}." if self.rows else f"{self.title}."


@dataclass(frozen=True)
class Box:
    left: float
    top: float
    width: float
    height: float

    @property
    def middle(self) -> float:
        return self.left + self.width / 2

    @property
    def bottom(self) -> float:
        return self.top + self.height


def _lines(row: Row, width: float) -> list[tuple[str, str, bool]]:
    """A row as (left, right, is_note) lines that fit `width`."""
    room = int((width - 2 * _PAD) / _CHARACTER)
    if len(row.left) + len(row.right) + 1 <= room:
        lines = [(row.left, row.right, False)] * bool(row.left or row.right)
    else:
        lines = [(part, "", False) for part in textwrap.wrap(row.left, room)]
        lines += [("", part, False) for part in textwrap.wrap(row.right, room)]
    note = f"✗ {row.note}" if row.mark == "fault" and row.note else row.note
    return lines + [(part, "", True) for part in textwrap.wrap(note, int(room * 1.12))]


class Canvas:
    """Collects shapes first, because the figure's height is known only at the end."""

    def __init__(self) -> None:
        self.shapes: list[tuple[Any, ...]] = []
        self.description: list[str] = []
        self.bottom = 0.0

    def text(self, x: float, y: float, text: str, **style: Any) -> None:
        self.shapes.append(("text", round(x, 3), round(y, 3), text, style))

    def caption(
        self, y: float, text: str, x: float = WIDTH / 2, align: str = "center", colour: str = FAINT
    ) -> None:
        self.text(x, y, text, ha=align, color=colour, style="italic")
        self.description.append(f"{text}.")
        self.bottom = max(self.bottom, y + _LINE / 2)

    def arrow(
        self, start: tuple[float, float], end: tuple[float, float], colour: str = FAINT, **style: Any
    ) -> None:
        ends = [(round(x, 3), round(y, 3)) for x, y in (start, end)]
        self.shapes.append(("arrow", *ends, {"color": colour, "arrowstyle": "-|>"} | style))

    def _rectangle(self, kind: str, *edges: float, **style: Any) -> None:
        self.shapes.append((kind, *(round(edge, 3) for edge in edges), style))

    def tile(self, box: Box, text: str, colours: tuple[str, str]) -> None:
        line, tint = colours
        edges = box.left, box.top, box.width, box.height
        self._rectangle("fill", *edges, color=tint)
        self._rectangle("frame", *edges, edgecolor=line)
        self.text(box.middle, box.top + box.height / 2, text, ha="center", color=line, weight="bold")
        self.bottom = max(self.bottom, box.bottom)

    def cards(self, top: float, cards: list[Card | None], left: float = 0, width: float = WIDTH) -> list[Box]:
        """Cards of one size, side by side. None leaves a gap."""
        each = (width - GAP * (len(cards) - 1)) / len(cards)
        tallest = max(sum(len(_lines(row, each)) for row in card.rows) for card in cards if card)
        height = _HEADER + tallest * _LINE + _PAD * bool(tallest)
        boxes = [Box(left + index * (each + GAP), top, each, height) for index in range(len(cards))]
        for card, box in zip(cards, boxes):
            if card is not None:
                self._card(card, box)
        self.bottom = max(self.bottom, top + height)
        return boxes

    def _card(self, card: Card, box: Box) -> None:
        line, tint = card.colours
        self._rectangle("fill", box.left, box.top, box.width, _HEADER, color=tint)
        self.text(box.left + _PAD, box.top + _HEADER / 2, card.title, color=line, weight="bold")
        y = box.top + _HEADER + _PAD / 2
        for row in card.rows:
            lines = _lines(row, box.width)
            if row.mark:
                shade = FAULT_TINT if row.mark == "fault" else NOTICE_TINT
                self._rectangle("fill", box.left, y, box.width, len(lines) * _LINE, color=shade)
            for left, right, is_note in lines:
                y += _LINE
                note_style = {"color": FAULT if row.mark == "fault" else FAINT}
                style = note_style if is_note else {"family": "DejaVu Sans Mono"}
                self.text(box.left + _PAD, y - _LINE / 2, left, **style)
                self.text(box.left + box.width - _PAD, y - _LINE / 2, right, ha="right", **style)
        self._rectangle("frame", box.left, box.top, box.width, box.height, edgecolor=line)
        self.description.append(card.describe())

    def render(self) -> Figure:
        margin = 0.1
        figure = Figure(figsize=(WIDTH + 2 * margin, self.bottom + 2 * margin), facecolor="white")
        FigureCanvasAgg(figure)
        axes = figure.add_axes(
            (0, 0, 1, 1), xlim=(-margin, WIDTH + margin), ylim=(self.bottom + margin, -margin)
        )
        axes.set_axis_off()
        for kind, *place, style in self.shapes:
            if kind == "text":
                defaults = {"size": _FONT, "color": INK, "va": "center", "family": "DejaVu Sans"}
                axes.text(*place, **defaults | style, parse_math=False)
            elif kind == "arrow":
                axes.add_patch(FancyArrowPatch(*place, mutation_scale=11, linewidth=1.2, **style))
            elif kind == "fill":
                axes.add_patch(Rectangle((place[0], place[1]), *place[2:], linewidth=0, **style))
            else:
                outline = FancyBboxPatch(
                    (place[0], place[1]), place[2], place[3], "round,pad=0,rounding_size=0.03"
                )
                outline.set(fill=False, linewidth=1.1, **style)
                axes.add_patch(outline)
        return figure


class Picture:
    """A finished figure. Its text form says what it shows, and serves as its alt text.

    nbval skips images but compares that text, so it ends with a digest of every shape: a changed picture
    fails the test, while another font renderer does not.
    """

    def __init__(self, canvas: Canvas) -> None:
        self.figure = canvas.render()
        self.description = " ".join(canvas.description)
        self.digest = hashlib.sha256(repr(canvas.shapes).encode()).hexdigest()[:12]

    def __repr__(self) -> str:
        return f"Figure: {self.description} [drawing {self.digest}]"

    def _repr_png_(self) -> tuple[bytes, dict[str, Any]]:
        file = io.BytesIO()
        self.figure.savefig(file, format="png", dpi=_DPI, metadata={"Software": None, "Comment": self.digest})
        return file.getvalue(), {
            "width": round(self.figure.get_figwidth() * _CSS_DPI),
            "alt": self.description,
        }
