"""Takes a transfer engine, which reads by address, through the workloads."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Protocol, TypeVar

from bench.workers.harness import Job, Workload, lib, run_trial

T = TypeVar("T")


class Engine(Protocol):
    def start(self, pool: int, len_bytes: int, is_owner: bool) -> Any:
        """Registers the pool. The owner's result goes to the reader's `connect`."""

    def connect(self, owner: Any) -> None: ...

    def prepare(self, targets: list[int], sources: list[int], size: int) -> Callable[[int], object]:
        """Off the clock. The result reads `size` bytes from each source into its target."""


def addresses(work: Workload, pool: int, ids: int) -> list[int]:
    return [pool + block * work.block_bytes for block in work.ids(ids)]


def chunks(items: Sequence[T], count: int) -> Iterator[Sequence[T]]:
    return (items[first : first + count] for first in range(0, len(items), count))


def run_engine(job: Job, engine: Engine) -> None:
    """Forks the owner, so start no thread before `start`."""
    ours, theirs = multiprocessing.Pipe()
    fork = multiprocessing.get_context("fork")
    owner = fork.Process(target=_serve, args=(job, engine, theirs, ours), daemon=True)
    owner.start()
    theirs.close()
    with ours:
        target = lib.pool_new(job.pool_bytes)
        engine.start(target, job.pool_bytes, is_owner=False)
        source, announcement = ours.recv()
        engine.connect(announcement)
        lib.trials_init(owner.pid, target, 0)
        for work in job.workloads:
            targets = addresses(work, target, work.target_ids)
            sources = addresses(work, source, work.source_ids)
            run_trial(work, engine.prepare(targets, sources, work.block_bytes))
            lib.trial_report(b"")
    owner.join()
    if owner.exitcode:
        sys.exit(f"the owner exited with {owner.exitcode}")


def _serve(job: Job, engine: Engine, reader: Connection, inherited: Connection) -> None:
    inherited.close()
    source = lib.pool_fill(lib.pool_new(job.pool_bytes), job.pool_bytes)
    reader.send((source, engine.start(source, job.pool_bytes, is_owner=True)))
    with suppress(EOFError):
        reader.recv()
