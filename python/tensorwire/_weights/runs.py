"""Which run a publisher is in, and how far along it is."""

import hashlib
import secrets
import weakref
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch.distributed

import tensorwire as tw
from tensorwire import _args

_jobs: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class Run(NamedTuple):
    digest: str
    kind: Literal["name", "job", "peer"]

    @classmethod
    def of(cls, peer: tw.Peer, name: str | None) -> "Run":
        kind: Literal["name", "job", "peer"]
        if name is not None:
            kind, text = "name", _args.text(name, "run")
        elif torch.distributed.is_available() and torch.distributed.is_initialized():
            kind, text = "job", _job_id().encode()
        else:
            kind, text = "peer", peer.id.encode()
        digest = hashlib.blake2b(text, digest_size=12, person=kind.encode()).hexdigest()
        return cls(digest, kind)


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
    """The keys with elements that no other rank has."""
    has_shards: bool
    is_replica: bool


@dataclass
class Progress:
    """One rank's count. Ranks publish the same versions in turn, so all count alike."""

    run: str
    started: int
    """When the run started, as its heads record it."""
    steps_back: int
    last_versions: dict[str, int] = field(default_factory=dict)
    """The last version of each key, since the last step back."""

    def steps_back_at(self, step: Step) -> int:
        is_back = any(self.last_versions.get(key, -1) >= step.version for key in step.keys)
        return self.steps_back + is_back

    def begin(self, steps_back: int) -> None:
        if steps_back != self.steps_back:
            self.steps_back, self.last_versions = steps_back, {}

    def note(self, step: Step) -> None:
        self.last_versions.update(dict.fromkeys(step.keys, step.version))
