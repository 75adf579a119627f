"""What one peer has published under one prefix, and how the next version replaces it."""

import logging
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import tensorwire as tw
from tensorwire._errors import batch_error
from tensorwire._weights.entries import Entry
from tensorwire._weights.membership import Membership
from tensorwire._weights.records import Manifest, key_of, withdraw_quietly
from tensorwire._weights.runs import Run, Step
from tensorwire._weights.snapshot import snapshot

_log = logging.getLogger("tensorwire")


@dataclass(frozen=True)
class Params:
    """The options of `publish_state_dict`."""

    run: Run
    version: int
    copy: bool
    dtype: Any
    keep: int
    replica: bool | None
    grace: float | None
    meta: bytes


@dataclass
class _Publication:
    version: int
    manifest_key: str
    memory: dict[str, Hashable]
    """The keys that are still on offer, each with the caller's memory, or None for a copy."""
    is_contested: bool
    """Its manifest then outlasts a withdrawal, so that no slower rank offers other statistics."""


def _is_part(entry: Entry) -> bool:
    """Whether other ranks hold the rest of its tensor."""
    if isinstance(entry.memory, tw.View):
        return entry.memory.shape != entry.memory.whole_shape
    return entry.box is not None and tuple(entry.memory.shape) != entry.box.of


def _has_elements(entry: Entry) -> bool:
    is_shaped = entry.is_tensor or isinstance(entry.memory, tw.View)
    return not is_shaped or all(entry.memory.shape)


class _Offers:
    """One call's views, by what other ranks may offer under the same keys."""

    def __init__(self, entries: dict[str, Entry], params: Params) -> None:
        self.sole: dict[str, object] = {}
        self.replicas: dict[str, object] = {}
        # Every rank has these, and they may differ. The first rank's are everyone's.
        self.contested: dict[str, object] = {}
        self.memory: dict[str, Hashable] = {}

        tied = defaultdict[Hashable, list[Entry]](list)
        for entry in entries.values():
            tied[entry.identity].append(entry)
        has_dtensors = any(entry.box for entry in entries.values())
        for identity, names in tied.items():
            first = names[0]
            is_copy = params.copy or first.needs_copy
            view = snapshot(first, params.dtype) if is_copy else first.view(first.memory)
            batch = self._batch_of(first, params.replica, has_dtensors)
            # Every name is offered, for readers whose weights are not tied; that moves no bytes.
            for entry in names:
                batch[entry.key] = view
                self.memory[entry.key] = None if is_copy else identity
        ties = [[entry.key for entry in names] for names in tied.values() if len(names) > 1]
        objects = [key for key, entry in entries.items() if entry.memory is None]
        self.manifest = Manifest(list(entries), ties, objects)

    def _batch_of(
        self, entry: Entry, replica: bool | None, has_dtensors: bool
    ) -> dict[str, object]:
        if replica is None and entry.box is None:
            return self.contested if has_dtensors and not _is_part(entry) else self.sole
        if not (entry.box.replicated if replica is None and entry.box else replica):
            return self.sole
        return self.contested if entry.is_buffer and not _is_part(entry) else self.replicas


class Publisher:
    def __init__(self, prefix: str) -> None:
        self._prefix, self._lock = prefix, threading.Lock()
        self._membership = Membership(prefix)
        self._generation: int | None = None
        self._standing: list[_Publication] = []

    def publish(self, peer: tw.Peer, entries: dict[str, Entry], params: Params) -> tw.Receipt:
        if not entries:
            return tw.Receipt(0, [], {}, {})
        # The copies come first, so that little time passes between entering a run and offering.
        offers, version = _Offers(entries, params), params.version
        has_shards = any(map(_is_part, entries.values()))
        sole = [key for key in offers.sole if _has_elements(entries[key])]
        step = Step(params.run, version, entries.keys(), sole, has_shards, bool(params.replica))
        with self._lock:
            generation = self._membership.enter(peer, step)
            if generation is None:
                _log.warning("version %d is not offered: its run has stepped back since", version)
                return tw.Receipt(0, [], {}, {})
            if generation != self._generation:
                # The publications of the earlier generation have been deleted.
                self._generation, self._standing = generation, []
            for older in self._standing:
                overwritten = [
                    k for k, m in older.memory.items() if m and offers.memory.get(k) == m
                ]
                self._withdraw(peer, older, overwritten, grace=0.0)

            manifest_key = key_of(self._prefix, f"{generation}-{offers.manifest.digest}")
            try:
                self._offer(peer, offers, manifest_key, params)
                self._membership.confirm(peer, step)
            except BaseException:
                # Half a state dict serves nobody, and would stand in the way of another try.
                withdraw_quietly(peer, [*entries, manifest_key], version)
                raise
            self._standing.append(
                _Publication(version, manifest_key, offers.memory, bool(offers.contested))
            )
            self._keep_newest(peer, entries, params)
        return tw.Receipt(0, [], dict.fromkeys(entries, version), {})

    def withdraw(self, peer: tw.Peer, keys: Iterable[str]) -> None:
        """Follows the peer's withdrawal of all versions of these keys."""
        with self._lock:
            for publication in self._standing:
                for key in keys:
                    publication.memory.pop(key, None)
            self._end_empty(peer, keep=len(self._standing))

    def is_offering(self) -> bool:
        return bool(self._standing)

    def _offer(self, peer: tw.Peer, offers: _Offers, manifest_key: str, params: Params) -> None:
        def start(batch: dict[str, object], replica: bool, meta: bytes) -> tw.Op[tw.Receipt]:
            return peer.publish_async(
                batch, version=params.version, replica=replica, meta=meta, partial=True
            )

        def publishers(look: bool) -> Mapping[str, int]:
            return self._membership.publishers(peer, params.version, look=look)

        earlier = publishers(look=False) if offers.contested else {}
        contested = {key: view for key, view in offers.contested.items() if key not in earlier}
        ops = [start({manifest_key: offers.manifest.encoded}, True, b"")]
        for batch in filter(None, (contested, offers.sole, offers.replicas)):
            ops.append(start(batch, batch is offers.replicas, params.meta))
        failures = {key: error for op in ops for key, error in op.result().failures.items()}
        taken = [key for key in offers.contested if key in earlier]
        if raced := [key for key in contested if isinstance(failures.get(key), tw.AlreadyExists)]:
            counts = publishers(look=True)
            taken += [key for key in raced if counts[key] > 1]
        for key in taken:
            failures.pop(key, None)
            offers.memory[key] = None
        if failures:
            raise batch_error(failures)
        if taken and params.replica:
            # So that the version stays whole for as long as any rank does.
            peer.get(taken, version=params.version, wait=0.0, relay=True, partial=True)

    def _keep_newest(self, peer: tw.Peer, keys: Iterable[str], params: Params) -> None:
        newer = dict.fromkeys(keys, 0)
        for publication in reversed(self._standing):
            shared = [key for key in publication.memory if key in newer]
            surplus = [key for key in shared if newer[key] >= params.keep]
            for key in shared:
                newer[key] += 1
            self._withdraw(peer, publication, surplus, params.grace)
        self._end_empty(peer, params.keep)

    def _withdraw(
        self, peer: tw.Peer, publication: _Publication, keys: list[str], grace: float | None
    ) -> None:
        if keys:
            peer.withdraw(keys, version=publication.version, grace=grace)
        for key in keys:
            del publication.memory[key]

    def _end_empty(self, peer: tw.Peer, keep: int) -> None:
        """Withdraws the manifests whose tensors have all gone."""
        standing = []
        for age, publication in enumerate(reversed(self._standing)):
            if publication.memory or (publication.is_contested and age < keep):
                standing.append(publication)
            else:
                peer.withdraw([publication.manifest_key], version=publication.version, grace=0.0)
        self._standing = standing[::-1]
