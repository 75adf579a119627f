"""Takes the contenders in turn, several times over, so that a drifting machine favours none."""

import random
import sys
import time
from collections.abc import Sequence
from dataclasses import replace

from bench.contender import Contender
from bench.results import Results
from bench.worker import Size, UnavailableError, WorkerError, run_worker

# Whatever the budget: fewer have no median that an outlier leaves alone.
ROUNDS_MIN = 3
# After the first round, a workload keeps its two fastest variants if they are this close.
KEPT_VARIANTS_MAX = 2
KEPT_TIME_RATIO_MAX = 1.15


def run_rounds(
    contenders: Sequence[Contender], size: Size, round_count: int, budget_s: float = float("inf")
) -> Results:
    """Runs whole rounds only, and past `ROUNDS_MIN` none that would pass the budget."""
    results = Results()
    start = time.monotonic()
    for number in range(1, round_count + 1):
        round_start = time.monotonic()
        turns = [
            (contender, variant, workloads)
            for contender in contenders
            if number <= (contender.rounds_max or number)
            for variant in contender.variants
            if (workloads := _workloads_left(contender, variant, results))
        ]
        random.Random(number).shuffle(turns)
        for turn in turns:
            _take_turn(*turn, size, results)
        results.round_count = number
        now = time.monotonic()
        print(f"{size.pool_mib} MiB: round {number} ended at {now - start:.0f} s", file=sys.stderr)
        if number >= ROUNDS_MIN and (now - start) + (now - round_start) > budget_s:
            break
    return results


def _workloads_left(contender: Contender, variant: str, results: Results) -> list[str]:
    def is_kept(workload: str) -> bool:
        ranking = results.ranking(contender.name, workload)[:KEPT_VARIANTS_MAX]
        return any(
            figure.variant == variant and figure.time_ns <= KEPT_TIME_RATIO_MAX * ranking[0].time_ns
            for figure in ranking
        )

    workloads = contender.workloads_of(variant)
    return list(filter(is_kept, workloads)) if results.round_count else workloads


def _take_turn(
    contender: Contender, variant: str, workloads: list[str], size: Size, results: Results
) -> None:
    name, start = f"{contender.name} {variant}".strip(), time.monotonic()
    if name in results.failed:
        return
    size = replace(size, repeats=min(size.repeats, contender.repeats_max or size.repeats))
    try:
        for report in run_worker(contender.variants[variant], size, workloads):
            results.add(contender.name, variant, report)
    except UnavailableError as reason:
        results.skipped[name] = str(reason)
    except WorkerError as failure:
        # The other rows are still worth their minutes.
        results.failed[name] = str(failure)
        print(f"{name} failed: {failure}", file=sys.stderr)
    results.turn_seconds.setdefault(name, []).append(round(time.monotonic() - start, 2))
