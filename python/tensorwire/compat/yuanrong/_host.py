"""The host namespace: values in the node's store.

A stored value is its blobs, followed by the digest of their sizes. The digest is also its `meta`,
with which a read refuses other sizes before it writes a byte. The one that arrives with the bytes
covers a value that was stored or replaced after that look.
"""

import ctypes
import functools
from collections.abc import Callable

import tensorwire as tw
from tensorwire.compat.yuanrong import _checks, _stamp, _value
from tensorwire.compat.yuanrong._future import Pending, ending_on_error
from tensorwire.compat.yuanrong._namespace import Namespace
from tensorwire.compat.yuanrong._params import Lifetime
from tensorwire.compat.yuanrong._value import DIGEST_BYTES, ONE_BLOB, Value

Commit = Callable[[list[str]], object]
"""Stores the slots of some keys."""


class Host(Namespace):
    prefix = "yuanrong/host/"

    def __init__(self, peer: tw.Peer, room_wait: float) -> None:
        super().__init__(peer)
        self._room_wait = room_wait
        # It holds running reads, which the library would cancel when their futures are dropped.
        self._reads = peer.queue()

    def put(self, keys: list[str], values: list[Value], lifetime: Lifetime) -> Pending:
        ops: list[tw.Op[tw.Receipt]] = []
        with ending_on_error(ops):
            for digest, group in _value.by_digest(zip(keys, values, strict=True)).items():
                op = self.peer.put_async(
                    {self.prefix + key: _source(value, digest) for key, value in group.items()},
                    meta=digest,
                    if_exists="keep",
                    evictable=lifetime.evictable,
                    ttl=lifetime.ttl,
                    wait=self._room_wait,
                )
                ops.append(op)

        def conclude() -> list[str]:
            if failures := self.failures(ops):
                raise _checks.failure(failures)
            return []

        return Pending(ops, conclude)

    def fetch(self, keys: list[str], values: list[Value], wait: float) -> Pending:
        names, digests = self.names(keys), [value.digest() for value in values]
        stats = self.peer.stat(names)
        for key, value, digest, stat in zip(keys, values, digests, stats, strict=True):
            if stat and (stat.meta, stat.nbytes) != (digest, sum(value.sizes) + DIGEST_BYTES):
                raise _other_sizes(key)
        trailers = ctypes.create_string_buffer(DIGEST_BYTES * len(keys))
        starts = range(0, len(trailers), DIGEST_BYTES)
        batch = [
            (name, view)
            for name, value, start in zip(names, values, starts, strict=True)
            for view in _targets(value, trailers, start)
        ]
        self._reads.poll()
        ops = [self.peer.fetch_async(batch, wait=wait, partial=True, queue=self._reads)]

        def conclude() -> list[str]:
            failures, arrived = self.failures(ops), trailers.raw
            for key, digest, start in zip(keys, digests, starts, strict=True):
                differs = key not in failures and not arrived.startswith(digest, start)
                if differs or isinstance(failures.get(key), tw.Mismatch):
                    raise _other_sizes(key)
            return _checks.batch_rule(keys, failures)

        return Pending(ops, conclude)

    def exist(self, keys: list[str]) -> list[bool]:
        return self.peer.exists(self.names(keys))

    def create(
        self, keys: list[str], sizes: list[int], lifetime: Lifetime
    ) -> tuple[list[memoryview], Commit]:
        """Slots in the store, each for a value of one blob."""
        wanted = {self.prefix + k: size + DIGEST_BYTES for k, size in zip(keys, sizes, strict=True)}
        slots = self.peer.create(wanted, wait=self._room_wait)
        memories = [slots[name].memoryview() for name in wanted]
        for memory in memories:
            memory[-DIGEST_BYTES:] = ONE_BLOB

        def commit(chosen: list[str]) -> None:
            evictable, ttl = lifetime
            slots.commit(self.names(chosen), meta=ONE_BLOB, evictable=evictable, ttl=ttl)

        return [memory[:-DIGEST_BYTES] for memory in memories], commit

    def pin(self, keys: list[str], wait: float) -> list[memoryview | None]:
        found = self.peer.pin(self.names(dict.fromkeys(keys)), wait=wait, partial=True)
        _checks.batch_rule(keys, self.by_key(found.failures))
        return [
            found[name].memoryview()[:-DIGEST_BYTES].toreadonly() if name in found else None
            for name in self.names(keys)
        ]


@functools.lru_cache(maxsize=1024)
def _trailer(digest: bytes, device: str) -> tuple[int, object]:
    """The address of a digest in that memory, since a view lies in one; and what keeps it alive."""
    if device == "cpu":
        buffer = ctypes.create_string_buffer(digest, DIGEST_BYTES)
        return ctypes.addressof(buffer), buffer
    tensor = tw.empty(DIGEST_BYTES, "uint8", device)
    tensor.copy_from(digest, stream=-1)
    return tensor.address, tensor


def _joined(value: Value, address: int, trailer: object) -> tw.View:
    addresses, sizes = [*value.addresses, address], [*value.sizes, DIGEST_BYTES]
    joined = Value(addresses, sizes, device=value.device, tracked=value.tracked)
    return joined.view((value.owner, trailer))


def _source(value: Value, digest: bytes) -> tw.View:
    return _joined(value, *_trailer(digest, value.device))


def _targets(value: Value, trailers: "ctypes.Array[ctypes.c_char]", start: int) -> list[tw.View]:
    """The digest lands in host memory, and so needs a view of its own beside a device's."""
    address = ctypes.addressof(trailers) + start
    if value.device == "cpu":
        return [_joined(value, address, trailers)]
    nbytes, trailer = sum(value.sizes), Value([address], [DIGEST_BYTES])
    return [
        _stamp.shard(value, value.owner, 0, nbytes + DIGEST_BYTES),
        _stamp.shard(trailer, trailers, nbytes, nbytes + DIGEST_BYTES),
    ]


def _other_sizes(key: str) -> RuntimeError:
    return RuntimeError(
        f"key {key!r} was stored with another number of blobs, or other sizes, than its destination"
    )
