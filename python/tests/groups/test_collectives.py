"""Every verb, dtype and reduction against NumPy. The checks are in `against_numpy.py`."""

import sys
from pathlib import Path

import pytest

from jobs import under

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

PROGRAM = Path(__file__).with_name("against_numpy.py")
QUICK = [0, 1, 1001, 70_001]
FULL = [16 << 10, (16 << 10) + 1, 300_001, (1 << 20) + 7, (5 << 20) + 3, 64 << 20]
# In a mix, rank 1 has only tcp.
CASES = [(size, mode) for size in (1, 2, 3, 5, 8) for mode in ("shm", "tcp", "mix")]
CASES = [(size, mode) for size, mode in CASES if mode != "mix" or size > 2]


def run(start, size, mode, sizes):
    lines = start(under("run", size, sys.executable, PROGRAM, mode, *sizes)).finish()
    assert [line.split()[0] for line in lines] == list(map(str, range(size)))
    if size > 1:
        assert lines[0] == f"0 {'shm+tcp' if mode == 'mix' else mode}"


@pytest.mark.parametrize(("size", "mode"), CASES)
def test_collectives_equal_numpy(start, size, mode):
    run(start, size, mode, QUICK)


def test_collectives_of_64_mib_equal_numpy(start):
    run(start, 2, "shm", [64 << 20])


@pytest.mark.full
@pytest.mark.parametrize(("size", "mode"), CASES)
def test_collectives_equal_numpy_up_to_64_mib(start, size, mode):
    run(start, size, mode, FULL)
