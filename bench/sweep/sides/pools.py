"""A side's ordinary memory: the data that it offers, where reads land, and their check."""

import ctypes
import mmap
from contextlib import suppress

import numpy as np

from bench.sweep.shapes import WORD_BYTES
from bench.sweep.sides.side import Order

HUGE_PAGE_BYTES = 2 << 20
# Odd, so that its multiples are all different.
WORD_STEP = 0x9E3779B97F4A7C15
OVERWRITE_BYTE = 0xA5

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


class WrongBytesError(Exception):
    pass


def new_pool(len_bytes: int) -> np.ndarray:
    """Touched, with huge pages advised, as in `harness/workload.c`."""
    len_bytes += -len_bytes % HUGE_PAGE_BYTES
    memory = mmap.mmap(-1, len_bytes + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    # A kernel without huge pages refuses, and is then measured as it is.
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(memory, np.uint8)
    pool = whole[-whole.ctypes.data % HUGE_PAGE_BYTES :][:len_bytes]
    pool.fill(OVERWRITE_BYTE)
    return pool


class Pools:
    """Every side has the same source, so a reader knows what must arrive.

    After `lay_out`, a call takes row `source_ids[i]` of one side's `sources` to row
    `target_ids[i]` of the other's `targets`.
    """

    def __init__(self, len_bytes: int) -> None:
        self.source, self.target, self.expected = (new_pool(len_bytes) for _ in range(3))
        self.source_address, self.target_address = self.source.ctypes.data, self.target.ctypes.data
        self.words = self.source.view(np.uint64)
        self.words[:] = np.arange(1, len(self.words) + 1, dtype=np.uint64) * np.uint64(WORD_STEP)

    def lay_out(self, order: Order) -> None:
        """Each turn has its own ids and its own first word in each block, alike on all sides."""
        self.shape = shape = order.shape
        rng = np.random.default_rng(order.serial)
        self.source_ids, self.target_ids = (rng.permutation(shape.count) for _ in range(2))
        self.sources, self.targets, expected = (
            pool[: shape.len_bytes].reshape(shape.count, shape.block_bytes)
            for pool in (self.source, self.target, self.expected)
        )
        firsts = self.sources.view(np.uint64)[:, 0]
        firsts[:] = rng.integers(1 << 63, size=shape.count, dtype=np.uint64)
        if shape.count > 1:
            self.sources.take(self.source_ids[self.target_ids.argsort()], 0, expected, "clip")
        self.expected_address = (expected if shape.count > 1 else self.source).ctypes.data
        self.overwrite(0)

    def stamp(self, index: int) -> None:
        """Changes both ends of one piece, so that an echo of an earlier one fails the check."""
        self.words[0] = self.words[self.shape.len_bytes // WORD_BYTES - 1] = index + 1

    def overwrite(self, _index: int) -> None:
        ctypes.memset(self.target_address, OVERWRITE_BYTE, self.shape.len_bytes)

    def check(self, index: int) -> None:
        if _memcmp(self.target_address, self.expected_address, self.shape.len_bytes):
            raise WrongBytesError(f"wrong bytes in call {index} of {self.shape.spelling}")
