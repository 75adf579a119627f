"""Which decode rank goes to which prefill rank, and for which heads. Pure.

All decode ranks work this out alike, so each can tell a sender how many readers it has.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Route:
    sender: str
    heads: range
    """The model's KV heads to fetch there. With none, the sender is to be skipped."""
    readers: int
    """How many decode ranks fetch or skip there."""


def heads_of(rank: int, size: int, heads: int) -> range:
    """With more ranks than heads, several hold the same one."""
    first = rank * heads // size
    return range(first, first + max(1, heads // size))


def routes(key: str, senders: Sequence[str], *, heads: int, rank: int, size: int) -> list[Route]:
    """The routes of decode rank `rank` of `size`. They cover its heads for any number of senders.

    Every sender is on some rank's route, so that every `send` ends.
    """
    # The key spreads hand-offs over the senders that hold the same head.
    turn, count = zlib.crc32(key.encode()), len(senders)
    wanted: list[dict[int, range]] = [{} for _ in senders]
    for reader in range(size):
        for head in heads_of(reader, size, heads):
            holder = head * count // heads + (turn + reader) % max(1, count // heads)
            earlier = wanted[holder].get(reader)
            wanted[holder][reader] = range(earlier.start if earlier else head, head + 1)
    mine = []
    for index, sender in enumerate(senders):
        by_reader = wanted[index] or {index * size // count: range(0)}
        if rank in by_reader:
            mine.append(Route(sender, by_reader[rank], len(by_reader)))
    return mine
