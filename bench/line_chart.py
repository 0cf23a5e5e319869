"""Draws a line chart as SVG."""

import math
from html import escape
from pathlib import Path

WIDTH, HEIGHT = 640, 340
LEFT, RIGHT, TOP, BOTTOM = 65, 615, 65, 290
STYLES = ['stroke="#2b7bba"', 'stroke="#c9742b"', 'stroke="#57606a" stroke-dasharray="5 4"']
GRID_LINES = 4


def draw_lines(path: Path, title: str, x_title: str, xs: list[int], lines: dict[str, list[float]]) -> None:
    """Both axes are linear, and begin at 0."""
    step = math.ceil(max(map(max, lines.values())) / GRID_LINES / 1000) * 1000

    def x_of(value: float) -> int:
        return round(LEFT + (RIGHT - LEFT) * value / max(xs))

    def y_of(value: float) -> int:
        return round(BOTTOM - (BOTTOM - TOP) * value / (step * GRID_LINES))

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" '
        'font-family="sans-serif" font-size="13" fill="#24292f">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="10" y="22" font-weight="bold">{escape(title)}</text>',
        f'<text x="{(LEFT + RIGHT) // 2}" y="{HEIGHT - 10}" text-anchor="middle">{escape(x_title)}</text>',
    ]
    for value in range(0, step * GRID_LINES + 1, step):
        parts.append(f'<path d="M{LEFT} {y_of(value)}H{RIGHT}" stroke="#d0d7de"/>')
        parts.append(f'<text x="{LEFT - 8}" y="{y_of(value) + 4}" text-anchor="end">{value:,}</text>')
    parts += [f'<text x="{x_of(each)}" y="{BOTTOM + 18}" text-anchor="middle">{each}</text>' for each in xs]
    for number, ((name, values), style) in enumerate(zip(lines.items(), STYLES, strict=False)):
        points = " ".join(f"{x_of(x)},{y_of(y)}" for x, y in zip(xs, values, strict=True))
        legend = LEFT + 200 * number
        parts.append(f'<polyline points="{points}" fill="none" stroke-width="2.5" {style}/>')
        parts.append(f'<path d="M{legend} 42h24" stroke-width="2.5" {style}/>')
        parts.append(f'<text x="{legend + 30}" y="46">{escape(name)}</text>')
    path.write_text("\n".join([*parts, "</svg>\n"]))
