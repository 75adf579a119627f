"""Collects the workers' reports and reduces them to one figure for each cell of the table."""

from dataclasses import dataclass, field
from statistics import median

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
    def paths(self) -> list[str]:
        return sorted({report.path for report in self.rounds if report.path})


@dataclass
class Results:
    # By contender, workload and variant.
    reports: dict[str, dict[str, dict[str, list[Report]]]] = field(default_factory=dict)
    # The reason, by contender and variant.
    skipped: dict[str, str] = field(default_factory=dict)
    round_count: int = 0

    def add(self, contender: str, variant: str, report: Report) -> None:
        variants = self.reports.setdefault(contender, {}).setdefault(report.workload, {})
        variants.setdefault(variant, []).append(report)

    def why_skipped(self, contender: str) -> str | None:
        reasons = (why for name, why in self.skipped.items() if name.split()[0] == contender)
        return next(reasons, None)

    def best(self, contender: str, workload: str) -> Figure | None:
        variants = self.reports.get(contender, {}).get(workload, {})
        figures = (Figure(variant, rounds) for variant, rounds in variants.items())
        return min(figures, key=lambda figure: figure.time_ns, default=None)
