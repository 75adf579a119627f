"""Writes a sweep as Markdown."""

from collections.abc import Sequence

from bench.sweep.figures import SHARED_TRIP_NS_MAX, Cell, Sheet, Summary, Sweep, cache_sharing
from bench.tables import duration, markdown


def sheet_text(sheet: Sheet) -> str:
    """Every cell, with the form that does not count beside the one that does."""
    has_forms = len(sheet.cells[0].ours_ns) > 1
    header = ["Cell", "", "Ours", "Form", "Peer", "", "Ratio", "Cache"]
    header += ["Other form", "Its ratio"] if has_forms else []
    rows = []
    for cell in sheet.cells:
        row = [cell.shape.name, cell.title, duration(cell.ours_ns[cell.form]), cell.form]
        if sheet.has_ratios:
            row += [duration(cell.peers_ns[cell.peer]), cell.peer, f"{cell.ratio:.2f}"]
        else:
            row += ["", "", ""]
        row.append(_cache(cell))
        for form in cell.ours_ns.keys() - {cell.form}:
            ratio = f"{cell.ratio_of(form):.2f}" if sheet.has_ratios else ""
            row += [duration(cell.ours_ns[form]), ratio]
        rows.append(row)
    text = f"\n### {sheet.title}, on `{sheet.path}`; seed {sheet.seed}\n\n{_filled(header, rows)}"
    if sheet.has_ratios:
        worst = f"{sheet.worst.ratio:.2f} ({sheet.worst.title})"
        text += f"\nGeometric mean {sheet.mean:.2f}, worst {worst}.\n"
    return text


def summary_table(summaries: Sequence[Summary], *, is_short: bool = False) -> str:
    header = ["Times the peer's speed", "Path", "Geometric mean", "Worst", "The worst cell"]
    header += ["Mean, all direct", "Mean, all listed", "Cores shared a cache in"]
    rows = []
    for summary in summaries:
        sheet, worst = summary.sheets[0], summary.worst
        row = [sheet.title, f"`{sheet.path}`", f"{summary.mean:.2f}", f"{worst.ratio:.2f}"]
        means = [
            f"{summary.mean_of(form):.2f}" if form in worst.ours_ns else ""
            for form in ("direct", "listed")
        ]
        rows.append([*row, worst.title, *means, cache_sharing(summary.cells)])
    width = 5 if is_short else None
    return _filled(header[:width], [row[:width] for row in rows])


def losses_table(summaries: Sequence[Summary]) -> str:
    """A table for each sheet in which a peer won a cell."""
    parts = []
    for summary in summaries:
        rows = [
            [
                cell.title,
                duration(cell.ours_ns[cell.form]),
                cell.peer,
                duration(cell.peers_ns[cell.peer]),
                f"{cell.ratio:.2f}",
                f"{run_count} of {len(summary.sheets)}",
            ]
            for cell, run_count in summary.losses()
        ]
        header = ["Cell, in its worst run", "Ours", "Peer", "Its time", "Ratio", "Runs behind"]
        if rows:
            sheet = summary.sheets[0]
            parts.append(f"{sheet.title}, on `{sheet.path}`:\n\n{markdown(header, rows)}")
    return "\n".join(parts) or "Nowhere in these runs.\n"


def conditions_text(sweep: Sweep) -> str:
    skipped = {f"Skipped {name}": why for name, why in sweep.skipped.items()}
    return "".join(f"- {name}: {value}\n" for name, value in (sweep.conditions | skipped).items())


def _cache(cell: Cell) -> str:
    if cell.trip_ns is None:
        return ""
    return "shared" if cell.trip_ns <= SHARED_TRIP_NS_MAX else "apart"


def _filled(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Leaves out the columns that are empty."""
    kept = [index for index in range(len(header)) if any(row[index] for row in rows)]
    return markdown([header[i] for i in kept], [[row[i] for i in kept] for row in rows])
