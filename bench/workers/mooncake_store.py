"""Mooncake's store over TCP, through its Python client. `launch.py` starts this and the master.

The store's memory lies in the writer, so a put is a local copy and only the get crosses a socket.
Its lists are built off the clock.
"""

import os
from collections.abc import Sequence

from bench.peers import import_peer
from bench.workers.engines import addresses, chunks
from bench.workers.harness import Workload, parse_job, run_store
from bench.workers.mooncake_engine import BLOCKS_PER_CALL, check

mooncake = import_peer("mooncake.store")

# For calls that take unregistered memory, which this makes none of.
STAGING_BYTES = 16 << 20


class Client:
    def __init__(self, pool_bytes: int) -> None:
        self.pool_bytes, self.reader_pid, self.is_registered = pool_bytes, os.getpid(), False
        # Keys, and for each the addresses and the sizes of its blocks.
        self.calls: list[tuple[Sequence[str], list[Sequence[int]], list[list[int]]]] = []

    def connect(self) -> None:
        self.is_writer = os.getpid() != self.reader_pid
        # Room enough that it never evicts.
        room_bytes = max(4 * self.pool_bytes, 256 << 20) if self.is_writer else 0
        master = f"127.0.0.1:{os.environ['BENCH_STORE_PORT']}"
        self.store = mooncake.MooncakeDistributedStore()
        settings = ("127.0.0.1", "P2PHANDSHAKE", room_bytes, STAGING_BYTES, "tcp", "", master)
        check(self.store.setup(*settings), "setup")

    def prepare(self, work: Workload, pool: int, keys: list[str]) -> None:
        if not self.is_registered:
            check(self.store.register_buffer(pool, self.pool_bytes), "register_buffer")
            self.is_registered = True
        blocks = addresses(work, pool, work.source_ids if self.is_writer else work.target_ids)
        self.calls = []
        for index, part in enumerate(chunks(blocks, BLOCKS_PER_CALL)):
            if work.key_count == work.block_count:
                names = keys[index * BLOCKS_PER_CALL :][: len(part)]
                values = list(chunks(part, 1))
            else:
                names, values = [f"{keys[0][:-8]}{index:08}"], [part]
            self.calls.append((names, values, [[work.block_bytes] * len(v) for v in values]))

    def put(self) -> None:
        for call in self.calls:
            check(min(self.store.batch_put_from_multi_buffers(*call)), "a put")

    def get(self) -> None:
        for call in self.calls:
            # Each result is a number of bytes, or an error below 0.
            check(min(0, *self.store.batch_get_into_multi_buffers(*call)), "a get")

    def release(self) -> None:
        pass

    def forget(self) -> None:
        for names, _, _ in self.calls:
            check(min(self.store.batch_remove(names, force=True)), "batch_remove")

    def disconnect(self) -> None:
        check(self.store.close(), "close")


if __name__ == "__main__":
    job = parse_job([])
    run_store(job, Client(job.pool_bytes), int(os.environ["BENCH_STORE_PID"]))
