"""The loop of `fetch_state_dict`, and what a peer remembers from one call to the next."""

import time
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed

import tensorwire as tw
from tensorwire._errors import batch_error
from tensorwire._weights.entries import Contents, State
from tensorwire._weights.load_plan import LoadPlan
from tensorwire._weights.records import Manifest, Manifests
from tensorwire._weights.relays import Relay, Relays
from tensorwire._weights.survey import Lineage, Survey
from tensorwire._weights.target import Target

# Bounds of the pause between two looks at the directory, while no version is complete.
_PAUSE_MIN_S, _PAUSE_MAX_S = 0.002, 0.05
# A large model is looked at less often, so that waiting stays cheap.
_PAUSE_PER_WEIGHT_S = 50e-6
# A fetch that ends so has lost its version, and another may serve.
_VERSION_LOST = (tw.NotFound, tw.Withdrawn, tw.PeerLost)

_Generations = dict[str, int | None]


@dataclass(frozen=True)
class Params:
    """The options of `fetch_state_dict`."""

    version: int | None
    newer_than: int
    deadline_ns: int
    relay: bool
    strict: bool
    group: Any


# By a storage of each model that has been filled: the version that it holds, and its generations.
_held: weakref.WeakKeyDictionary[Any, tuple[int, _Generations]] = weakref.WeakKeyDictionary()


class Reader:
    """One peer's memory of one prefix."""

    def __init__(self) -> None:
        self.manifests = Manifests()
        # The generations that the caller's version numbers are of, and the last that it was given.
        self._generations: _Generations | None = None
        self._version = -1
        # The last version of the generations before those.
        self._left_at: int | None = None

    def counts_anew(self, lineage: Lineage, newer_than: int, storage: Any) -> bool:
        """Whether `newer_than` is a version of a generation that has ended."""
        versions = lineage.versions()
        if versions is None:
            return False
        held = None if storage is None else _held.get(storage)
        if held and held[0] == newer_than and lineage.generations.items() - held[1].items():
            return True
        is_ahead = newer_than > max(versions, default=-1)
        if self._generations is None:
            if is_ahead:
                return newer_than <= lineage.superseded()
            self._generations = lineage.generations
        if lineage.generations.items() - self._generations.items():
            return True
        # Another caller on this peer has followed already.
        return is_ahead and newer_than == self._left_at

    def note(self, lineage: Lineage, version: int, storage: Any) -> None:
        if storage is not None:
            _held[storage] = version, lineage.generations
        if self._generations is not None and self._generations != lineage.generations:
            self._left_at = self._version
        self._generations, self._version = lineage.generations, version


class _Look(NamedTuple):
    """What one rank has found."""

    versions: set[int]
    generations: _Generations
    counts_anew: bool
    is_last: bool
    weights: int


class Sync:
    """One call on one rank. The ranks of a group compare outcomes after each step."""

    _target: Target
    _lineage: Lineage
    _survey: Survey
    _plan: LoadPlan
    _manifests: dict[str, Manifest]
    _stored: list[tw.Stat]

    def __init__(self, peer: tw.Peer, reader: Reader, relays: Relays, params: Params) -> None:
        self._peer, self._reader, self._relays, self._params = peer, reader, relays, params
        self._receipts: list[tw.Receipt] = []
        self._known: set[str] = set()

    def run(self, state: State, prefix: str) -> tw.Receipt:
        self._known = set().union(*self._on_all_ranks(self._prepare, state, prefix))
        lost: tw.Error | None = None
        pause, floor = _PAUSE_MIN_S, self._params.newer_than
        while True:
            looks: list[_Look] = self._on_all_ranks(self._look)
            floor = -1 if any(look.counts_anew for look in looks) else self._params.newer_than
            chosen = max(set.intersection(*(look.versions for look in looks)), default=-1)
            if chosen > floor and _agree(looks) and all(self._on_all_ranks(self._stage, chosen)):
                try:
                    self._on_all_ranks(self._fill, chosen)
                except _VERSION_LOST as error:
                    lost = error
                else:
                    self._on_all_ranks(self._load)
                    self._reader.note(self._lineage, chosen, self._target.storage())
                    return _sum(self._receipts)
            if any(look.is_last for look in looks):
                break
            time.sleep(max(0.0, min(pause, (self._params.deadline_ns - time.monotonic_ns()) / 1e9)))
            weights = max(look.weights for look in looks)
            pause = min(2 * pause, _PAUSE_MAX_S + weights * _PAUSE_PER_WEIGHT_S)
        if lost is None:
            raise self._survey.absence(floor)
        kind = tw.PeerLost if isinstance(lost, tw.PeerLost) else tw.Withdrawn
        message = f"a version went away in mid-fetch, so the tensors may be a mixture: {lost}"
        raise kind(message, lost.failures) from lost

    def _on_all_ranks(self, step: Callable[..., Any], *arguments: object) -> list[Any]:
        """Runs a step and gives every rank's result. If it fails on any rank, all raise."""
        if self._params.group is None:
            return [step(*arguments)]
        try:
            mine = step(*arguments)
        except Exception as error:
            mine = error
        results = [None] * torch.distributed.get_world_size(self._params.group)
        torch.distributed.all_gather_object(results, mine, group=self._params.group)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def _prepare(self, state: State, prefix: str) -> list[str]:
        self._target = Target(Contents(state, prefix))
        return list(self._target.entries) if self._params.strict else []

    def _trace(self) -> Lineage:
        return Lineage(self._peer, self._target, self._reader.manifests)

    def _look(self) -> _Look:
        params = self._params
        is_last = time.monotonic_ns() >= params.deadline_ns
        # The runs are looked at last, since a manifest is on offer before its tensors.
        self._survey = Survey(self._peer, self._target, params.version)
        self._lineage = lineage = self._trace()
        versions = self._survey.complete() - lineage.doubtful()
        if params.version is None and (published := lineage.versions()) is not None:
            versions &= published
        counts_anew = self._reader.counts_anew(lineage, params.newer_than, self._target.storage())
        return _Look(versions, lineage.generations, counts_anew, is_last, len(self._target.weights))

    def _stage(self, version: int) -> bool:
        """All that leaves the state untouched. False if the version has gone."""
        self._manifests = self._lineage.manifests(version)
        offered = self._survey.offered(version, list(self._manifests.values()))
        if offered is None:
            return False
        if self._params.strict:
            self._refuse_extra_keys(version, offered.stats)
        self._plan, self._receipts = LoadPlan(self._target, offered), []
        self._stored = [stat for stat in offered.stats.values() if stat.stored]
        try:
            self._fetch(self._plan.staged, version, relay=False)
        except _VERSION_LOST as error:
            if isinstance(error, tw.PeerLost) and time.monotonic_ns() >= self._params.deadline_ns:
                raise
            return False
        self._plan.check()
        return True

    def _refuse_extra_keys(self, version: int, taken: Collection[str]) -> None:
        prefix = self._target.contents.prefix
        if self._manifests:
            keys = {key for manifest in self._manifests.values() for key in manifest.keys}
        else:
            listed = self._peer.list(prefix)
            keys = {stat.key for stat in listed if version in stat.versions and not stat.raw}
        extra = sorted(k for k in keys - self._known if k.startswith(prefix) and k not in taken)
        if extra:
            raise _extra_keys(extra)

    def _fill(self, version: int) -> None:
        plan, peer = self._plan, self._peer
        self._relays.end_in(peer, self._target.memory)
        relay = self._params.relay and bool(plan.relayable)
        if relay:
            keys, manifests = list(plan.relayable), list(self._manifests)
            self._relays.begin(peer, Relay(version, keys, manifests, self._target.memory()))
        self._fetch(plan.relayable, version, relay=relay)
        self._fetch(plan.in_place, version, relay=False)
        if not self._lineage.still_holds(self._trace(), version):
            self._relays.end_in(peer, self._target.memory)
            raise tw.Withdrawn(f"the run of version {version} has ended")
        # Each `tensorwire put` of a checkpoint gives its keys another `meta`.
        before = [stat.meta for stat in self._stored]
        after = peer.stat([stat.key for stat in self._stored], version=version) if before else []
        if before != [stat and stat.meta for stat in after]:
            self._relays.end_in(peer, self._target.memory)
            raise tw.Withdrawn(f"the stored version {version} has been replaced")

    def _fetch(self, batch: dict[str, object], version: int, relay: bool) -> None:
        if batch:
            self._receipts.append(self._peer.fetch(batch, version=version, wait=0.0, relay=relay))

    def _load(self) -> None:
        self._plan.load()
        if self._params.strict and self._plan.unexpected:
            raise _extra_keys(self._plan.unexpected)


def _extra_keys(keys: list[str]) -> tw.Error:
    message = "key {!r} is offered, but the state has no such entry"
    return batch_error({key: tw.Mismatch(message.format(key)) for key in keys})


def _agree(looks: list[_Look]) -> bool:
    """Whether the ranks see the same generation of each prefix."""
    seen = {item for look in looks for item in look.generations.items()}
    return len(seen) == len(dict(seen))


def _sum(receipts: list[tw.Receipt]) -> tw.Receipt:
    transports = {name: None for receipt in receipts for name in receipt.transports}
    versions = {key: v for receipt in receipts for key, v in receipt.versions.items()}
    return tw.Receipt(sum(receipt.bytes for receipt in receipts), list(transports), versions, {})
