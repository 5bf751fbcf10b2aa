"""The parts that pages are made of. Every piece of text passes through `text`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

from ..text import natural_order, printable
from . import HEAD

_MOST_ROWS = 200
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 500, 210, 58, 34, 10


Point = tuple[float, float]


def text(value: object) -> str:
    return "" if value is None else escape(printable(value))


def document(title: str, sections: Iterable[str], verdict: tuple[bool, str] | None = None) -> str:
    style = Path(__file__).with_name("page.css").read_text()
    line = f'<h2 class="{"good" if verdict[0] else "bad"}">{text(verdict[1])}</h2>' if verdict else ""
    return (
        f"{HEAD}<title>{text(title)}</title><style>{style}</style>"
        f"<h1>{text(title)}</h1>{line}<main>{''.join(sections)}</main></html>\n"
    )


def section(heading: str, body: str, *notes: str, wide: bool = False) -> str:
    paragraphs = "".join(f"<p>{text(note)}</p>" for note in notes)
    content = f"<h2>{text(heading)}</h2>{body}{paragraphs}"
    return f'<section class="{"wide" if wide else ""}">{content}</section>' if body or notes else ""


def facts(pairs: Iterable[tuple[str, object]]) -> str:
    return "<table>" + "".join(f"<tr><th>{text(k)}<td>{text(v)}" for k, v in pairs if v is not None) + "</table>"


def table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    head = "".join(f"<th>{text(header)}" for header in headers)
    body = "".join("<tr>" + "".join(f"<td>{text(cell)}" for cell in row) for row in rows[:_MOST_ROWS])
    more = f"<p>and {len(rows) - _MOST_ROWS:,} more; --json lists them all</p>" if len(rows) > _MOST_ROWS else ""
    return f'<table class="rows"><thead><tr>{head}<tbody>{body}</table>{more}' if rows else ""


def bars(values: Mapping[str, float], label: Callable[[float], str]) -> str:
    largest = max((value for value in values.values() if math.isfinite(value)), default=0) or 1
    rows = (
        f'<tr><td>{text(name)}<td class="bar"><i style="width:{min(value / largest, 1):.1%}"></i>'
        f"<td>{text(label(value))}"
        for name, value in list(values.items())[:_MOST_ROWS]
    )
    return f'<table class="bars">{"".join(rows)}</table>' if values else ""


def grid(cells: Mapping[str, Mapping[str, float]], columns: Sequence[str], label: Callable[[float], str]) -> str:
    """A heat map. Each column is shaded against its own largest cell."""
    largest = {column: max(row.get(column, 0) for row in cells.values()) or 1 for column in columns}

    def cell(name: str, column: str) -> str:
        value = cells[name].get(column)
        if not value:
            return "<td>"
        title = text(f"{name}, {column}: {label(value)}")
        return f'<td title="{title}"><i style="opacity:{0.15 + 0.85 * value / largest[column]:.2f}"></i>'

    names = sorted(cells, key=natural_order)
    rows = "".join(f"<tr><th>{text(name)}" + "".join(cell(name, c) for c in columns) for name in names[:_MOST_ROWS])
    more = f"<p>and {len(names) - _MOST_ROWS:,} more files</p>" if len(names) > _MOST_ROWS else ""
    return f'<table class="grid"><thead><tr><th>{"".join(f"<th>{text(c)}" for c in columns)}<tbody>{rows}</table>{more}'


def chart(series: Mapping[str, Sequence[Point]], x_label: str) -> str:
    """Lines over whole-numbered x. Points that are not finite are left out."""
    lines = {name: kept for name, points in series.items() if (kept := [p for p in points if math.isfinite(p[1])])}
    if not lines:
        return ""
    xs, ys = zip(*(point for points in lines.values() for point in points), strict=True)
    left, right, low, high = min(xs), max(xs), min(ys), max(ys)
    if high == low:
        low, high = low - (abs(low) or 1) / 10, high + (abs(high) or 1) / 10

    def at(x: float, y: float) -> Point:
        across = (x - left) / (right - left) if right > left else 0.5
        up = (y - low) / (high - low)
        width, height = _WIDTH - _LEFT - _MARGIN, _HEIGHT - _BOTTOM - _MARGIN
        return round(_LEFT + across * width, 1), round(_HEIGHT - _BOTTOM - up * height, 1)

    parts = [f'<text x="{(_WIDTH + _LEFT) / 2}" y="{_HEIGHT - 2}" text-anchor="middle">{text(x_label)}</text>']
    for value in (low + (high - low) * quarter / 4 for quarter in range(5)):
        y = at(left, value)[1]
        parts.append(f'<line x1="{_LEFT}" x2="{_WIDTH - _MARGIN}" y1="{y}" y2="{y}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{value:.4g}</text>')
    for tick in range(int(left), int(right) + 1, max(1, int(right - left + 7) // 8)):
        parts.append(f'<text x="{at(tick, low)[0]}" y="{_HEIGHT - _BOTTOM + 16}" text-anchor="middle">{tick}</text>')
    keys = []
    for number, (name, points) in enumerate(lines.items()):
        colour, placed = f"var(--c{number % 6})", [at(*point) for point in points]
        # Dashes keep a line visible where it lies on top of another.
        dashes = f"{4 + number} 5" if number else "none"
        stroke = f"stroke:{colour};stroke-width:2;fill:none;stroke-dasharray:{dashes}"
        parts.append(f'<polyline points="{" ".join(f"{x},{y}" for x, y in placed)}" style="{stroke}"/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="{2 if number else 3}" style="fill:{colour}"/>' for x, y in placed]
        keys.append(f'<span class="key"><i style="background:{colour}"></i>{text(name)}</span>')
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(parts)}</svg><p>{" ".join(keys)}</p>'
