"""One rank that holds every verb against NumPy: `against_numpy.py shm|tcp|mix SIZES...`.

Reductions combine in rank order, 16-bit floats in float32, and so does the reference: the tolerance
is 0. Each size gets every dtype and reduction, except that from 4 MiB up they are paired off.
"""

import functools
import itertools
import os
import sys

import numpy as np

import tensorwire as tw

REDUCTIONS = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}
DTYPES = [f"{u}int{bits}" for bits in (8, 16, 32, 64) for u in ("", "u")]
DTYPES += ["float16", "bfloat16", "float32", "float64"]
LARGE_BYTES = 4 << 20
# Data repeats after this many elements, which makes large references cheap. It is a prime, so a
# misplaced chunk still shows.
PERIOD = 4099


def storage(dtype):
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


def widen(values, dtype):
    if dtype == "bfloat16":
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32) if dtype == "float16" else values


def narrow(values, dtype):
    if dtype != "bfloat16":
        return values.astype(dtype)
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


@functools.cache
def period(rank, dtype):
    random = np.random.default_rng([rank, DTYPES.index(dtype)])
    if "float" in dtype:
        return narrow(random.standard_normal(PERIOD), dtype)
    # Odd, so that products do not end up as 0.
    return np.frombuffer(random.bytes(PERIOD * storage(dtype).itemsize), dtype) | 1


def part(values, start, count):
    return np.tile(np.roll(values, -start), count // PERIOD + 1)[:count]


def typed(array, dtype):
    return tw.from_pointer(array.ctypes.data, array.shape, dtype, owner=array)


def check(got, expected, *case):
    assert np.array_equal(got.view(np.uint8), expected.view(np.uint8)), case


def reductions(group, dtype, op, count):
    inputs = [widen(period(rank, dtype), dtype) for rank in range(group.size)]
    reduced = narrow(functools.reduce(REDUCTIONS[op], inputs), dtype)
    own, share = part(period(group.rank, dtype), 0, count), count // group.size
    out = np.zeros(share, own.dtype)
    group.reduce_scatter(typed(out, dtype), typed(own[: share * group.size], dtype), op=op)
    check(out, part(reduced, group.rank * share, share), "reduce_scatter", dtype, op, count)
    group.all_reduce(typed(own, dtype), op=op)
    check(own, part(reduced, 0, count), "all_reduce", dtype, op, count)


def movements(group, dtype, count):
    rank, size, share = group.rank, group.size, count // group.size

    def data(owner, start=0, count=count):
        return part(period(owner, dtype), start, count)

    own, out = data(rank), np.zeros(count, storage(dtype))
    sending = group.send_async(typed(own, dtype), (rank + 1) % size)
    group.recv(typed(out, dtype), (rank - 1) % size)
    sending.result()
    check(out, data((rank - 1) % size), "recv", dtype, count)

    root, out = count % size, own.copy()
    group.broadcast(typed(out, dtype), root)
    check(out, data(root), "broadcast", dtype, count)

    out = np.zeros(share * size, own.dtype)
    group.all_gather(typed(out, dtype), typed(own[:share], dtype))
    check(out, np.concatenate([data(r, 0, share) for r in range(size)]), "all_gather", dtype, count)

    group.all_to_all(typed(out, dtype), typed(own[: share * size], dtype))
    expected = np.concatenate([data(r, rank * share, share) for r in range(size)])
    check(out, expected, "all_to_all", dtype, count)

    # By sender and receiver. Some are empty.
    splits = np.add.outer(np.arange(size), 2 * np.arange(size) + 1) % 3 * share // 2
    out, sent = np.zeros(splits[:, rank].sum(), own.dtype), own[: splits[rank].sum()]
    group.all_to_all(
        typed(out, dtype), typed(sent, dtype), out_splits=splits[:, rank], in_splits=splits[rank]
    )
    expected = [data(r, splits[r, :rank].sum(), splits[r, rank]) for r in range(size)]
    check(out, np.concatenate(expected), "uneven all_to_all", dtype, count)


def main(mode, *sizes):
    only_tcp = mode == "tcp" or (mode == "mix" and os.environ["TENSORWIRE_RANK"] == "1")
    with tw.init(transports=["tcp"] if only_tcp else None) as group:
        for len_bytes in map(int, sizes):
            counts = {dtype: -(-len_bytes // storage(dtype).itemsize) for dtype in DTYPES}
            large = len_bytes >= LARGE_BYTES
            paired = zip(DTYPES, itertools.cycle(REDUCTIONS))
            for dtype, op in paired if large else itertools.product(DTYPES, REDUCTIONS):
                reductions(group, dtype, op, counts[dtype])
            for dtype in ["float32"] if large else DTYPES:
                movements(group, dtype, counts[dtype])
        others = [rank for rank in range(group.size) if rank != group.rank]
        for other in others:
            group.send(b"x", other)
        used = sorted({group.recv(bytearray(1), other).transports[0] for other in others})
        sys.stdout.write(f"{group.rank} {'+'.join(used)}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
