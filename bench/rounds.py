"""Takes the contenders in turn, several times over, so that a drifting machine favours none."""

import random
import sys
import time
from collections.abc import Sequence

from bench.contender import Contender
from bench.results import Results
from bench.worker import Size, UnavailableError, run_worker


def run_rounds(
    contenders: Sequence[Contender], size: Size, round_count: int, budget_s: float = float("inf")
) -> Results:
    """Runs whole rounds only: at least one, and no further one that would pass the budget."""
    results = Results()
    turns = [(c, variant) for c in contenders for variant in c.variants if c.workloads_of(variant)]
    start = time.monotonic()
    for number in range(1, round_count + 1):
        random.Random(number).shuffle(turns)
        for contender, variant in turns:
            _take_turn(contender, variant, size, results)
        results.round_count = number
        elapsed_s = time.monotonic() - start
        print(f"{size.pool_mib} MiB: round {number} ended at {elapsed_s:.0f} s", file=sys.stderr)
        if elapsed_s / number * (number + 1) > budget_s:
            break
    return results


def _take_turn(contender: Contender, variant: str, size: Size, results: Results) -> None:
    try:
        workloads = contender.workloads_of(variant)
        for report in run_worker(contender.variants[variant], size, workloads):
            results.add(contender.name, variant, report)
    except UnavailableError as reason:
        results.skipped[f"{contender.name} {variant}".strip()] = str(reason)
