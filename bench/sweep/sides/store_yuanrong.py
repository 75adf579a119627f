"""openYuanrong at the store's table.

In the variant "buffers" the caller copies into and out of the store's buffers. In "set" the client
does the copy of a put, and a get gives bytes.
"""

import os

import numpy as np

from bench.peers import import_peer
from bench.sweep.sides.side import serve
from bench.sweep.sides.store import Store

datasystem = import_peer("yr.datasystem")

# A value starts 64 bytes into a page, and one long `memmove` to such an address runs at under half
# the speed of short ones.
PIECE_BYTES = 32 << 10
LONG_BYTES = 1 << 20


def copy_in(value: memoryview, array: np.ndarray) -> None:
    if len(array) < LONG_BYTES:
        value[:] = array.data
        return
    whole, count = np.frombuffer(value, np.uint8), len(array) // PIECE_BYTES
    end = count * PIECE_BYTES
    pieces = array[:end].reshape(count, PIECE_BYTES)
    pieces.take(np.arange(count), 0, whole[:end].reshape(pieces.shape), mode="clip")
    whole[end:] = array[end:]


class Yuanrong(Store):
    def __init__(self, role: str, pool_bytes: int) -> None:
        super().__init__(role, pool_bytes)
        port = int(os.environ["BENCH_STORE_PORT"])
        self.client = datasystem.KVClient("127.0.0.1", port, enable_exclusive_connection=True)
        self.client.init()

    def put(self, keys: list[str]) -> None:
        if self.order.variant == "buffers":
            buffers = self.client.mcreate(keys, [self.order.shape.block_bytes] * len(keys))
            for buffer, array in zip(buffers, self.arrays, strict=True):
                copy_in(memoryview(buffer.MutableData()).cast("B"), array)
            self.client.mset_buffer(buffers)
        elif len(keys) == 1:
            self.client.set(keys[0], self.arrays[0].data)
        elif failed := self.client.mset(keys, [array.data for array in self.arrays]):
            raise RuntimeError(f"mset: {len(failed)} keys failed")

    def exists(self, keys: list[str]) -> list[bool]:
        return self.client.exist(keys)

    def fetch(self, keys: list[str]) -> None:
        if self.order.variant == "buffers":
            buffers = self.client.get_read_only_buffers(keys)
            values = [buffer.immutable_data() for buffer in buffers]
        else:
            values = self.client.get(keys)
        for array, value in zip(self.arrays, values, strict=True):
            array.data[:] = memoryview(value).cast("B")

    def delete(self, keys: list[str]) -> None:
        if failed := self.client.delete(keys):
            raise RuntimeError(f"delete: {len(failed)} keys remain")

    def close(self) -> None:
        del self.client


if __name__ == "__main__":
    serve(Yuanrong)
