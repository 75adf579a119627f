"""Draws the speed of a read of one piece over its size, for each path, in plain SVG.

A dot is a cell of one run. A line joins each cell's geometric mean over the runs.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from bench.chart import OURS, TEXT, svg, text
from bench.sweep.figures import Summary
from bench.sweep.setup import PATHS
from bench.sweep.shapes import size_text

PEER = "#d9822b"
# By interface and whether it is ours: the label, the colour and the dashes.
SERIES = {
    ("python", True): ("tensorwire, Python", OURS, "none"),
    ("python", False): ("NIXL, Python", PEER, "none"),
    ("c", True): ("tensorwire, C", OURS, "5 4"),
    ("c", False): ("Bare system calls, C", TEXT, "5 4"),
}
# The axes: powers of two of a size in bytes, and powers of ten of a speed in GB/s.
SIZE_POWERS, SPEED_POWERS = range(6, 27, 4), range(-4, 3)
# The chart's measures, in pixels.
LEFT, TOP, PLOT_WIDTH, PLOT_HEIGHT, PANEL_WIDTH, LEGEND_STEP = 56, 34, 340, 280, 436, 190
BOTTOM = TOP + PLOT_HEIGHT


def draw(summaries: Sequence[Summary]) -> str:
    shapes: list[str] = []
    for index, path in enumerate(PATHS):
        left = LEFT + index * PANEL_WIDTH
        shapes += _axes(left, f"One piece on {path}, GB/s")
        for summary in summaries:
            if (summary.sheets[0].table, summary.sheets[0].path) == ("reads", path):
                shapes += (*_series(left, summary, False), *_series(left, summary, True))
    for index, (label, ink, dashes) in enumerate(SERIES.values()):
        x, y = LEFT + index * LEGEND_STEP, BOTTOM + 46
        shapes += (_line([(x, y - 4), (x + 24, y - 4)], ink, dashes), text(x + 30, y, label))
    title = "The speed of a read over its size; higher is faster"
    return svg(len(PATHS) * PANEL_WIDTH, BOTTOM + 56, title, shapes)


def _place(left: int, len_bytes: float, gb_per_s: float) -> tuple[float, float]:
    def share(power: float, powers: range) -> float:
        return (power - powers[0]) / (powers[-1] - powers[0])

    return (
        left + PLOT_WIDTH * share(math.log2(len_bytes), SIZE_POWERS),
        BOTTOM - PLOT_HEIGHT * share(math.log10(gb_per_s), SPEED_POWERS),
    )


def _axes(left: int, title: str) -> Iterator[str]:
    grid = f'stroke="{TEXT}" opacity="0.25"'
    yield text(left, TOP - 14, title, is_bold=True)
    for power in SIZE_POWERS:
        x = _place(left, 2**power, 1)[0]
        yield f'<path d="M{x:.0f} {TOP}V{BOTTOM}" {grid}/>'
        yield text(x - 18, BOTTOM + 18, size_text(2**power).replace(".0", ""))
    for power in SPEED_POWERS:
        y = _place(left, 1, 10**power)[1]
        yield f'<path d="M{left} {y:.0f}h{PLOT_WIDTH}" {grid}/>'
        yield text(left - 52, round(y) + 4, f"{10**power:g}")


def _series(left: int, summary: Summary, is_ours: bool) -> Iterator[str]:
    _, ink, dashes = SERIES[summary.sheets[0].interface, is_ours]
    points: dict[str, list[tuple[int, float]]] = {}
    for cell in summary.cells:
        if cell.shape.kind == "piece":
            time_ns = cell.ours_ns[cell.form] if is_ours else cell.peers_ns[cell.peer]
            point = cell.shape.len_bytes, cell.shape.len_bytes / time_ns
            points.setdefault(cell.name, []).append(point)
            x, y = _place(left, *point)
            yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2" fill="{ink}" opacity="0.5"/>'
    means = (map(geometric_mean, zip(*runs, strict=True)) for runs in points.values())
    yield _line([_place(left, *mean) for mean in means], ink, dashes)


def _line(points: Sequence[tuple[float, float]], ink: str, dashes: str) -> str:
    corners = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    paint = f'fill="none" stroke="{ink}" stroke-width="2" stroke-dasharray="{dashes}"'
    return f'<polyline points="{corners}" {paint}/>'
