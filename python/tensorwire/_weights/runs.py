"""A publisher's membership of a run: joining its generation, or ending another and starting one.

Ranks agree through the directory alone, so none waits for another to make the same call.
"""

import contextlib
import hashlib
import secrets
import time
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch.distributed

import tensorwire as tw
from tensorwire import _args
from tensorwire._weights.records import (
    Head,
    Listed,
    Manifests,
    Records,
    key_of,
    withdraw_quietly,
)

# Ending a generation waits for frozen holders until their leases end.
_LOCK_WAIT_S = 120.0
_LOCK_PAUSE_MIN_S, _LOCK_PAUSE_MAX_S = 0.001, 0.05
# Runs that a head remembers, so that a late rank of one does not count as the latest.
_ENDED_RUNS_MAX = 16
_ADVICE = "if these peers are ranks of one trainer, pass the same run= on all of them"

_jobs: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class Run(NamedTuple):
    digest: str
    is_of_one_peer: bool

    @classmethod
    def of(cls, peer: tw.Peer, name: str | None) -> "Run":
        if name is not None:
            kind, text = "name", _args.text(name, "run")
        elif torch.distributed.is_available() and torch.distributed.is_initialized():
            kind, text = "job", _job_id().encode()
        else:
            kind, text = "peer", peer.id.encode()
        digest = hashlib.blake2b(text, digest_size=12, person=kind.encode()).hexdigest()
        return cls(digest, kind == "peer")


def _job_id() -> str:
    """The first rank to ask leaves it in the job's store, so this is no collective."""
    world = torch.distributed.group.WORLD
    if world not in _jobs:
        store = torch.distributed.distributed_c10d._get_default_store()
        _jobs[world] = store.compare_set("tensorwire/run", "", secrets.token_hex(16)).decode()
    return _jobs[world]


class Step(NamedTuple):
    """What a rank is about to publish."""

    run: Run
    version: int
    keys: Collection[str]
    sole_keys: list[str]
    """Those with elements that no other rank has."""
    has_shards: bool
    is_replica: bool


class Membership:
    """One peer's place in the runs of one prefix."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._head_key = prefix, key_of(prefix, "head")
        self._manifests = Manifests()
        self._head: Head | None = None
        self._last_versions: dict[str, int] = {}
        self._listed: list[Listed] = []

    def enter(self, peer: tw.Peer, step: Step) -> int | None:
        """The generation to publish in; None if the run has stepped back from this step already.

        No tensor of an earlier generation is on offer when it returns.
        """
        deadline, pause = time.monotonic() + _LOCK_WAIT_S, _LOCK_PAUSE_MIN_S
        while not self._is_open(peer, head := self._look(peer), step) or self._stale(head):
            with self._lock(peer) as is_ours:
                if is_ours:
                    head = self._look(peer)
                    if not self._is_open(peer, head, step):
                        head = self._open(peer, head, step)
                    self._sweep(peer, head, step)
                    break
            if time.monotonic() > deadline:
                raise tw.Timeout(
                    f"another publisher of the prefix {self._prefix!r} has been ending an earlier "
                    f"run for {_LOCK_WAIT_S:.0f} s"
                )
            time.sleep(pause)
            pause = min(2 * pause, _LOCK_PAUSE_MAX_S)
        assert head is not None
        if self._is_behind(head, step):
            return None
        if self._head != head:
            self._hold(peer, head)
        return head.generation

    def confirm(self, peer: tw.Peer, step: Step) -> None:
        """Ends a publication. Raises if another run began while it was made."""
        (stat,) = peer.stat([self._head_key])
        head = stat and Head.decode(stat.meta)
        if head and self._head and head.started != self._head.started:
            raise self._superseded(head, step)
        self._last_versions.update(dict.fromkeys(step.keys, step.version))

    def fellows(self, peer: tw.Peer, version: int) -> set[str]:
        """The keys that other ranks of this generation have published at `version`, or we have."""
        self._look(peer)
        ours = [m for m in self._listed if self._head and m.generation == self._head.generation]
        manifests, holders = self._manifests.read(peer, ours), defaultdict[str, int](int)
        for listed, stat in zip(
            ours, peer.stat([m.key for m in ours], version=version), strict=True
        ):
            if stat and listed.digest in manifests:
                for key in manifests[listed.digest].keys:
                    holders[key] += stat.sources
        return {key for key, count in holders.items() if count > 1}

    def _look(self, peer: tw.Peer) -> Head | None:
        records = Records(peer, f"{self._prefix}|")
        self._listed = [listed for listed in records.manifests if listed.prefix == self._prefix]
        return records.heads.get(self._prefix)

    def _stale(self, head: Head | None) -> list[Listed]:
        return [m for m in self._listed if head is None or m.generation != head.generation]

    def _newest(self) -> int:
        return max((version for listed in self._listed for version in listed.versions), default=-1)

    def _own_head(self, step: Step) -> Head | None:
        """The last generation of the step's run in which this peer has been."""
        return self._head if self._head and self._head.run == step.run.digest else None

    def _steps_back(self, own: Head, step: Step) -> int:
        """How often the run has stepped back by this step, as this rank counts."""
        is_back = any(self._last_versions.get(key, -1) >= step.version for key in step.keys)
        return own.steps_back + is_back

    def _is_behind(self, head: Head, step: Step) -> bool:
        own = self._own_head(step)
        is_late = own is not None and self._steps_back(own, step) < head.steps_back
        return is_late and step.version <= head.superseded

    def _is_open(self, peer: tw.Peer, head: Head | None, step: Step) -> bool:
        """Whether the present generation is this step's, or a later one of its run."""
        if head is None:
            return False
        if own := self._own_head(step):
            if own.started != head.started:
                raise self._superseded(head, step)
            return self._steps_back(own, step) <= head.steps_back
        if head.run == step.run.digest:
            return not self._has_resumed(peer, head, step)
        if step.run.digest in head.ended_runs:
            raise self._superseded(head, step)
        return False

    def _has_resumed(self, peer: tw.Peer, head: Head, step: Step) -> bool:
        """Tells a restart under the name of a run that lives on from a rank that comes late.

        A late rank starts where the others did, and they lack its part.
        """
        if step.version >= self._newest():
            return False
        if step.version != head.first:
            return True
        return bool(step.sole_keys) and all(peer.exists(step.sole_keys, version=self._newest()))

    def _superseded(self, head: Head, step: Step) -> tw.Error:
        advice = f"; {_ADVICE}" if step.run.is_of_one_peer or head.is_of_one_peer else ""
        return tw.Withdrawn(f"a later run has taken over the prefix {self._prefix!r}{advice}")

    def _refuse_forgetful_ranks(self, peer: tw.Peer, head: Head, step: Step) -> None:
        """A peer that adds to another's weights is no restart of it."""
        offered = self._manifests.read(peer, self._listed).values()
        is_in_step = step.version == head.first or step.version == self._newest()
        if step.has_shards:
            sign = "shards"
        elif offered and all(manifest.key_set.isdisjoint(step.keys) for manifest in offered):
            sign = "other tensors"
        elif step.is_replica and is_in_step and head.is_of_one_peer:
            sign = f"a replica of version {step.version}"
        else:
            return
        raise tw.InvalidArgument(
            f"this peer has {sign} for the prefix {self._prefix!r}, which another live peer "
            f"publishes; {_ADVICE}, and otherwise give each model its own prefix"
        )

    def _open(self, peer: tw.Peer, old: Head | None, step: Step) -> Head:
        """Ends the present generation, if there is one, and starts this step's."""
        run, own = step.run, self._own_head(step)
        # The clock puts it above the generations of peers that are away, which no listing shows.
        known = [old.generation if old else 0, *(listed.generation for listed in self._listed)]
        generation = max(max(known) + 1, time.time_ns() // 1000)
        ended_runs = old.ended_runs if old else []
        if old and old.run != run.digest:
            if run.is_of_one_peer and not (self._head and self._head.run == old.run):
                self._refuse_forgetful_ranks(peer, old, step)
            ended_runs = [*ended_runs, old.run][-_ENDED_RUNS_MAX:]
        head = Head(
            generation=generation,
            run=run.digest,
            is_of_one_peer=run.is_of_one_peer,
            started=own.started if own else generation,
            steps_back=self._steps_back(own, step) if own else 0,
            first=step.version,
            superseded=max([self._newest(), *self._last_versions.values()]),
            ended_runs=ended_runs,
        )
        # Without a head every publisher comes for the lock, so nobody adds to what is deleted here.
        peer.delete([self._head_key])
        self._sweep(peer, head, step)
        self._delete_unrecorded(peer, step)
        self._hold(peer, head)
        return head

    def _sweep(self, peer: tw.Peer, head: Head | None, step: Step) -> None:
        """Deletes what other generations offer, at their publishers and their relays."""
        while stale := self._stale(head):
            manifests = self._manifests.read(peer, stale)
            tensors, records = defaultdict[int, set[str]](set), defaultdict[int, set[str]](set)
            for listed in stale:
                manifest = manifests.get(listed.digest)
                for version in listed.versions:
                    tensors[version].update(manifest.keys if manifest else step.keys)
                    records[version].add(listed.key)
            _delete(peer, tensors)
            _delete(peer, records)
            self._look(peer)

    def _delete_unrecorded(self, peer: tw.Peer, step: Step) -> None:
        """A plain `fetch` relays with no manifest. Stored values are never a run's."""
        lowest = step.version + (not step.is_replica)
        later = defaultdict[int, set[str]](set)
        for stat in filter(None, peer.stat(step.keys)):
            for version in {stat.version, *stat.versions}:
                if version >= lowest:
                    later[version].add(stat.key)
        for version, keys in later.items():
            stats = filter(None, peer.stat(list(keys), version=version))
            keys -= {stat.key for stat in stats if stat.stored or stat.sent}
        _delete(peer, later)

    def _hold(self, peer: tw.Peer, head: Head) -> None:
        peer.withdraw([self._head_key], grace=0.0)
        batch = {self._head_key: b""}
        peer.publish(batch, version=head.generation, replica=True, meta=head.encode())
        self._head, self._last_versions = head, {}

    @contextlib.contextmanager
    def _lock(self, peer: tw.Peer) -> Iterator[bool]:
        key = key_of(self._prefix, "lock")
        try:
            failure = peer.publish({key: b""}, partial=True).failures.get(key)
            if failure and not isinstance(failure, tw.AlreadyExists):
                raise failure
            yield failure is None
        finally:
            withdraw_quietly(peer, [key], None)


def _delete(peer: tw.Peer, keys_by_version: dict[int, set[str]]) -> None:
    for op in [peer.delete_async(keys, version=v) for v, keys in keys_by_version.items() if keys]:
        op.result()
