"""Collects the workers' reports and reduces them to one figure for each cell of the table."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from bench.worker import Report


@dataclass(frozen=True)
class Figure:
    """One variant on one workload, with a report from each round."""

    variant: str
    rounds: list[Report]

    @property
    def time_ns(self) -> float:
        return median(report.median_ns for report in self.rounds)

    @property
    def gb_per_s(self) -> float:
        return self.rounds[0].len_bytes / self.time_ns

    @property
    def spread(self) -> float:
        """The range of the rounds' times, over their median."""
        times = [report.median_ns for report in self.rounds]
        return (max(times) - min(times)) / self.time_ns

    @property
    def cpu_s_per_gb(self) -> float:
        return median(report.cpu_s_per_gb or 0.0 for report in self.rounds)

    @property
    def extra_bytes(self) -> tuple[int, int]:
        """The highest of any round, in the reader and in the owner."""
        return (
            max(report.reader_extra_bytes or 0 for report in self.rounds),
            max(report.owner_extra_bytes or 0 for report in self.rounds),
        )

    @property
    def bytes_per_key(self) -> float:
        """The highest of any round."""
        return max(report.bytes_per_key or 0.0 for report in self.rounds)

    @property
    def twin_ratio(self) -> float | None:
        """The median over the repeats of all rounds."""
        ratios = [ratio for report in self.rounds for ratio in report.twin_ratios]
        return median(ratios) if ratios else None

    @property
    def paths(self) -> list[str]:
        return sorted({report.path for report in self.rounds if report.path})

    def named(self, name: str) -> float:
        """The median over the rounds of one of a report's `figures`."""
        return median(report.figures[name] for report in self.rounds)


@dataclass
class Results:
    # By contender, workload and variant.
    reports: dict[str, dict[str, dict[str, list[Report]]]] = field(default_factory=dict)
    # The reason, by contender and variant.
    skipped: dict[str, str] = field(default_factory=dict)
    # The error, likewise. Any fails the run.
    failed: dict[str, str] = field(default_factory=dict)
    # How long each turn took, likewise.
    turn_seconds: dict[str, list[float]] = field(default_factory=dict)
    round_count: int = 0

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Results":
        results = cls(**{**document, "reports": {}})
        for contender, workloads in document["reports"].items():
            for variants in workloads.values():
                for variant, rounds in variants.items():
                    for report in rounds:
                        results.add(contender, variant, Report(**report))
        return results

    def add(self, contender: str, variant: str, report: Report) -> None:
        variants = self.reports.setdefault(contender, {}).setdefault(report.workload, {})
        variants.setdefault(variant, []).append(report)

    def why_skipped(self, contender: str) -> str | None:
        reasons = (why for name, why in self.skipped.items() if name.split()[0] == contender)
        return next(reasons, None)

    def ranking(self, contender: str, workload: str) -> list[Figure]:
        """The variants that have run in the most rounds, the fastest first."""
        variants = self.reports.get(contender, {}).get(workload, {})
        most = max(map(len, variants.values()), default=0)
        figures = (Figure(name, rounds) for name, rounds in variants.items() if len(rounds) == most)
        return sorted(figures, key=lambda figure: figure.time_ns)

    def best(self, contender: str, workload: str) -> Figure | None:
        return next(iter(self.ranking(contender, workload)), None)

    def fastest(self, contenders: Iterable[str], workload: str) -> str | None:
        times = {name: f.time_ns for name in contenders if (f := self.best(name, workload))}
        return min(times, key=times.__getitem__, default=None)

    def named(self, contender: str, workload: str, name: str) -> float | None:
        figure = self.best(contender, workload)
        return figure.named(name) if figure else None


@dataclass
class Run:
    """All that `results.json` holds, but for the verdicts, which follow from it."""

    conditions: dict[str, str] = field(default_factory=dict)
    results: Results = field(default_factory=Results)
    # The scale rows, with the usual pools and with ten times those.
    usual: Results = field(default_factory=Results)
    tenfold: Results = field(default_factory=Results)
    # Whether it had full pools and an optimised library.
    is_full: bool = False

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Run":
        parts = (Results.from_json(document[name]) for name in ("results", "usual", "tenfold"))
        return cls(document["conditions"], *parts, is_full=document["is_full"])

    @property
    def failures(self) -> list[str]:
        return [
            e for part in (self.results, self.usual, self.tenfold) for e in part.failed.values()
        ]
