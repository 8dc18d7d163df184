"""A line chart, as inline SVG."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from offramp.report.markup import Markup, tag

_WIDTH, _HEIGHT = 920, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 100, 30, 26, 42
_MOST_POINTS, _COLOURS = 300, 7


class Point(NamedTuple):
    x: float
    y: float
    name: str
    """For its tooltip."""
    label: str = ""
    """Makes it stand out."""
    link: str = ""
    is_bad: bool = False
    """Sets it apart from the line."""

    @property
    def is_finite(self) -> bool:
        return abs(self.y) < 1e300


def spell(value: float) -> str:
    """In six digits, or in as many more as keep it from looking whole."""
    texts = (f"{value:.{digits}g}" for digits in range(6, 18))
    return next(
        each
        for each in texts
        if not float(each).is_integer() or float(each) == value or abs(value) > 1e5
    )


def legend(names: Iterable[str]) -> Markup:
    items = (tag("span", tag("i", class_=_colour(i)), name) for i, name in enumerate(names))
    return tag("p", items, class_="legend")


def line_chart(
    series: Mapping[str, Sequence[Point]], x_title: str, *, limit: float | None = None
) -> Markup:
    """With a `limit`, values are powers of ten, and a line marks the limit."""
    series = {name: _thinned(line) for name, line in series.items()}
    points = [point for line in series.values() for point in line]
    values = [p.y for p in points if p.is_finite] + ([] if limit is None else [limit])
    x_ticks = _ticks([point.x for point in points], whole=True)
    y_ticks = _ticks(values, whole=limit is not None)
    x = _scale(x_ticks, _LEFT, _WIDTH - _RIGHT)
    y = _scale(y_ticks, _HEIGHT - _BOTTOM, _TOP)

    def rule(value: float, style: str) -> Markup:
        return tag("line", x1=_LEFT, x2=_WIDTH - _RIGHT, y1=y(value), y2=y(value), class_=style)

    parts = [_text(x_title, (_LEFT + _WIDTH - _RIGHT) / 2, _HEIGHT - 4, "middle")]
    parts += [_text(f"{tick:,.0f}", x(tick), _HEIGHT - _BOTTOM + 18, "middle") for tick in x_ticks]
    for tick in y_ticks:
        label = f"{tick if limit is None else 10**tick:.12g}"
        parts += [rule(tick, "grid"), _text(label, _LEFT - 8, y(tick) + 4, "end")]
    if limit is not None:
        parts += [rule(limit, "limit"), _text("tolerance", _WIDTH - _RIGHT, y(limit) - 6, "end")]
    for index, line in enumerate(series.values()):
        path = " ".join(f"{x(p.x):.1f},{y(p.y):.1f}" for p in line if p.is_finite and not p.is_bad)
        marks = [tag("polyline", points=path)]
        for point in line:
            at = {"cx": x(point.x), "cy": y(point.y) if point.is_finite else _TOP / 2}
            look: dict[str, object] = {"r": 4 if len(line) < 80 else 2}
            look |= {"r": 5, "class_": "bad"} if point.is_bad or not point.is_finite else {}
            if point.label:
                marks.append(tag("circle", r=8, class_="marked", **at))
                marks.append(_text(point.label, at["cx"], at["cy"] - 14, _inwards(at["cx"])))
            dot = tag(
                "circle",
                tag("title", f"{point.name}: {spell(point.y if limit is None else 10**point.y)}"),
                **look,
                **at,
            )
            marks.append(tag("a", dot, href=point.link, tabindex=-1) if point.link else dot)
        parts.append(tag("g", marks, class_=f"series {_colour(index)}"))
    return tag(
        "svg", parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="group", aria_label=", ".join(series)
    )


def _colour(index: int) -> str:
    return f"colour-{index % _COLOURS}"


def _inwards(x: float) -> str:
    return "start" if x < _WIDTH / 4 else "end" if x > 3 * _WIDTH / 4 else "middle"


def _thinned(line: Sequence[Point]) -> Sequence[Point]:
    """The lowest and the highest point of each stretch, and a bad one, so that no spike is lost."""
    if len(line) <= _MOST_POINTS:
        return line
    kept = {0, len(line) - 1, *(index for index, point in enumerate(line) if point.label)}
    length = math.ceil(2 * len(line) / _MOST_POINTS)
    for start in range(0, len(line), length):
        stretch = range(start, min(start + length, len(line)))
        sound = [index for index in stretch if line[index].is_finite and not line[index].is_bad]
        kept.update(pick(sound, key=lambda index: line[index].y) for pick in (min, max) if sound)
        kept.update([index for index in stretch if index not in sound][:1])
    return [line[index] for index in sorted(kept)]


def _text(content: str, x: float, y: float, anchor: str) -> Markup:
    return tag("text", content, x=x, y=y, text_anchor=anchor)


def _ticks(values: Sequence[float], *, whole: bool) -> list[float]:
    """Round numbers that enclose the values."""
    low, high = min(values), max(values)
    rough = (high / 5 - low / 5) or abs(high) / 10 or 1
    power = 10.0 ** math.floor(math.log10(max(rough, 1e-300)))
    step = next((power * factor for factor in (1, 2, 5) if power * factor >= rough), power * 10)
    step = max(step, 1) if whole else step
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _scale(ticks: Sequence[float], start: int, end: int) -> Callable[[float], float]:
    span = (ticks[-1] - ticks[0]) or 1
    return lambda value: start + (value - ticks[0]) / span * (end - start)
