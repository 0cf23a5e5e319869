"""Reports benchmark results against their targets, as a table and as an SVG chart."""

from html import escape
from pathlib import Path
from typing import NamedTuple

ROW = 24
LEFT = 250
PGBOUNCER_AT = 240  # the length in pixels of a bar with ratio 1
WIDEST = 1.75  # a longer bar is cut off


class Score(NamedTuple):
    """One result, and the highest value that meets its target."""

    name: str
    value: float
    target: float
    is_ratio: bool


class Scores:
    """The results of a run that have targets."""

    def __init__(self) -> None:
        self._all: list[Score] = []

    def add(self, name: str, value: float, target: float, is_ratio: bool = True) -> None:
        self._all.append(Score(name, value, target, is_ratio))

    def show(self) -> None:
        print(f"\n{'':40} measured  at most")
        for name, value, target, _ in self._all:
            print(f"{name:40} {value:8.2f} {target:8.2f}  {'met' if value <= target else 'MISSED'}")

    def draw(self, path: Path, title: str) -> None:
        ratios = [each for each in self._all if each.is_ratio]
        width, bottom, line = LEFT + round(PGBOUNCER_AT * WIDEST) + 50, ROW * (len(ratios) + 2), LEFT + PGBOUNCER_AT
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + ROW}" width="{width}" '
            'font-family="sans-serif" font-size="13" fill="#24292f">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            f'<text x="10" y="{ROW}" font-weight="bold">{escape(title)}</text>',
            f'<path d="M{line} {ROW * 1.6}V{bottom}" stroke="#57606a" stroke-dasharray="3"/>',
            f'<text x="{line}" y="{bottom + 15}" text-anchor="middle">PgBouncer</text>',
        ]
        for row, (name, value, _, _) in enumerate(ratios, 2):
            top, length = ROW * row - 4, round(PGBOUNCER_AT * min(value, WIDEST))
            colour = "#2b7bba" if value <= 1 else "#c9742b"
            parts += [
                f'<text x="{LEFT - 8}" y="{top + 13}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{LEFT}" y="{top}" width="{length}" height="17" fill="{colour}"/>',
                f'<text x="{LEFT + 6}" y="{top + 13}" fill="#fff">{value:.2f}{" (cut off)" * (value > WIDEST)}</text>',
            ]
        path.write_text("\n".join([*parts, "</svg>\n"]))
