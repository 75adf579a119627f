"""Takes the contenders in turn, several times over, so that a drifting machine favours none."""

import random
import statistics
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import groupby

from bench.contender import Contender
from bench.results import Results
from bench.worker import Size, UnavailableError, WorkerError, run_worker
from bench.workers.launch import home_of

# A contender, one of its variants, and the workloads.
Turn = tuple[Contender, str, list[str]]

# Whatever the budget: fewer have no median that an outlier leaves alone.
ROUNDS_MIN = 3
# Later rounds are for the contests whose turns are all this short, so that many of them fit.
QUICK_TURN_S = 5.0
# After the first round, a workload keeps its two fastest variants if they are this close.
KEPT_VARIANTS_MAX = 2
KEPT_TIME_RATIO_MAX = 1.15


def run_rounds(
    contenders: Sequence[Contender], size: Size, round_count: int, budget_s: float | None = None
) -> Results:
    """With a budget, rounds past `ROUNDS_MIN` are for quick contests, and must fit in it."""
    results = Results()
    start = time.monotonic()
    for number in range(1, round_count + 1):
        contenders = _running_in(number, contenders)
        left_s = None
        if number > ROUNDS_MIN and budget_s is not None:
            left_s = budget_s - (time.monotonic() - start)
            # Rivals stop together, or a drift in the later rounds would reach only some of them.
            slow = {c.contest for c in contenders if not _is_quick(c, results)}
            contenders = [c for c in contenders if c.contest not in slow]
        turns = [
            (contender, variant, workloads)
            for contender in contenders
            for variant in contender.variants
            if (workloads := _workloads_left(contender, variant, results))
        ]
        planned_s = sum(_turn_s(contender, variant, results) for contender, variant, _ in turns)
        if not turns or (left_s is not None and planned_s > left_s):
            break
        _take_turns(_in_order(turns, seed=number), size, results)
        results.round_count = number
        elapsed_s = time.monotonic() - start
        print(f"{size.pool_mib} MiB: round {number} ended at {elapsed_s:.0f} s", file=sys.stderr)
    return results


def run_scale(
    contenders: Sequence[Contender], sizes: Sequence[Size], round_count: int
) -> list[Results]:
    """The results for each size. A row takes its sizes back to back, since they are compared."""
    by_size = [Results() for _ in sizes]
    start = time.monotonic()
    for number in range(1, round_count + 1):
        for contender in _running_in(number, contenders):
            for size, results in zip(sizes, by_size, strict=True):
                _take_turn(contender, "", list(contender.workloads), size, results)
        print(f"scale: round {number} ended at {time.monotonic() - start:.0f} s", file=sys.stderr)
    return by_size


def _running_in(number: int, contenders: Sequence[Contender]) -> list[Contender]:
    return [contender for contender in contenders if number <= (contender.rounds_max or number)]


def _in_order(turns: Sequence[Turn], seed: int) -> list[Turn]:
    """Shuffled, but rivals run together, since the machine's speed can change within a round."""
    shuffled = random.Random(seed).sample(turns, len(turns))
    contests = [contender.contest for contender, _, _ in shuffled]
    servers = [
        contender.shared_servers or place for place, (contender, _, _) in enumerate(shuffled)
    ]
    places = sorted(
        range(len(turns)), key=lambda at: (contests.index(contests[at]), servers.index(servers[at]))
    )
    return [shuffled[place] for place in places]


def _take_turns(turns: Sequence[Turn], size: Size, results: Results) -> None:
    for peer_folder, neighbours in groupby(turns, lambda turn: turn[0].shared_servers):
        with ExitStack() as held:
            if peer_folder:
                # Each turn then tries for itself, and reports the reason.
                with suppress(UnavailableError, OSError):
                    held.enter_context(home_of(peer_folder, size.pool_mib, needs_server=True))
            failure_count = len(results.failed)
            for turn in neighbours:
                _take_turn(*turn, size, results)
                if len(results.failed) > failure_count:
                    # The servers may be the cause, so the other turns start their own.
                    held.close()


def _turn_name(contender: Contender, variant: str) -> str:
    return f"{contender.name} {variant}".strip()


def _turn_s(contender: Contender, variant: str, results: Results) -> float:
    return statistics.median(results.turn_seconds.get(_turn_name(contender, variant), [0]))


def _is_quick(contender: Contender, results: Results) -> bool:
    return not contender.shared_servers and all(
        _turn_s(contender, variant, results) < QUICK_TURN_S for variant in contender.variants
    )


def _workloads_left(contender: Contender, variant: str, results: Results) -> list[str]:
    def is_kept(workload: str) -> bool:
        ranking = results.ranking(contender.name, workload)[:KEPT_VARIANTS_MAX]
        return any(
            figure.variant == variant and figure.time_ns <= KEPT_TIME_RATIO_MAX * ranking[0].time_ns
            for figure in ranking
        )

    workloads = contender.workloads_of(variant)
    runs_all = contender.keeps_variants or not results.round_count
    return workloads if runs_all else list(filter(is_kept, workloads))


def _take_turn(
    contender: Contender, variant: str, workloads: list[str], size: Size, results: Results
) -> None:
    name, start = _turn_name(contender, variant), time.monotonic()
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
