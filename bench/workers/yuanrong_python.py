"""The openYuanrong store through its Python client, with NumPy copying on the calling thread.

`launch.py` starts this and the servers. As in `yuanrong.cpp`, blocks are packed into one
value in place, and its lists are built, and its buffers released, off the clock.
"""

import os
import sys
from typing import Any

from bench.peers import import_peer
from bench.workers.harness import Workload, memory, parse_job, run_store

np, datasystem = import_peer("numpy"), import_peer("yr.datasystem")

# The call that puts, and the call that gets.
MODES = ("mcreate+buffers", "set+buffers", "set+get")
# A value starts 64 bytes into a page, and one long `memmove` to such an address runs at under half
# the speed of short ones. Out of the store, the long one is the faster.
PIECE_BYTES = 32 << 10


class Client:
    def __init__(self, mode: str) -> None:
        self.put_call, self.get_call = mode.split("+")
        self.buffers: list[Any] = []

    def connect(self) -> None:
        port = int(os.environ["BENCH_STORE_PORT"])
        self.client = datasystem.KVClient("127.0.0.1", port, enable_exclusive_connection=True)
        self.client.init()

    def prepare(self, work: Workload, pool: int, keys: list[str]) -> None:
        self.keys = keys
        self.sizes = [work.len_bytes // work.key_count] * work.key_count
        self.is_packed = work.key_count < work.block_count
        self.pool = np.asarray(memory(pool, work.len_bytes)).reshape(-1, work.block_bytes)
        source_ids = np.asarray(work.ids(work.source_ids))
        target_ids = np.asarray(work.ids(work.target_ids))
        if self.is_packed:
            # Where in the value each of the reader's blocks lies.
            self.places = np.argsort(target_ids)
        else:
            self.sources = [self.pool[block] for block in source_ids]
            self.targets = [self.pool[block] for block in target_ids]
        # The rows that the put gathers, and their order.
        self.gather = (self.pool, source_ids) if self.is_packed else None
        if work.block_count == 1 and work.len_bytes > PIECE_BYTES:
            pieces = self.pool.reshape(-1, PIECE_BYTES)
            self.gather = (pieces, np.arange(len(pieces), dtype=np.int64))

    def put(self) -> None:
        if self.put_call == "set":
            self.client.set(self.keys[0], self.sources[0].data)
            return
        self.buffers = self.client.mcreate(self.keys, self.sizes)
        values = [np.frombuffer(buffer.MutableData(), np.uint8) for buffer in self.buffers]
        if self.gather:
            rows, ids = self.gather
            # In its default mode, `take` fills a temporary and copies that to `out`.
            rows.take(ids, 0, values[0].reshape(rows.shape), mode="clip")
        else:
            for value, block in zip(values, self.sources, strict=True):
                value[...] = block
        self.client.mset_buffer(self.buffers)

    def get(self) -> None:
        if self.get_call == "get":
            self.buffers = fetched = self.client.get(self.keys)
        else:
            self.buffers = self.client.get_read_only_buffers(self.keys)
            fetched = [buffer.immutable_data() for buffer in self.buffers]
        values = [np.frombuffer(data, np.uint8) for data in fetched]
        if self.is_packed:
            values[0].reshape(self.pool.shape).take(self.places, 0, self.pool, mode="clip")
        else:
            for block, value in zip(self.targets, values, strict=True):
                block[...] = value

    def release(self) -> None:
        self.buffers = []

    def forget(self) -> None:
        self.release()
        if failed := self.client.delete(self.keys):
            raise RuntimeError(f"delete: {len(failed)} keys remain")

    def disconnect(self) -> None:
        del self.client


def main() -> None:
    job = parse_job(MODES)
    client = Client(job.mode.decode())
    if client.put_call == "set" and any(work.block_count > 1 for work in job.workloads):
        sys.exit("`set` takes only workloads of one block")
    run_store(job, client, int(os.environ["BENCH_STORE_PID"]))


if __name__ == "__main__":
    main()
