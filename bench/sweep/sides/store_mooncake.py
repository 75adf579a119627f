"""Mooncake at the store's table. The store's memory lies in the side whose role is `holder`."""

import os

from bench.peers import import_peer
from bench.sweep.sides.side import serve
from bench.sweep.sides.store import Store

mooncake = import_peer("mooncake.store")

# For calls that take unregistered memory, which this makes none of.
STAGING_BYTES = 16 << 20


def check(status: int, what: str) -> None:
    """A get gives its number of bytes."""
    if status < 0:
        raise RuntimeError(f"{what} gave {status}")


class Mooncake(Store):
    def __init__(self, role: str, pool_bytes: int, holder: str, room_bytes: int) -> None:
        super().__init__(role, pool_bytes)
        master = f"127.0.0.1:{os.environ['BENCH_STORE_PORT']}"
        room_bytes = room_bytes if role == holder else 0
        self.store = mooncake.MooncakeDistributedStore()
        settings = ("127.0.0.1", "P2PHANDSHAKE", room_bytes, STAGING_BYTES, "tcp", "", master)
        check(self.store.setup(*settings), "setup")
        for pool in (self.pools.source, self.pools.target):
            check(self.store.register_buffer(pool.ctypes.data, pool.nbytes), "register_buffer")

    def put(self, keys: list[str]) -> None:
        size = self.order.shape.block_bytes
        if len(keys) == 1:
            check(self.store.put_from(keys[0], self.addresses[0], size), "a put")
        else:
            check(min(self.store.batch_put_from(keys, self.addresses, [size] * len(keys))), "a put")

    def exists(self, keys: list[str]) -> list[int]:
        return [self.store.is_exist(keys[0])] if len(keys) == 1 else self.store.batch_is_exist(keys)

    def fetch(self, keys: list[str]) -> None:
        size = self.order.shape.block_bytes
        if len(keys) == 1:
            check(self.store.get_into(keys[0], self.addresses[0], size), "a get")
        else:
            check(min(self.store.batch_get_into(keys, self.addresses, [size] * len(keys))), "a get")

    def delete(self, keys: list[str]) -> None:
        check(min(self.store.batch_remove(keys, force=True)), "batch_remove")

    def close(self) -> None:
        check(self.store.close(), "close")


if __name__ == "__main__":
    serve(Mooncake)
