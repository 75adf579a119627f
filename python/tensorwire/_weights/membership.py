"""A publisher's membership of a run: joining its generation, or ending another and starting one.

Ranks agree through the directory alone, so none waits for another to make the same call.
"""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Iterator

import tensorwire as tw
from tensorwire._weights.records import Head, Listed, Manifests, Records, key_of, withdraw_quietly
from tensorwire._weights.runs import Progress, Run, Step

# Ending a generation waits for frozen holders until their leases end.
_LOCK_WAIT_S = 120.0
_LOCK_PAUSE_MIN_S, _LOCK_PAUSE_MAX_S = 0.001, 0.05
# Runs that a head remembers, so that a late rank of one does not count as the latest.
_ENDED_RUNS_MAX = 16
_ADVICE = "if these peers are ranks of one trainer, pass the same run= on all of them"


class Membership:
    """One peer's place in the runs of one prefix."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._head_key = prefix, key_of(prefix, "head")
        self._manifests = Manifests()
        self._head: Head | None = None
        self._progress: Progress | None = None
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
        if not (progress := self._progress_in(step.run)):
            # A rank that starts where the run did has all its steps back still to take.
            steps_back = 0 if step.version == head.origin else head.steps_back
            progress = self._progress = Progress(head.run, head.started, steps_back)
        progress.begin(progress.steps_back_at(step))
        if progress.steps_back < head.steps_back and step.version <= head.superseded:
            progress.note(step)
            return None
        progress.begin(head.steps_back)
        if self._head != head:
            self._hold(peer, head)
        return head.generation

    def confirm(self, peer: tw.Peer, step: Step) -> None:
        """Ends a publication. Raises if another run began while it was made."""
        assert self._progress is not None
        (stat,) = peer.stat([self._head_key])
        if stat and (head := Head.decode(stat.meta)).started != self._progress.started:
            raise self._superseded(head, step)
        self._progress.note(step)

    def publishers(self, peer: tw.Peer, version: int, *, look: bool) -> Counter[str]:
        """How many ranks of this generation have published each key at `version`."""
        if look:
            self._look(peer)
        generation = self._head and self._head.generation
        ours = [m for m in self._listed if m.generation == generation and version in m.versions]
        counts = Counter[str]()
        if ours:
            manifests = self._manifests.read(peer, ours)
            stats = peer.stat([listed.key for listed in ours], version=version)
            for listed, stat in zip(ours, stats, strict=True):
                if stat and listed.digest in manifests:
                    counts.update(dict.fromkeys(manifests[listed.digest].keys, stat.sources))
        return counts

    def _look(self, peer: tw.Peer) -> Head | None:
        records = Records(peer, f"{self._prefix}|")
        self._listed = [listed for listed in records.manifests if listed.prefix == self._prefix]
        return records.heads.get(self._prefix)

    def _stale(self, head: Head | None) -> list[Listed]:
        return [m for m in self._listed if head is None or m.generation != head.generation]

    def _newest(self) -> int:
        return max((version for listed in self._listed for version in listed.versions), default=-1)

    def _progress_in(self, run: Run) -> Progress | None:
        return self._progress if self._progress and self._progress.run == run.digest else None

    def _is_open(self, peer: tw.Peer, head: Head | None, step: Step) -> bool:
        """Whether the present generation is this step's, or a later one of its run."""
        if head is None:
            return False
        if progress := self._progress_in(step.run):
            if progress.started != head.started:
                raise self._superseded(head, step)
            return progress.steps_back_at(step) <= head.steps_back
        if head.run == step.run.digest:
            return not self._is_restart(peer, head, step)
        if step.run.digest in head.ended_runs:
            raise self._superseded(head, step)
        return False

    def _is_restart(self, peer: tw.Peer, head: Head, step: Step) -> bool:
        """Tells a restart under the name of a run that lives on from a rank that comes late."""
        newest = self._newest()
        if step.version != head.origin:
            return head.first != step.version < newest
        if not head.steps_back and step.version >= newest:
            return False
        # A late rank starts where the others did, and they lack its part.
        if step.sole_keys and all(peer.exists(step.sole_keys, version=max(newest, 0))):
            return True
        is_on_offer = not head.steps_back and any(step.version in m.versions for m in self._listed)
        is_newcomer = step.run.kind == "name" and peer._connected_ns // 1000 > head.started
        return is_newcomer and not is_on_offer

    def _superseded(self, head: Head, step: Step) -> tw.Error:
        advice = f"; {_ADVICE}" if step.run.kind == "peer" or head.is_of_one_peer else ""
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
        run, progress = step.run, self._progress_in(step.run)
        # The clock puts it above the generations of peers that are away, which no listing shows.
        known = [old.generation if old else 0, *(listed.generation for listed in self._listed)]
        generation = max(max(known) + 1, time.time_ns() // 1000)
        ended_runs = old.ended_runs if old else []
        if old and old.run != run.digest:
            if run.kind == "peer" and not (self._head and self._head.run == old.run):
                self._refuse_forgetful_ranks(peer, old, step)
            ended_runs = [*ended_runs, old.run][-_ENDED_RUNS_MAX:]
        earlier = (old or self._head) if progress else None
        reached = self._progress.last_versions.values() if self._progress else ()
        head = Head(
            generation=generation,
            run=run.digest,
            is_of_one_peer=run.kind == "peer",
            started=progress.started if progress else generation,
            origin=earlier.origin if earlier else step.version,
            steps_back=progress.steps_back_at(step) if progress else 0,
            first=step.version,
            superseded=max(self._newest(), earlier.superseded if earlier else -1, *reached),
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
        self._head = head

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
