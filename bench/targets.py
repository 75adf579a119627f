"""The project's speed and memory targets, as ratios within one run."""

from collections.abc import Iterator
from dataclasses import dataclass

from bench.contenders.tensorwire import MODES
from bench.results import Results

EXTRA_BYTES_MAX = 64 << 20
CALL_COST_MAX = 3.0
BYTES_PER_KEY_MAX = 600
COPIED_BY = {"yr-store": "C++, tuned threads copy", "yr-store-py": "Python, NumPy copies"}
# A contender, the one that it is held against, the workload, and the least ratio of their speeds.
SPEEDS = [
    ("tw-mapped", "copy", "bulk", 0.7),
    ("tw-mapped", "copy", "kv32", 0.7),
    ("tw-ordinary", "mpi-shm", "bulk", 0.9),
    ("tw-tcp", "mpi-tcp", "bulk", 0.9),
    *((f"py-{mode}", f"tw-{mode}", work, 0.9) for mode in MODES for work in ("bulk", "kv32")),
    *(
        ("tw-store", other, work, least)
        for other in COPIED_BY
        for work, least in {"bulk": 1.2, "kv32": 1.2, "kv4": 1.2, "small": 5}.items()
    ),
    *(
        ("tw-group-shm", "mpi-group-shm", work, least)
        for work, least in {"trip": 0.5, "a2a": 0.8, "allreduce": 1.0}.items()
    ),
    ("torch-tw", "torch-gloo", "allreduce", 2),
]


@dataclass(frozen=True)
class Verdict:
    subject: str
    wanted: str
    # Both are None where a figure was not measured.
    ratio: float | None
    met: bool | None


def verdicts(results: Results, large: Results) -> Iterator[Verdict]:
    for contender, other, workload, least in SPEEDS:
        ours, theirs = results.best(contender, workload), results.best(other, workload)
        ratio = theirs.time_ns / ours.time_ns if ours and theirs else None
        met = None if ratio is None else ratio >= least
        note = f" ({COPIED_BY[other]})" if other in COPIED_BY else ""
        yield Verdict(f"`{workload}`: {contender} / {other}{note}", f"at least {least}", ratio, met)
    yield _under("`batch`: (py-batch - tw-batch) / dlpack", CALL_COST_MAX, _call_cost(results))
    yield _under("Extra memory on either side / 64 MiB", 1.0, _extra_memory(results))
    yield _under("The same with large pools", 1.0, _extra_memory(large))
    yield _under(f"Memory for each stored key / {BYTES_PER_KEY_MAX} bytes", 1.0, _weight(results))


def _under(subject: str, bound: float, ratio: float | None) -> Verdict:
    return Verdict(subject, f"under {bound:g}", ratio, None if ratio is None else ratio < bound)


def _call_cost(results: Results) -> float | None:
    python, c = results.best("py-batch", "batch"), results.best("tw-batch", "batch")
    dlpack = results.best("dlpack", "batch")
    return (python.time_ns - c.time_ns) / dlpack.time_ns if python and c and dlpack else None


def _weight(results: Results) -> float | None:
    figure = results.best("tw-store-keys", "weight")
    return figure.bytes_per_key / BYTES_PER_KEY_MAX if figure else None


def _extra_memory(results: Results) -> float | None:
    figures = (
        results.best(f"tw-{mode}", workload)
        for mode in MODES
        for workload in ("bulk", "kv32", "kv4")
    )
    return max((max(f.extra_bytes) / EXTRA_BYTES_MAX for f in figures if f), default=None)
