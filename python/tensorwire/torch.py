"""Weight sync for PyTorch: whole state dicts, one version at a time.

A tensor's key is the prefix plus its name. A `DTensor` counts as this rank's shard, so the two
sides may be split in any two ways.
"""

import contextlib
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import torch.distributed

import tensorwire as tw
from tensorwire import _args, _dtensor, _pytorch
from tensorwire._errors import batch_error

__all__ = ["fetch_state_dict", "publish_state_dict", "withdraw_state_dict"]

State: TypeAlias = torch.nn.Module | Mapping[str, Any]

# Bounds of the pause between two looks at the directory, while no version is complete.
_PAUSE_MIN_S, _PAUSE_MAX_S = 0.002, 0.05
# A large model is looked at less often, so that waiting stays cheap.
_PAUSE_PER_WEIGHT_S = 50e-6
# A fetch that ends so has lost its version, and another may serve.
_VERSION_LOST = (tw.NotFound, tw.Withdrawn, tw.PeerLost)


@dataclass
class _Weight:
    """One piece of memory, with all the keys that are tied to it."""

    keys: list[str]
    local: Any
    box: _dtensor.Box | None

    def view(self, memory: object) -> object:
        return memory if self.box is None else tw.shard(memory, self.box.origin, self.box.of)

    @property
    def address(self) -> int | None:
        """None where it is not known."""
        return self.local.data_ptr() if isinstance(self.local, torch.Tensor) else None


def _entries(state: State, prefix: str) -> dict[str, Any]:
    _args.text(prefix, "prefix")
    entries = state.state_dict() if isinstance(state, torch.nn.Module) else state
    if not isinstance(entries, Mapping):
        raise TypeError(f"state must be a module or a state dict, not {_args.kind_of(state)}")
    for name in entries:
        _args.text(name, f"name {name!r}")
    return {prefix + name: value for name, value in entries.items()}


def _weights(state: State, prefix: str) -> list[_Weight]:
    weights: dict[Hashable, _Weight] = {}
    for key, value in _entries(state, prefix).items():
        try:
            box = _dtensor.box_of(value) if _pytorch.is_dtensor(type(value)) else None
            local = value if box is None else box.local
            identity: Hashable = key
            if isinstance(local, torch.Tensor):
                local = _pytorch.unwrap(local)
                _pytorch.check(local)
                if local.numel():
                    place = box and (box.origin, box.of)
                    identity = local.data_ptr(), local.dtype, local.shape, local.stride(), place
        except (TypeError, ValueError, tw.Unsupported) as cause:
            raise type(cause)(f"key {key!r}: {cause}") from None
        weights.setdefault(identity, _Weight([], local, box)).keys.append(key)
    return list(weights.values())


def _snapshot(weight: _Weight) -> tw.Tensor:
    if not isinstance(weight.local, torch.Tensor):
        kind = _args.kind_of(weight.local)
        raise TypeError(f"key {weight.keys[0]!r}: copy=True takes torch tensors, not {kind}")
    copy = tw.empty(weight.local.shape, weight.local.dtype)
    torch.from_dlpack(copy).copy_(weight.local.detach())
    return copy


# What `publish_state_dict` has on offer: by peer, key and version, the address of the memory.
_offers: weakref.WeakKeyDictionary[tw.Peer, defaultdict[str, dict[int, int | None]]]
_offers = weakref.WeakKeyDictionary()
_offers_lock = threading.Lock()
_A_COPY = -1


def _offers_of(peer: tw.Peer) -> defaultdict[str, dict[int, int | None]]:
    with _offers_lock:
        return _offers.setdefault(peer, defaultdict(dict))


def _withdraw(peer: tw.Peer, offers: Sequence[tuple[str, int]], grace: float | None) -> None:
    standing = _offers_of(peer)
    by_version = defaultdict(list)
    for key, version in offers:
        by_version[version].append(key)
        standing[key].pop(version, None)
    for op in [peer.withdraw_async(keys, version=v, grace=grace) for v, keys in by_version.items()]:
        op.result()


def publish_state_dict(
    peer: tw.Peer,
    state: State,
    *,
    version: int = 0,
    prefix: str = "",
    copy: bool = False,
    keep: int = 2,
    replica: bool | None = None,
    grace: float | None = 1.0,
    meta: bytes = b"",
) -> tw.Receipt:
    """Offers a module's or a state dict's tensors as one version. Every rank offers its own part.

    By default the offer is by reference: call `withdraw_state_dict` before the tensors change.
    With `copy=True` a snapshot is offered, and training may go on at once.

    The peer keeps its newest `keep` versions, and withdraws older ones with `grace`. An earlier
    version in the very same memory is withdrawn first. `replica` says whether other ranks offer
    equal tensors; by default replicated `DTensor`s are such, and plain tensors beside `DTensor`s.
    """
    version, keep = _args.integer(version, "version"), _args.integer(keep, "keep", low=1)
    _args.nanoseconds(grace, "grace")
    weights = _weights(state, prefix)
    distributed = any(weight.box for weight in weights)
    batches: dict[bool, dict[str, object]] = {False: {}, True: {}}
    addresses: dict[str, int | None] = {}
    for weight in weights:
        replicated = weight.box.replicated if weight.box else distributed
        view = weight.view(_snapshot(weight) if copy else weight.local)
        # Every name is offered, for readers whose weights are not tied; that moves no bytes.
        for key in weight.keys:
            batches[replicated if replica is None else bool(replica)][key] = view
            addresses[key] = _A_COPY if copy else weight.address

    standing = _offers_of(peer)
    overwritten = [
        (key, older)
        for key, address in addresses.items()
        for older, older_address in standing[key].items()
        if older != version and address == older_address and address not in (_A_COPY, 0)
    ]
    _withdraw(peer, overwritten, grace=0.0)
    versions: dict[str, int] = {}
    try:
        for is_replica, batch in batches.items():
            receipt = peer.publish(
                batch, version=version, replica=is_replica, meta=meta, partial=True
            )
            versions.update((key, version) for key in batch if key not in receipt.failures)
            if receipt.failures:
                raise batch_error(receipt.failures)
    except (tw.Error, TypeError, ValueError):
        # Half a state dict serves nobody, and would stand in the way of another try.
        with contextlib.suppress(tw.Error):
            peer.withdraw(versions, version=version, grace=0.0)
        raise
    for key, address in addresses.items():
        standing[key][version] = address
    _withdraw(peer, [(key, v) for key in addresses for v in list(standing[key])[:-keep]], grace)
    return tw.Receipt(0, [], versions, {})


def withdraw_state_dict(
    peer: tw.Peer, state: State, *, prefix: str = "", grace: float | None = 1.0
) -> None:
    """Ends this peer's offers of the tensors, published or relayed. They may then change.

    Readers in flight get `grace` to finish.
    """
    keys = list(_entries(state, prefix))
    peer.withdraw(keys, grace=grace)
    standing = _offers_of(peer)
    for key in keys:
        standing.pop(key, None)


class _Survey:
    """What the directory lists of some weights at one moment."""

    def __init__(self, peer: tw.Peer, weights: list[_Weight], version: int | None) -> None:
        keys = [key for weight in weights for key in weight.keys]
        self.weights, self.version = weights, version
        self.stats = dict(zip(keys, peer.stat(keys, version=version), strict=True))

    def complete(self, *keys: str) -> set[int]:
        """The versions at which any of the keys is complete."""
        stats = [stat for key in keys if (stat := self.stats[key])]
        if self.version is not None:
            return {self.version for stat in stats if stat.complete}
        return {version for stat in stats for version in stat.versions}

    def common(self) -> set[int]:
        return set.intersection(*(self.complete(*weight.keys) for weight in self.weights))

    def batch(self, version: int) -> dict[str, object]:
        """One key for each weight. Raises if the listing shows that a tensor cannot fit."""
        batch, failures = {}, dict[str, tw.Error]()
        for weight in self.weights:
            key = next(key for key in weight.keys if version in self.complete(key))
            batch[key] = weight.view(weight.local)
            stat = self.stats[key]
            if stat and stat.version == version and isinstance(weight.local, torch.Tensor):
                shape = weight.box.of if weight.box else weight.local.shape
                ours = f"{str(weight.local.dtype).removeprefix('torch.')}{list(shape)}"
                theirs = f"{stat.dtype}{list(stat.shape)}"
                if ours != theirs and not stat.raw:
                    failures[key] = tw.Mismatch(f"key {key!r} is offered as {theirs}, not {ours}")
        if failures:
            raise batch_error(failures)
        return batch

    def absence(self, newer_than: int) -> tw.Error:
        """Why no version serves: the keys that lack the newest version that any key has."""
        newest = max(self.complete(*self.stats), default=-1)
        wanted = max(newest, newer_than + 1) if self.version is None else self.version
        failures: dict[str, tw.Error] = {}
        for key, *tied in (weight.keys for weight in self.weights):
            if wanted not in self.complete(key, *tied):
                stat = self.stats[key]
                known = f"complete: {list(stat.versions)}" if stat else "nobody offers it"
                at = f" at version {wanted}" if wanted or stat else ""
                failures[key] = tw.NotFound(f"key {key!r} is not complete{at} ({known})")
        if not failures:
            return tw.NotFound(f"version {wanted} is not complete on every rank of the group")
        return batch_error(failures)


class _Sync:
    """One rank's steps of `fetch_state_dict`. The ranks compare outcomes after each."""

    survey: _Survey
    batch: dict[str, object]
    receipt: tw.Receipt

    def __init__(
        self, peer: tw.Peer, state: State, prefix: str, version: int | None, relay: bool
    ) -> None:
        self.peer, self.state, self.prefix = peer, state, prefix
        self.version, self.relay = version, relay
        self.weights: list[_Weight] = []

    def look(self, deadline_ns: int) -> tuple[set[int], bool]:
        """The versions that would serve this rank, and whether this look is the last."""
        self.weights = self.weights or _weights(self.state, self.prefix)
        if not self.weights:
            raise ValueError("the state dict is empty")
        late = time.monotonic_ns() >= deadline_ns
        self.survey = _Survey(self.peer, self.weights, self.version)
        return self.survey.common(), late

    def plan(self, version: int) -> None:
        self.batch = self.survey.batch(version)

    def fetch(self, version: int) -> None:
        self.receipt = self.peer.fetch(self.batch, version=version, wait=0.0, relay=self.relay)


def _on_all_ranks(group: Any, step: Callable[..., Any], *arguments: object) -> list[Any]:
    """Runs a step and gives every rank's result. If it fails on any rank, all raise one error."""
    if group is None:
        return [step(*arguments)]
    try:
        mine = step(*arguments)
    except (tw.Error, TypeError, ValueError) as error:
        mine = error
    results = [None] * torch.distributed.get_world_size(group)
    torch.distributed.all_gather_object(results, mine, group=group)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def fetch_state_dict(
    peer: tw.Peer,
    state: State,
    *,
    version: int | None = None,
    newer_than: int | None = None,
    prefix: str = "",
    wait: float | None = 10.0,
    relay: bool = False,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> tw.Receipt:
    """Fills a module's or a state dict's tensors in place, all from one version.

    That is `version`, or else the newest that is complete for every key, and above `newer_than`;
    `receipt.version` tells which. It waits up to `wait` for one, and starts again with another if
    the first is withdrawn meanwhile. Tied weights move once.

    If the ranks of one replica all call this with their process `group`, they all take the same
    version, or all raise. With `relay`, the tensors are offered to other readers afterwards.

    After `NotFound` the tensors are untouched. After another error they may be a mixture.
    """
    if version is not None and newer_than is not None:
        raise ValueError("pass version or newer_than, not both")
    floor = -1 if newer_than is None else _args.integer(newer_than, "newer_than", low=-1)
    deadline = time.monotonic_ns() + _args.nanoseconds(wait, "wait")
    sync = _Sync(peer, state, prefix, version, relay)
    lost: tw.Error | None = None
    pause = _PAUSE_MIN_S
    while True:
        common, late = zip(*_on_all_ranks(group, sync.look, deadline), strict=True)
        chosen = max(set.intersection(*common), default=-1)
        if chosen > floor:
            _on_all_ranks(group, sync.plan, chosen)
            try:
                _on_all_ranks(group, sync.fetch, chosen)
                return sync.receipt
            except _VERSION_LOST as error:
                lost = error
        if any(late):
            break
        time.sleep(max(0.0, min(pause, (deadline - time.monotonic_ns()) / 1e9)))
        pause = min(2 * pause, _PAUSE_MAX_S + len(sync.weights) * _PAUSE_PER_WEIGHT_S)
    if lost is None:
        raise sync.survey.absence(floor)
    kind = tw.PeerLost if isinstance(lost, tw.PeerLost) else tw.Withdrawn
    message = f"a version went away in mid-fetch, so the tensors may be a mixture: {lost}"
    raise kind(message, lost.failures) from lost
