"""Writes a sweep's tables into the pages that ask for them, and its chart beside the docs."""

from pathlib import Path

from bench.publish import SWEEP, main, write
from bench.sweep import chart, report
from bench.sweep.figures import Sweep

CHART = "docs/sweep.svg"
RUNS_MIN = 3


def publish(sweep: Sweep, root: Path) -> list[str]:
    if sweep.failures:
        raise ValueError(f"a table failed in this sweep: {sweep.failures[0]}")
    if sweep.skipped:
        raise ValueError(f"the sweep skipped {', '.join(sweep.skipped)}")
    if not sweep.is_full:
        raise ValueError("the sweep left out cells or had a debug build")
    summaries = sweep.summaries()
    if min((len(summary.sheets) for summary in summaries), default=0) < RUNS_MIN:
        raise ValueError(f"the figures are medians: sweep with --runs {RUNS_MIN}")
    headline = [
        summary
        for summary in summaries
        if (summary.sheets[0].table, summary.sheets[0].interface) == ("reads", "python")
    ]
    sections = {
        SWEEP: report.summary_table(headline, is_short=True),
        f"{SWEEP}-tables": report.summary_table(summaries),
        f"{SWEEP}-behind": report.losses_table(summaries),
        f"{SWEEP}-conditions": report.conditions_text(sweep),
    }
    charts = {CHART: chart.draw(summaries)}
    return write(root, sections, lambda name: name.startswith(SWEEP), charts)


if __name__ == "__main__":
    main("bench.sweep.publish", "sweep.json", Sweep.from_json, publish)
