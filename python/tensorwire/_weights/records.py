"""What the directory holds about a prefix beside its tensors. All are offers, and end with a peer.

A generation is a stretch of one run in which versions only rise. A new run, or a step back, starts
the next, with a higher number.

| After `.tensorwire/runs/PREFIX|` | Version        | Held by                                  |
| `head`                           | the generation | each of its publishers                   |
| `lock`                           | 0              | the publisher that is ending another one |
| `GENERATION-DIGEST`, a manifest  | the step       | whoever offers the tensors that it names |

A manifest is offered before its tensors and ends after them, at a relay too. So the tensors of a
generation that has ended can be found, and a reader can tell whether any are about.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property

import tensorwire as tw

ROOT = ".tensorwire/runs/"


def key_of(prefix: str, name: str) -> str:
    return f"{ROOT}{prefix}|{name}"


@dataclass(frozen=True)
class Head:
    """The present generation of a prefix."""

    generation: int
    run: str
    """A digest of the run's name."""
    is_of_one_peer: bool
    started: int
    """The run's first generation, a time in microseconds. It tells two runs of one name apart."""
    origin: int
    """The version with which the run began."""
    steps_back: int
    """How often the run has stepped back."""
    first: int
    """The version with which the generation began."""
    superseded: int
    """The highest version of those before it, or -1."""
    ended_runs: list[str]

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, meta: bytes) -> "Head":
        return cls(**json.loads(meta))


@dataclass(frozen=True)
class Manifest:
    """The keys of one publication."""

    keys: list[str]
    ties: list[list[str]]
    """Keys that are one tensor."""
    objects: list[str]
    """Keys whose bytes are from `torch.save`."""

    @cached_property
    def encoded(self) -> bytes:
        return json.dumps([self.keys, self.ties, self.objects]).encode()

    @cached_property
    def digest(self) -> str:
        return hashlib.blake2b(self.encoded, digest_size=12).hexdigest()

    @cached_property
    def key_set(self) -> frozenset[str]:
        return frozenset(self.keys)


@dataclass(frozen=True)
class Listed:
    """A manifest on offer."""

    key: str
    prefix: str
    generation: int
    digest: str
    versions: tuple[int, ...]


class Records:
    """One look at the records of all prefixes that start with `start`."""

    def __init__(self, peer: tw.Peer, start: str) -> None:
        self.heads: dict[str, Head] = {}
        self.manifests: list[Listed] = []
        for stat in peer.list(ROOT + start):
            prefix, _, name = stat.key.removeprefix(ROOT).rpartition("|")
            generation, is_manifest, digest = name.partition("-")
            if name == "head":
                self.heads[prefix] = Head.decode(stat.meta)
            elif is_manifest:
                listed = Listed(stat.key, prefix, int(generation), digest, stat.versions)
                self.manifests.append(listed)

    def generation(self, prefix: str) -> int | None:
        """That of the live publishers, or else the latest that relays still hold."""
        if head := self.heads.get(prefix):
            return head.generation
        return max((m.generation for m in self.manifests if m.prefix == prefix), default=None)


class Manifests:
    """The contents of manifests, each read once."""

    def __init__(self) -> None:
        self._by_digest: dict[str, Manifest] = {}

    def read(self, peer: tw.Peer, listed: Iterable[Listed]) -> dict[str, Manifest]:
        """By digest. Those whose holders have gone, or cannot be reached, are left out."""
        wanted, known = {entry.key: entry.digest for entry in listed}, self._by_digest
        found = {digest: known[digest] for digest in wanted.values() if digest in known}
        if missing := [key for key, digest in wanted.items() if digest not in found]:
            for key, tensor in peer.get(missing, wait=0.0, partial=True).items():
                found[wanted[key]] = Manifest(*json.loads(tensor.tobytes()))
        self._by_digest = found or known
        return found


def withdraw_quietly(peer: tw.Peer, keys: Iterable[str], version: int | None) -> None:
    """For cleaning up after another error, which says more."""
    with contextlib.suppress(tw.Error):
        peer.withdraw(keys, version=version, grace=0.0)
