"""Reads from C, against the bare system calls. Each turn has fresh processes."""

from contextlib import ExitStack
from functools import partial

from bench.sweep.contest import Entrant, Table, Times, drawing
from bench.sweep.setup import Setup
from bench.sweep.shapes import MIB, Shape
from bench.sweep.tables.reads import READS, counts, headline
from bench.worker import Size, run_worker

# Up to this, the harness starts no second thread.
ONE_THREAD_BYTES = 2 * MIB
# A fresh process has yet to make its links and start its threads.
FRESH_WARMUPS = 4
BARE = {
    "shm": {"process_vm_readv": ["readv"]},
    "tcp": {"socket": ["loopback", "--mode=writev"], "splice": ["loopback", "--mode=splice"]},
}


def entrants(setup: Setup, path: str, _pool_bytes: int, held: ExitStack) -> list[Entrant]:
    variables = held.enter_context(setup.node(path))

    def turn(worker: list[str], shape: Shape) -> Times:
        command = [str(setup.workers / worker[0]), *worker[1:]]
        # Whole huge pages.
        pool_mib = 2 * (shape.len_bytes // (2 * MIB) + 1)
        warmups, repeats = counts(setup, shape)
        size = Size(pool_mib, FRESH_WARMUPS + warmups, 2 * repeats)
        return {"": run_worker(command, size, [shape.spelling], variables)[0].median_ns}

    def is_large(shape: Shape) -> bool:
        return shape.len_bytes > ONE_THREAD_BYTES

    found = [
        Entrant(form, True, partial(turn, ["tensorwire_sweep", f"--mode={path}-{form}"]))
        for form in setup.forms
    ]
    for name, worker in BARE[path].items() if setup.has_peers else ():
        with setup.optional(name):
            turn(worker, Shape("", "piece", 1, 64))
            found += [
                Entrant(name, False, partial(turn, worker)),
                Entrant(f"{name} x2", False, partial(turn, [*worker, "--threads=2"]), is_large),
            ]
    return found


TABLE = Table(
    "reads",
    "c",
    "Reads from C, against bare system calls",
    [family.kind for family in READS],
    drawing(READS),
    entrants,
    rounds=3,
    headline=headline,
)
