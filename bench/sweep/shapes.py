"""What one call moves, and how a run draws the sizes."""

import math
import random
import re
from dataclasses import dataclass

KIB, MIB = 1 << 10, 1 << 20
# The checks compare words.
WORD_BYTES = 8
# How each kind reads in a report.
WORDS = {
    "piece": "{size} in one piece",
    "blocks": "{count:,} blocks of {size}",
    "keys": "{count:,} keys of {size}",
    "handoff": "{size} there and back",
    "value": "one value of {size}",
    "batch": "{count:,} values of {size}",
    "model": "a model of {size}",
}
SPELLING = re.compile(r"([a-z]+):(?:([1-9]\d*)x)?([1-9]\d*)")


@dataclass(frozen=True)
class Shape:
    # Such as `piece-3`: the same place in every run's table, at a different size.
    name: str
    kind: str
    count: int
    block_bytes: int

    @property
    def len_bytes(self) -> int:
        return self.count * self.block_bytes

    @property
    def spelling(self) -> str:
        """As `--cell` and the C workers take it."""
        return f"{self.kind}:{self.count}x{self.block_bytes}"

    @property
    def title(self) -> str:
        return WORDS[self.kind].format(count=self.count, size=size_text(self.block_bytes))


@dataclass(frozen=True)
class Family:
    """The cells of one kind, and the ranges of their sizes and their numbers of blocks."""

    kind: str
    cell_count: int
    block_bytes: tuple[int, int]
    counts: tuple[int, int] = (1, 1)

    def draw(self, seed: int) -> list[Shape]:
        """Depends on the seed and the kind alone, so a cell that runs alone keeps its size."""
        rng = random.Random(f"{seed} {self.kind}")
        counts = spread(rng, *self.counts, self.cell_count)
        sizes = spread(rng, *self.block_bytes, self.cell_count)
        if self.counts != (1, 1):
            rng.shuffle(sizes)
        return [
            Shape(f"{self.kind}-{n}", self.kind, round(count), int(size) // WORD_BYTES * WORD_BYTES)
            for n, (count, size) in enumerate(zip(counts, sizes, strict=True), 1)
        ]

    def tiny(self) -> "Family":
        """For a smoke test."""
        low, high = self.block_bytes
        most_bytes = 256 * KIB // self.counts[0]
        counts = self.counts[0], min(self.counts[1], 2 * self.counts[0])
        return Family(self.kind, min(self.cell_count, 2), (low, min(high, most_bytes)), counts)


def spread(rng: random.Random, low: float, high: float, count: int) -> list[float]:
    """One number from each of `count` ranges that are equally wide in the logarithm."""
    return [low * (high / low) ** ((index + rng.random()) / count) for index in range(count)]


def parse(spelling: str) -> Shape:
    """From KIND:BYTES or KIND:COUNTxBYTES."""
    match = SPELLING.fullmatch(spelling)
    if not match or match[1] not in WORDS or int(match[3]) % WORD_BYTES:
        raise ValueError(f"{spelling!r} is not KIND:[COUNTx]BYTES with a multiple of 8 bytes")
    kind, count = match[1], int(match[2] or 1)
    if count > 1 and "{count" not in WORDS[kind]:
        raise ValueError(f"{spelling!r}: a {kind} takes no count")
    return Shape(spelling, kind, count, int(match[3]))


def size_text(len_bytes: int) -> str:
    power = min(int(math.log2(len_bytes)) // 10, 3)
    amount = len_bytes / KIB**power
    digits = 1 if power and amount < 10 else 0
    return f"{amount:.{digits}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"
