"""Data and marks that the tests share."""

import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]

both_transports = pytest.mark.parametrize("transport", ["shm", "tcp"])


def pattern(shape, dtype="int32", seed=0):
    """Values that depend on the seed and the position."""
    return np.random.default_rng(seed).integers(1, 2**31, shape).astype(dtype)


def collected(value):
    """An event that is set once the value has been freed."""
    event = threading.Event()
    weakref.finalize(value, event.set)
    return event


def mapping_of(address):
    """The line of /proc/self/maps that holds an address."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < end:
            return line
    return None
