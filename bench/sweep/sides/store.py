"""The steps of a turn at the store's table, which are the same for every store.

A writer puts every call's values under new keys. A reader in another process then asks whether they
exist, and fetches them into arrays that it has. Lists of keys and arrays exist beforehand.
"""

from collections.abc import Sequence

from bench.sweep.sides.pools import Pools
from bench.sweep.sides.side import Side

KEY_BYTES = 64


class Store(Side):
    def __init__(self, role: str, pool_bytes: int) -> None:
        self.role, self.pools = role, Pools(pool_bytes)

    def put(self, keys: list[str]) -> None:
        """From `arrays`, which lie at `addresses`."""
        raise NotImplementedError

    def exists(self, keys: list[str]) -> Sequence[object]:
        raise NotImplementedError

    def fetch(self, keys: list[str]) -> None:
        """Into `arrays`."""
        raise NotImplementedError

    def delete(self, keys: list[str]) -> None:
        raise NotImplementedError

    def prepare(self) -> None:
        pools, is_writer = self.pools, self.role == "writer"
        pools.lay_out(self.order)
        rows = pools.sources if is_writer else pools.targets
        self.arrays = [rows[row] for row in (pools.source_ids if is_writer else pools.target_ids)]
        self.addresses = [array.ctypes.data for array in self.arrays]
        # As long as the hashes that name a cache's blocks.
        calls = self.order.keys(self.order.shape.count)
        self.keys = [[key.ljust(KEY_BYTES, "x") for key in keys] for keys in calls]

    def write(self) -> dict[str, float]:
        if self.role != "writer":
            return {}
        return {"put": self.order.time(lambda index: self.put(self.keys[index]))}

    def read(self) -> dict[str, float]:
        if self.role != "reader":
            return {}
        pools, keys, answers = self.pools, self.keys, []

        def check_answer(index: int) -> None:
            if list(answers.pop()) != [True] * len(keys[index]):
                raise RuntimeError(f"a key of call {index} does not exist")

        exists_ns = self.order.time(
            lambda index: answers.append(self.exists(keys[index])), after=check_answer
        )
        fetch_ns = self.order.time(
            lambda index: self.fetch(keys[index]), pools.overwrite, pools.check
        )
        # Only the number of keys matters to `exists`, so one value of one size is enough.
        is_asked = self.order.shape.kind == "batch" or self.order.shape.name == "value-1"
        return {"fetch": fetch_ns} | ({"exists": exists_ns} if is_asked else {})

    def forget(self) -> None:
        for keys in self.keys if self.role == "writer" else ():
            self.delete(keys)
