"""The versions that one peer relays, each with the manifests by which a later run finds it."""

import threading
from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

import tensorwire as tw

# Copies of one model that stay on offer. An older one may be kept alive by nothing else.
_COPIES_MAX = 2


class Relay(NamedTuple):
    version: int
    keys: list[str]
    manifest_keys: list[str]
    memory: set[Hashable]


class Relays:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._standing: list[Relay] = []

    def begin(self, peer: tw.Peer, relay: Relay) -> None:
        """Before its tensors are fetched."""
        keys = set(relay.keys)
        copies = [other for other in self._standing if not keys.isdisjoint(other.keys)]
        surplus = copies[: max(0, len(copies) + 1 - _COPIES_MAX)]
        self._end(peer, lambda other: any(other is old for old in surplus))
        with self._lock:
            self._standing.append(relay)
        peer.get(relay.manifest_keys, version=relay.version, wait=0.0, relay=True)

    def end_in(self, peer: tw.Peer, memory: Callable[[], set[Hashable]]) -> None:
        """Before that memory changes, under whatever prefix it was relayed."""
        if self._standing:
            written = memory()
            self._end(peer, lambda relay: not relay.memory.isdisjoint(written))

    def withdraw(self, peer: tw.Peer, keys: Collection[str]) -> None:
        """Follows the peer's withdrawal of all versions of these keys."""
        self._end(peer, lambda relay: all(key in keys for key in relay.keys))

    def _end(self, peer: tw.Peer, is_over: Callable[[Relay], bool]) -> None:
        with self._lock:
            for relay in [relay for relay in self._standing if is_over(relay)]:
                peer.withdraw(relay.keys, version=relay.version, grace=0.0)
                self._standing = [other for other in self._standing if other is not relay]
                twins = [other for other in self._standing if other.version == relay.version]
                needed = {key for other in twins for key in other.manifest_keys}
                peer.withdraw(set(relay.manifest_keys) - needed, version=relay.version, grace=0.0)
