"""What the directory offers a reader at one moment."""

import itertools

import tensorwire as tw
from tensorwire._errors import batch_error
from tensorwire._weights.load_plan import Offered
from tensorwire._weights.records import Listed, Manifest, Manifests, Records
from tensorwire._weights.target import Target


class Lineage:
    """The runs that publish a reader's keys. Their prefixes need not be the reader's."""

    def __init__(self, peer: tw.Peer, target: Target, manifests: Manifests) -> None:
        self._peer, self._target = peer, target
        prefix = target.contents.prefix
        # A reader of one part of a model has a longer prefix than its trainer.
        for start in dict.fromkeys([prefix, ""]):
            self.records = Records(peer, start)
            near = [m for m in self.records.manifests if self._may_name_our_keys(m)]
            self._contents = manifests.read(peer, near)
            self._listed = [listed for listed in near if self._names_our_keys(listed)]
            if self._listed or prefix in self.records.heads:
                break
        prefixes = {listed.prefix for listed in self._listed}
        self.generations = {prefix: self.records.generation(prefix) for prefix in prefixes}
        # The records of the present generations that could be read.
        self._current = [
            listed
            for listed in near
            if listed.generation == self.generations.get(listed.prefix, -1)
            and listed.digest in self._contents
        ]

    def _may_name_our_keys(self, listed: Listed) -> bool:
        ours = self._target.contents.prefix
        if ours.startswith(listed.prefix):
            return True
        return any(key.startswith(listed.prefix) for key in self._target.entries)

    def _names_our_keys(self, listed: Listed) -> bool:
        manifest = self._contents.get(listed.digest)
        return manifest is None or not manifest.key_set.isdisjoint(self._target.entries)

    def versions(self) -> set[int] | None:
        """Those that the present generations have published; None if no run has our keys."""
        published = {prefix: set[int]() for prefix in self.generations}
        for listed in self._current:
            published[listed.prefix].update(listed.versions)
        return set.intersection(*published.values()) if published else None

    def doubtful(self) -> set[int]:
        """The versions at which an ended generation, or an unknown manifest, may have tensors."""
        sound = {listed.key for listed in self._current}
        return {v for listed in self._listed if listed.key not in sound for v in listed.versions}

    def superseded(self) -> int:
        """The newest version that the present generations have ended."""
        heads = (self.records.heads.get(prefix) for prefix in self.generations)
        return max((head.superseded for head in heads if head), default=-1)

    def manifests(self, version: int) -> dict[str, Manifest]:
        """The manifests of one version, by key."""
        keys = {m.key for m in self._current if version in m.versions}
        # A listing has only the newest versions.
        if unsure := [m.key for m in self._current if m.versions and version < m.versions[0]]:
            keys.update(itertools.compress(unsure, self._peer.exists(unsure, version=version)))
        return {m.key: self._contents[m.digest] for m in self._current if m.key in keys}

    def still_holds(self, later: "Lineage", version: int) -> bool:
        """Whether what was fetched of `version` between the two looks is of our generations."""
        now = {prefix: later.records.generation(prefix) for prefix in self.generations}
        now |= later.generations
        is_same = all(g in (None, self.generations.get(prefix)) for prefix, g in now.items())
        return is_same and not any(
            version in m.versions and m.generation != now[m.prefix] for m in later._listed
        )


class Survey:
    """The listings of a reader's keys."""

    def __init__(self, peer: tw.Peer, target: Target, version: int | None) -> None:
        self._peer, self._target, self._version = peer, target, version
        keys = list(target.entries)
        self._stats = dict(zip(keys, peer.stat(keys, version=version), strict=True))

    def _complete(self, key: str) -> set[int]:
        stat = self._stats[key]
        if stat is None:
            return set()
        if self._version is None:
            return set(stat.versions)
        return {stat.version} if stat.complete else set()

    def _needed(self, keys: list[str]) -> list[str]:
        """Of tied keys, those that the trainer has. It needs only one of them."""
        return [key for key in keys if self._stats[key]] or keys[:1]

    def complete(self) -> set[int]:
        """The versions that have the whole state."""
        needed = (key for weight in self._target.weights for key in self._needed(weight.keys))
        return set.intersection(*map(self._complete, needed))

    def offered(self, version: int, manifests: list[Manifest]) -> Offered | None:
        """Describes a version, or gives None if it has gone meanwhile."""
        target = self._target
        stats = {key: stat for key, stat in self._stats.items() if stat}
        # A module's own loader may take keys that its state dict does not show yet.
        more = {key for manifest in manifests for key in manifest.keys} if target.loaders else set()
        unknown = [key for key in more - stats.keys() if target.loader_of(key)]
        unknown += [key for key, stat in stats.items() if stat.version != version]
        for key, stat in zip(unknown, self._peer.stat(unknown, version=version), strict=True):
            if stat is None or not stat.complete:
                return None
            stats[key] = stat
        tie_of = {key: tie[0] for manifest in manifests for tie in manifest.ties for key in tie}
        objects = frozenset(key for manifest in manifests for key in manifest.objects)
        return Offered(version, stats, tie_of, objects)

    def absence(self, newer_than: int) -> tw.Error:
        """Why no version serves: the keys that lack the newest version that any key has."""
        newest = max((v for key in self._stats for v in self._complete(key)), default=-1)
        wanted = max(newest, newer_than + 1) if self._version is None else self._version
        failures: dict[str, tw.Error] = {}
        for key in (key for weight in self._target.weights for key in self._needed(weight.keys)):
            if wanted not in self._complete(key):
                stat = self._stats[key]
                known = f"complete: {list(stat.versions)}" if stat else "nobody offers it"
                at = f" at version {wanted}" if wanted or stat else ""
                failures[key] = tw.NotFound(f"key {key!r} is not complete{at} ({known})")
        if not failures:
            return tw.NotFound(
                f"version {wanted} is of a run that has ended, or is not complete on every rank "
                "of the group"
            )
        return batch_error(failures)
