"""Draws the large workloads as bars, in plain SVG.

It has no background, and its colours are mid-tones, so it reads on light and on dark pages.
"""

from collections.abc import Iterator
from html import escape

from bench.results import Results

TEXT, OURS, PEER = "#747d88", "#2f7fe8", "#8c959f"
COLUMNS = {"bulk": "One piece", "kv32": "32 KiB blocks", "kv4": "4 KiB blocks"}
# Each panel has a scale of its own, shared by its columns.
PANELS = {
    "One machine": {
        "copy": "Limit: a copy in one process",
        "tw-mapped": "tensorwire, mapped memory",
        "tw-ordinary": "tensorwire, ordinary memory",
        "tw-ring": "tensorwire, ring only",
        "mpi-shm": "Open MPI",
        "nixl-shm": "NIXL",
    },
    "TCP on loopback": {
        "loopback": "Bare sockets",
        "tw-tcp": "tensorwire",
        "mpi-tcp": "Open MPI",
        "nixl-tcp": "NIXL",
        "mc-tcp": "Mooncake",
    },
    "Store, a put plus a get": {
        "tw-store": "tensorwire",
        "yr-store": "openYuanrong, tuned C++",
        "yr-store-py": "openYuanrong, Python",
        "mc-store": "Mooncake, TCP",
    },
}
LIMITS = ("copy", "loopback")
# The chart's measures, in pixels.
LABEL_WIDTH, COLUMN_WIDTH, BAR_WIDTH_MAX, BAR_HEIGHT, ROW_HEIGHT = 230, 210, 155, 14, 22
WIDTH = LABEL_WIDTH + len(COLUMNS) * COLUMN_WIDTH


def draw(results: Results) -> str:
    shapes, y = [], 0
    for title, labels in PANELS.items():
        rates = {
            (name, workload): figure.gb_per_s
            for name in labels
            for workload in COLUMNS
            if (figure := results.best(name, workload))
        }
        if not rates:
            continue
        y += ROW_HEIGHT
        shapes.append(text(0, y, f"{title}, GB/s", is_bold=True))
        shapes += (text(_left(work), y, heading) for work, heading in COLUMNS.items())
        shapes.append(f'<path d="M0 {y + 7}H{WIDTH}" stroke="{TEXT}" opacity="0.4"/>')
        y += 6
        for name, label in labels.items():
            if own := {work: rate for (row, work), rate in rates.items() if row == name}:
                y += ROW_HEIGHT
                shapes += _row(y, name, label, own, BAR_WIDTH_MAX / max(rates.values()))
        y += ROW_HEIGHT // 2
    return svg(WIDTH, y, "GB/s of tensorwire and its peers; longer is faster", shapes)


def svg(width: int, height: int, title: str, shapes: list[str]) -> str:
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13" role="img">',
            f"<title>{title}</title>",
            *shapes,
            "</svg>\n",
        ]
    )


def _left(workload: str) -> int:
    return LABEL_WIDTH + list(COLUMNS).index(workload) * COLUMN_WIDTH


def _row(y: int, name: str, label: str, rates: dict[str, float], pixels: float) -> Iterator[str]:
    is_ours = name.startswith("tw-")
    ink, paint = (OURS, f'fill="{OURS}"') if is_ours else (TEXT, f'fill="{PEER}"')
    if name in LIMITS:
        paint = f'fill="none" stroke="{PEER}"'
    yield text(0, y, label, ink)
    for workload, rate in rates.items():
        x, width = _left(workload), rate * pixels
        yield f'<rect x="{x}" y="{y - 12}" width="{width:.1f}" height="{BAR_HEIGHT}" {paint}/>'
        yield text(x + width + 6, y, f"{rate:.{1 if rate >= 1 else 2}f}", ink, is_ours)


def text(x: float, y: int, words: str, ink: str = TEXT, is_bold: bool = False) -> str:
    weight = ' font-weight="bold"' if is_bold else ""
    return f'<text x="{x:.0f}" y="{y}" fill="{ink}"{weight}>{escape(words)}</text>'
