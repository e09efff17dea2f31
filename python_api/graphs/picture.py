"""A graph as SVG: each node one row below its lowest parent."""

from collections import defaultdict
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from ..text import printable
from .summary import Row, shapes_text
from .topology import GraphNode

WIDTH, HEIGHT, GAP = 220, 38, 18  # of a box, and between boxes, in pixels
MOST_LETTERS = 32


def draw(nodes: Sequence[GraphNode], rows: Sequence[Row]) -> str:
    levels: dict[GraphNode, int] = {}
    for node in nodes:
        levels[node] = max((levels[parent] + 1 for parent in node.parents if parent in levels), default=0)
    filled: dict[int, int] = defaultdict(int)
    corners = {}
    for node, level in levels.items():
        corners[node] = GAP + filled[level] * (WIDTH + 2 * GAP), GAP + level * (HEIGHT + GAP)
        filled[level] += 1
    width, height = GAP + max(filled.values(), default=0) * (WIDTH + 2 * GAP), GAP + len(filled) * (HEIGHT + GAP)
    style = "font: 11px monospace; text-anchor: middle; background: white"
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", width=str(width), height=str(height), style=style)
    for node, corner in corners.items():
        for parent in filter(corners.__contains__, node.parents):
            SubElement(svg, "path", d=_edge(corners[parent], corner), fill="none", stroke="#667")
    for (x, y), row in zip(corners.values(), rows):
        box = SubElement(svg, "g", transform=f"translate({x} {y})")
        SubElement(box, "title").text = printable(f"{row.name}: {row.operator} {shapes_text(row)}")
        fill = "#d8e6f8" if row.parameters else "#f2f2f2"
        SubElement(box, "rect", width=str(WIDTH), height=str(HEIGHT), rx="5", fill=fill, stroke="#667")
        for baseline, text in ((15, row.name), (30, f"{row.operator} {shapes_text(row)}")):
            SubElement(box, "text", x=str(WIDTH // 2), y=str(baseline)).text = _shortened(printable(text))
    return tostring(svg, "unicode")


def _edge(source: tuple[int, int], target: tuple[int, int]) -> str:
    """One that skips rows goes around the side of the boxes between."""
    (x0, y0), (x1, y1) = source, target
    if y1 - y0 == HEIGHT + GAP:
        return f"M{x0 + WIDTH // 2} {y0 + HEIGHT} L{x1 + WIDTH // 2} {y1}"
    return f"M{x0 + WIDTH} {y0 + HEIGHT // 2} h{GAP} V{y1 - GAP // 2} H{x1 + WIDTH - GAP} V{y1}"


def _shortened(text: str) -> str:
    return text if len(text) <= MOST_LETTERS else f"{text[: MOST_LETTERS // 2 - 1]}…{text[-MOST_LETTERS // 2 :]}"
