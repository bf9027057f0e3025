"""Draws a directed acyclic graph as inline SVG, in layers from top to bottom, with no need for Graphviz."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from eagre.engine.base import html

_HEIGHT, _STEP, _GAP, _MARGIN = 36, 60, 14, 4  # in pixels: a box, a layer, between neighbours, around it all
_LETTER = 7.5
_MAX_LETTERS = 32
_SWEEPS = 4
_GREY = "#888888"


class Box(NamedTuple):
    label: str
    detail: str
    group: str  # each has a colour, and a place in the legend
    sources: tuple[Hashable, ...]


@dataclass(eq=False)
class _Spot:
    """Room in a layer, for a box or for an edge that passes through."""

    layer: int
    width: float = 0
    x: float = 0
    above: list["_Spot"] = field(default_factory=list)
    below: list["_Spot"] = field(default_factory=list)


def draw(boxes: Mapping[Any, Box]) -> html.Markup:
    """Each box must come after its sources."""
    if not boxes:
        return html.join()
    spots = {
        key: _Spot(layer, 16 + _LETTER * max(len(_cut(boxes[key].label)), 0.82 * len(_cut(boxes[key].detail))))
        for key, layer in _layers(boxes).items()
    }
    routes = [_route(spots[source], spots[key]) for key, box in boxes.items() for source in dict.fromkeys(box.sources)]
    everything = list(dict.fromkeys([*spots.values(), *(spot for route in routes for spot in route)]))
    _arrange(everything)
    groups = sorted({box.group for box in boxes.values()} - {""})
    colours = {group: html.PALETTE[number % len(html.PALETTE)] for number, group in enumerate(groups)}
    shapes = [_box(box, spots[key], colours.get(box.group, _GREY)) for key, box in boxes.items()]
    width = max(spot.x + spot.width / 2 for spot in everything) + _MARGIN
    height = max(map(_top, everything)) + _HEIGHT + _MARGIN
    picture = html.tag("svg", *map(_edge, routes), *shapes, width=round(width), height=height, role="img")
    legend = (html.join(html.tag("span", "■ ", style=f"color: {colour}"), group) for group, colour in colours.items())
    return html.join(html.tag("div", html.join(*legend, separator=" &#8194;")), picture)


def _layers(boxes: Mapping[Any, Box]) -> dict[Any, int]:
    """Each box stands just above its first consumer, which keeps edges short."""
    layers: dict[Any, int] = {}
    consumers = defaultdict(list)
    for key, box in boxes.items():
        layers[key] = max((layers[source] + 1 for source in box.sources), default=0)
        for source in box.sources:
            consumers[source].append(key)
    for key in reversed(layers):
        layers[key] = min((layers[consumer] - 1 for consumer in consumers[key]), default=layers[key])
    return layers


def _route(source: _Spot, target: _Spot) -> list[_Spot]:
    route = [source, *map(_Spot, range(source.layer + 1, target.layer)), target]
    for upper, lower in pairwise(route):
        upper.below.append(lower)
        lower.above.append(upper)
    return route


def _arrange(spots: list[_Spot]) -> None:
    """Sweeps down and up, pulling each spot towards its neighbours in the layer before."""
    rows = defaultdict(list)
    for spot in spots:
        rows[spot.layer].append(spot)
    for downward in (True, False) * _SWEEPS + (True,):
        for layer in sorted(rows, reverse=not downward):
            for spot in rows[layer]:
                if neighbours := spot.above if downward else spot.below:
                    spot.x = _mean([neighbour.x for neighbour in neighbours])
            _spread(rows[layer])
    left = min(spot.x - spot.width / 2 for spot in spots) - _MARGIN
    for spot in spots:
        spot.x -= left


def _spread(row: list[_Spot]) -> None:
    """Separates the spots that overlap, moving them as little as possible: each cluster keeps its mean."""
    row.sort(key=lambda spot: spot.x)
    offsets, clusters = [0.0], []
    for left, right in pairwise(row):
        offsets.append(offsets[-1] + (left.width + right.width) / 2 + _GAP)
    for spot, offset in zip(row, offsets, strict=True):
        clusters.append([spot.x - offset])
        while len(clusters) > 1 and _mean(clusters[-2]) > _mean(clusters[-1]):
            clusters[-2:] = [clusters[-2] + clusters[-1]]
    shifts = [shift for cluster in clusters for shift in [_mean(cluster)] * len(cluster)]
    for spot, offset, shift in zip(row, offsets, shifts, strict=True):
        spot.x = offset + shift


def _top(spot: _Spot) -> int:
    return _MARGIN + spot.layer * _STEP


def _cut(text: str) -> str:
    return text if len(text) <= _MAX_LETTERS else text[: _MAX_LETTERS - 1] + "…"


def _box(box: Box, spot: _Spot, colour: str) -> html.Markup:
    x, y = round(spot.x), _top(spot)
    frame = {"x": round(x - spot.width / 2), "y": y, "width": round(spot.width), "height": _HEIGHT, "rx": 5}
    return html.tag(
        "g",
        html.tag("title", f"{box.label} {box.detail} {box.group}".strip()),
        html.tag("rect", fill=colour, fill_opacity=0.18, stroke=colour, **frame),
        html.tag("text", _cut(box.label), x=x, y=y + 15, font_size=12, font_weight=600),
        html.tag("text", _cut(box.detail), x=x, y=y + 29, font_size=11, opacity=0.75),
        text_anchor="middle",
    )


def _edge(route: list[_Spot]) -> html.Markup:
    """It draws its own head: a shared marker needs an id, which the drawings on a page would share too."""
    *passed, target = route
    arrivals = sorted(target.above, key=lambda spot: spot.x)
    share = (arrivals.index(passed[-1]) + 1) / (len(arrivals) + 1) - 0.5
    end = round(target.x + share * 0.8 * target.width)
    points = [(round(spot.x), _top(spot), _top(spot) + _HEIGHT) for spot in passed] + [(end, _top(target) - 5, 0)]
    path = ""
    for (x, _, leaves), (next_x, arrives, _) in pairwise(points):
        middle = (leaves + arrives) // 2
        path += f"{'L' if path else 'M'}{x} {leaves}C{x} {middle} {next_x} {middle} {next_x} {arrives}"
    head = f"M{end} {_top(target)}l-3.5 -6h7z"
    return html.join(html.tag("path", d=path, fill="none", stroke=_GREY), html.tag("path", d=head, fill=_GREY))


def _mean(numbers: list[float]) -> float:
    return sum(numbers) / len(numbers)
