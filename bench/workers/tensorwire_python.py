"""tensorwire through its Python package, step for step as `tensorwire.c`.

`batch` fetches into torch tensors, and `small` into a NumPy array, that exist beforehand, as a
program's do. Finding their memory is on the clock. Each large fetch is followed by its twin from C.
"""

import ctypes
import importlib
import multiprocessing
import os
import secrets
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

import tensorwire as tw
from bench.contender import LARGE_WORKLOADS
from bench.workers.harness import Job, Workload, lib, load, memory, parse_job, run_trial
from bench.workers.torch_tensors import torch_blocks

COUNTERS = ("inline_bytes", "mapped_bytes", "readv_bytes", "streamed_bytes")


def transport_of(job: Job) -> str:
    return "tcp" if job.mode == b"tcp" else "shm"


def with_twins(work: Workload) -> Workload:
    """Counts the fetches from C too, which take the later half of the keys."""
    both = Workload.from_buffer_copy(work)
    both.transfer_count *= 2 if work.name.decode() in LARGE_WORKLOADS else 1
    return both


def keys_by_transfer(work: Workload) -> list[list[str]]:
    name, count = work.name.decode(), work.key_count
    return [
        [f"{name}/{transfer * count + index}" for index in range(count)]
        for transfer in range(work.transfer_count)
    ]


def view_maker(work: Workload, pool: int, ids: memoryview) -> Callable[[], Sequence[object]]:
    size = work.block_bytes
    if work.key_count < work.block_count:
        pages = tw.from_pointer(pool, (work.block_count, size), "uint8")
        return lambda: [tw.blocks(pages, ids)]
    return lambda: [tw.from_pointer(pool + block * size, (size,), "uint8") for block in ids]


def serve(job: Job, reader: Connection, inherited: Connection) -> None:
    inherited.close()
    tensor = tw.empty(job.pool_bytes, "uint8") if job.mode == b"mapped" else None
    source = lib.pool_new(job.pool_bytes) if tensor is None else tensor.address
    lib.pool_fill(source, job.pool_bytes)
    with tw.Node() as node, tw.connect(node.address, transports=[transport_of(job)]) as peer:
        for work in job.workloads:
            views = view_maker(work, source, work.ids(work.source_ids))()
            for keys in keys_by_transfer(with_twins(work)):
                peer.publish(dict(zip(keys, views, strict=True)))
        reader.send(node.address)
        with suppress(EOFError):
            reader.recv()


def fetcher(work: Workload, peer: tw.Peer, target: int) -> Callable[[int], object]:
    keys, ids = keys_by_transfer(work), work.ids(work.target_ids)
    if work.key_count > 1:
        tensors = torch_blocks(memory(target, work.len_bytes), work.block_bytes, ids)
        batches = [dict(zip(names, tensors, strict=True)) for names in keys]
        return lambda index: peer.fetch(batches[index])
    if work.name == b"small":
        array = importlib.import_module("numpy").frombuffer(memory(target, work.len_bytes), "uint8")
        return lambda index: peer.fetch({keys[index][0]: array})
    views = view_maker(work, target, ids)
    return lambda index: peer.fetch({keys[index][0]: views()[0]})


def twin_of(work: Workload, peer: tw.Peer, target: int) -> Callable[[int], object] | None:
    keys = [
        names[0].encode() for names in keys_by_transfer(with_twins(work))[work.transfer_count :]
    ]
    if not keys:
        return None
    fetch = load("libtwin.so").twin_fetch
    return lambda index: fetch(ctypes.byref(work), peer._id, keys[index], ctypes.c_void_p(target))


def measure(
    job: Job, work: Workload, peer: tw.Peer, target: int, fetch: Callable[[int], object]
) -> None:
    before = peer.stats().transports[transport_of(job)]
    run_trial(work, fetch, twin_of(work, peer, target))
    after = peer.stats().transports[transport_of(job)]
    moved = (getattr(after, name) - getattr(before, name) for name in COUNTERS)
    lib.trial_report(lib.path_check(with_twins(work), job.mode, *moved))


def main() -> None:
    job = parse_job(["mapped", "ordinary", "ring", "tcp"])
    os.environ["TENSORWIRE_TOKEN"] = secrets.token_hex(16)
    ours, theirs = multiprocessing.Pipe()
    owner = multiprocessing.get_context("fork").Process(target=serve, args=(job, theirs, ours))
    owner.start()
    theirs.close()
    if job.mode == b"ring":
        os.environ["TENSORWIRE_SHM_READV"] = "0"
    with ours, tw.connect(ours.recv(), transports=[transport_of(job)]) as peer:
        target = lib.pool_new(job.pool_bytes)
        fetchers = [fetcher(work, peer, target) for work in job.workloads]
        lib.trials_init(owner.pid, target, job.pool_bytes if job.mode == b"mapped" else 0)
        for work, fetch in zip(job.workloads, fetchers, strict=True):
            measure(job, work, peer, target, fetch)
    owner.join()
    if owner.exitcode:
        sys.exit(f"the owner exited with {owner.exitcode}")


if __name__ == "__main__":
    main()
