"""Writes a sweep's tables into the pages that ask for them, and its chart beside the docs."""

import argparse
import json
import sys
from pathlib import Path

from bench.publish import SWEEP, write
from bench.sweep import chart, report
from bench.sweep.figures import Sweep
from bench.workers.launch import CHECKOUT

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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m bench.sweep.publish", description=__doc__)
    parser.add_argument("results", type=Path, help="a sweep.json from `make bench-sweep`")
    path = parser.parse_args().results
    try:
        written = publish(Sweep.from_json(json.loads(path.read_text())), CHECKOUT)
    except (KeyError, TypeError) as cause:
        sys.exit(f"{path} is not the sweep.json of this benchmark: {cause!r}")
    except (OSError, ValueError) as cause:
        sys.exit(f"cannot publish {path}: {cause}")
    print(f"wrote {', '.join(written)}")


if __name__ == "__main__":
    main()
