"""tensorwire at the store's table."""

import tensorwire as tw
from bench.sweep.sides.side import serve
from bench.sweep.sides.store import Store


class Tensorwire(Store):
    def __init__(self, role: str, pool_bytes: int) -> None:
        super().__init__(role, pool_bytes)
        self.peer = tw.connect()

    def put(self, keys: list[str]) -> None:
        self.peer.put(dict(zip(keys, self.arrays, strict=True)))

    def exists(self, keys: list[str]) -> list[bool]:
        return self.peer.exists(keys)

    def fetch(self, keys: list[str]) -> None:
        self.peer.fetch(dict(zip(keys, self.arrays, strict=True)))

    def delete(self, keys: list[str]) -> None:
        self.peer.delete(keys)

    def close(self) -> None:
        self.peer.close()


if __name__ == "__main__":
    serve(Tensorwire)
