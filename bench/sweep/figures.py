"""A sweep's results, and the figures that they reduce to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean, median
from typing import Any

from bench.sweep.shapes import Shape

# On an EPYC a line goes there and back in about 100 ns through a common cache, and else in 450.
SHARED_TRIP_NS_MAX = 200


@dataclass(frozen=True)
class Cell:
    verb: str
    shape: Shape
    # Our time in each form, and the form that the ratio takes.
    ours_ns: dict[str, float]
    form: str
    # Each peer's time in each of its variants.
    peers_ns: dict[str, float]
    # A cache line's trip between two cores just before, where there are two.
    trip_ns: int | None = None

    @property
    def name(self) -> str:
        return f"{self.verb} {self.shape.name}".strip()

    @property
    def title(self) -> str:
        return f"`{self.verb}` of {self.shape.title}" if self.verb else self.shape.title

    @property
    def peer(self) -> str:
        """The fastest."""
        return min(self.peers_ns, key=self.peers_ns.__getitem__)

    def ratio_of(self, form: str) -> float:
        return self.peers_ns[self.peer] / self.ours_ns[form]

    @property
    def ratio(self) -> float:
        return self.ratio_of(self.form)


@dataclass(frozen=True)
class Sheet:
    """One table, from one interface on one path, in one run."""

    table: str
    interface: str
    path: str
    title: str
    seed: int
    cells: list[Cell]

    @property
    def has_ratios(self) -> bool:
        return all(cell.peers_ns for cell in self.cells)

    @property
    def mean(self) -> float:
        return geometric_mean(cell.ratio for cell in self.cells)

    def mean_of(self, form: str) -> float:
        return geometric_mean(cell.ratio_of(form) for cell in self.cells)

    @property
    def worst(self) -> Cell:
        return min(self.cells, key=lambda cell: cell.ratio)


@dataclass(frozen=True)
class Summary:
    """The same sheet from each run."""

    sheets: Sequence[Sheet]

    @property
    def mean(self) -> float:
        return median(sheet.mean for sheet in self.sheets)

    def mean_of(self, form: str) -> float:
        return median(sheet.mean_of(form) for sheet in self.sheets)

    @property
    def worst(self) -> Cell:
        """The median of the runs' worst cells; of an even number, the lower."""
        worsts = sorted((sheet.worst for sheet in self.sheets), key=lambda cell: cell.ratio)
        return worsts[(len(worsts) - 1) // 2]

    @property
    def cells(self) -> list[Cell]:
        return [cell for sheet in self.sheets for cell in sheet.cells]

    def losses(self) -> list[tuple[Cell, int]]:
        """For each cell that a peer won in any run: its worst run, and how many the peer won."""
        lost: dict[str, list[Cell]] = {cell.name: [] for cell in self.cells}
        for cell in self.cells:
            if cell.ratio < 1:
                lost[cell.name].append(cell)
        return [(min(runs, key=lambda c: c.ratio), len(runs)) for runs in lost.values() if runs]


@dataclass
class Sweep:
    conditions: dict[str, str] = field(default_factory=dict)
    sheets: list[Sheet] = field(default_factory=list)
    # Why a peer or a table did not run.
    skipped: dict[str, str] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    # Every cell of every table in every form, with a release build.
    is_full: bool = False

    def summaries(self) -> list[Summary]:
        by_place: dict[tuple[str, str, str], list[Sheet]] = {}
        for sheet in self.sheets:
            if sheet.has_ratios:
                by_place.setdefault((sheet.table, sheet.interface, sheet.path), []).append(sheet)
        return [Summary(sheets) for sheets in by_place.values()]

    @staticmethod
    def from_json(document: dict[str, Any]) -> "Sweep":
        def sheet_from(sheet: dict[str, Any]) -> Sheet:
            cells = [Cell(**c | {"shape": Shape(**c["shape"])}) for c in sheet["cells"]]
            return Sheet(**sheet | {"cells": cells})

        return Sweep(**document | {"sheets": [sheet_from(sheet) for sheet in document["sheets"]]})


def cache_sharing(cells: Iterable[Cell]) -> str:
    """In how many of these cells the two cores shared a cache."""
    shared = [cell.trip_ns <= SHARED_TRIP_NS_MAX for cell in cells if cell.trip_ns is not None]
    return f"{sum(shared)} of {len(shared)} cells" if shared else "unknown"
