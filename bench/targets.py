"""The project's speed, memory and scale targets, as ratios within one run."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bench import scale
from bench.contender import LARGE_WORKLOADS, STANDARD_WORKLOADS
from bench.contenders.scale import BESIDE_MODES
from bench.contenders.tensorwire import MODES
from bench.results import Results, Run

# The peers on each path.
SAME_MACHINE = ("mpi-shm", "nixl-shm")
TCP = ("mpi-tcp", "nixl-tcp", "mc-tcp")
STORES = ("yr-store", "yr-store-py", "mc-store")
# The least ratio of our speed to the best peer's, on each large workload.
OVER_BEST_PEER = [
    ("tw-mapped", SAME_MACHINE, 1.7),
    ("tw-ordinary", SAME_MACHINE, 1.0),
    ("tw-ring", SAME_MACHINE, 0.9),
    ("tw-tcp", TCP, 1.15),
]
OVER_STORES = {**dict.fromkeys(LARGE_WORKLOADS, 1.4), "small": 5.0}
# A contender, the one that it is held against, the workload, and the least ratio of their speeds.
SPEEDS = [
    ("tw-mapped", "copy", "bulk", 0.85),
    ("torch-tw", "torch-gloo", "allreduce", 2.0),
]
# A contender, the one that it is held against, the workload, and the largest ratio of their times.
TIMES = [
    *((f"tw-{mode}", "nixl-shm", "small", 1.0) for mode in ("mapped", "ordinary")),
    *((f"py-{mode}", "nixl-shm", "small", 4.0) for mode in ("mapped", "ordinary")),
    ("tw-tcp", "nixl-tcp", "small", 2.0),
    *((f"tw-group-{path}", f"mpi-group-{path}", "trip", 1.25) for path in ("shm", "tcp")),
    ("tw-group-shm", "mpi-group-shm", "a2a", 1.0),
    ("tw-group-shm", "mpi-group-shm", "allreduce", 0.6),
]
PYTHON_OVER_C_MIN = 0.95
EXTRA_BYTES_MAX = 64 << 20
CALL_COST_MAX = 3.0
STORED_KEY_BYTES_MAX = 600
IDLE_PERCENT_MAX = 0.2
GROWTH_MAX = 1.5
LISTED_KEY_BYTES_MAX = 400
# A small fetch that waited for a large one would take half of that one's time on average.
BESIDE_SHARE_MAX = 0.1
RELATIONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


@dataclass(frozen=True)
class Verdict:
    subject: str
    wanted: str
    # Both are None where a figure was not measured.
    ratio: float | None
    met: bool | None


def verdicts(run: Run) -> Iterator[Verdict]:
    yield from _speed_verdicts(run.results)
    yield from _cost_verdicts(run)
    yield from _scale_verdicts(run)


def speedup(results: Results, ours: str, theirs: str | None, workload: str) -> float | None:
    mine, other = results.best(ours, workload), results.best(theirs or "", workload)
    return other.time_ns / mine.time_ns if mine and other else None


def _judge(subject: str, ratio: float | None, relation: str, bound: float) -> Verdict:
    met = None if ratio is None else RELATIONS[relation](ratio, bound)
    return Verdict(subject, f"{relation} {bound:g}", ratio, met)


def _over(dividend: float | None, divisor: float | None) -> float | None:
    return dividend / divisor if dividend is not None and divisor else None


def _best_note(results: Results, peers: Sequence[str], workload: str, noun: str) -> str:
    missing = [peer for peer in peers if not results.best(peer, workload)]
    return f"best {noun}; {', '.join(missing)} not measured" if missing else f"best {noun}"


def _speed_verdicts(results: Results) -> Iterator[Verdict]:
    def speed(ours: str, theirs: str | None, work: str, least: float, note: str = "") -> Verdict:
        subject = f"`{work}`: speed of {ours} / {theirs or 'none'}{note and f' ({note})'}"
        return _judge(subject, speedup(results, ours, theirs, work), "at least", least)

    for ours, peers, least in OVER_BEST_PEER:
        for work in LARGE_WORKLOADS:
            note = _best_note(results, peers, work, "peer")
            yield speed(ours, results.fastest(peers, work), work, least, note)
    for work in STANDARD_WORKLOADS:
        best, note = results.fastest(STORES, work), _best_note(results, STORES, work, "store")
        for store in STORES:
            yield speed("tw-store", store, work, OVER_STORES[work], note if store == best else "")
    for ours, theirs, work, most in TIMES:
        ratio = speedup(results, theirs, ours, work)
        yield _judge(f"`{work}`: time of {ours} / {theirs}", ratio, "at most", most)
    yield from (speed(*target) for target in SPEEDS)
    for mode in MODES:
        for work in LARGE_WORKLOADS:
            figure = results.best(f"py-{mode}", work)
            subject = f"`{work}`: speed of py-{mode} / the same fetch from C"
            yield _judge(
                subject, figure.twin_ratio if figure else None, "at least", PYTHON_OVER_C_MIN
            )


def _cost_verdicts(run: Run) -> Iterator[Verdict]:
    results = run.results
    subject = "`batch`: time of (py-batch - tw-batch) / dlpack"
    yield _judge(subject, _call_cost(results), "under", CALL_COST_MAX)
    yield _judge("Extra memory on either side / 64 MiB", _extra_memory(results, "tw"), "under", 1)
    yield _judge("The same with tenfold pools", _extra_memory(run.tenfold, "scale"), "under", 1)
    weight = results.best("tw-store-keys", "weight")
    subject = f"Memory for each stored key / {STORED_KEY_BYTES_MAX} bytes"
    yield _judge(subject, _over(weight and weight.bytes_per_key, STORED_KEY_BYTES_MAX), "under", 1)
    for name, roles in {"peer": ["owner", "reader"], "node": ["node"]}.items():
        shares = (
            results.named(f"tw-idle-{path}", "idle", f"{role}_share")
            for path in ("shm", "tcp")
            for role in roles
        )
        percent = max((100 * share for share in shares if share is not None), default=None)
        yield _judge(f"An idle {name}, in % of a core", percent, "under", IDLE_PERCENT_MAX)


def _scale_verdicts(run: Run) -> Iterator[Verdict]:
    for cost in (*scale.KEYS, *scale.OTHERS):
        yield _judge(f"{cost.title}, tenfold / usual", cost.growth(run), "at most", GROWTH_MAX)
    for size, results in {"usual": run.usual, "tenfold": run.tenfold}.items():
        subject = f"Memory for each listed key / {LISTED_KEY_BYTES_MAX} bytes, {size} size"
        yield _judge(
            subject, _over(scale.KEY_BYTES.each(results), LISTED_KEY_BYTES_MAX), "under", 1
        )
        ratio = _over(scale.MGET.each(results), scale.LOOKUP.each(results))
        yield _judge(f"Speed of `exists` / Redis's `MGET`, {size} size", ratio, "at least", 1)
    for mode in BESIDE_MODES:
        name = f"scale-beside-{mode}"
        ratio = _over(*(run.tenfold.named(name, "beside", f) for f in ("p99_ns", "large_ns")))
        subject = f"`beside`, {MODES[mode]}: 99th percentile / the tenfold fetch's time"
        yield _judge(subject, ratio, "under", BESIDE_SHARE_MAX)


def _call_cost(results: Results) -> float | None:
    python, c = results.best("py-batch", "batch"), results.best("tw-batch", "batch")
    dlpack = results.best("dlpack", "batch")
    return (python.time_ns - c.time_ns) / dlpack.time_ns if python and c and dlpack else None


def _extra_memory(results: Results, prefix: str) -> float | None:
    figures = (results.best(f"{prefix}-{mode}", work) for mode in MODES for work in LARGE_WORKLOADS)
    weighed = (f for f in figures if f and f.rounds[0].reader_extra_bytes is not None)
    return max((max(f.extra_bytes) / EXTRA_BYTES_MAX for f in weighed), default=None)
