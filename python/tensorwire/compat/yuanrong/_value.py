"""A value as an ordered list of blobs, and the digest that stands for their sizes."""

import hashlib
from array import array
from collections.abc import Iterable
from typing import NamedTuple

import tensorwire as tw
from tensorwire._writes import Tracked

DIGEST_BYTES = 16
# The size of a lone blob is the size of its value, which the library checks.
ONE_BLOB = bytes(DIGEST_BYTES)

_ADDRESS_END = 2**60


class Value(NamedTuple):
    addresses: list[int]
    sizes: list[int]
    owner: object = None
    """Keeps the memory alive; None for raw addresses."""
    src_offset: int = 0
    """Where in each source blob a device read starts."""
    device: str = "cpu"
    tracked: Tracked | None = None
    """The torch tensors of a destination."""

    def view(self, owner: object) -> tw.View:
        """A view of the value's blobs in turn. `owner` must keep them alive."""
        view = tw.from_spans(self.addresses, self.sizes, device=self.device, owner=owner)
        view._tracked = self.tracked
        return view

    def digest(self) -> bytes:
        if len(self.sizes) == 1:
            return ONE_BLOB
        return hashlib.blake2b(array("Q", self.sizes), digest_size=DIGEST_BYTES).digest()

    def is_same_memory(self, other: "Value") -> bool:
        return (self.addresses, self.sizes) == (other.addresses, other.sizes)


def check(key: str, value: Value) -> None:
    addresses, sizes, src_offset = value.addresses, value.sizes, value.src_offset
    if not sizes:
        raise RuntimeError(f"key {key!r} has no blobs")
    if min(sizes) <= 0:
        raise RuntimeError(f"key {key!r} has a tensor or blob of {min(sizes)} bytes")
    if min(addresses) <= 0 or max(addresses) + sum(sizes) >= _ADDRESS_END:
        raise RuntimeError(f"key {key!r} has a blob at a null or impossible address")
    if src_offset < 0:
        raise RuntimeError(f"key {key!r} has the negative src_offset {src_offset}")


def by_digest(batch: Iterable[tuple[str, Value]]) -> dict[bytes, dict[str, Value]]:
    """Splits a batch into those that can share one `meta`."""
    groups: dict[bytes, dict[str, Value]] = {}
    for key, value in batch:
        groups.setdefault(value.digest(), {})[key] = value
    return groups
