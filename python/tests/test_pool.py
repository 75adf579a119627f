"""The pool: best fit, waiting in line, and freeing tensors early."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorwire as tw
from samples import pattern

MIB = 1 << 20
PATIENCE = 30.0


def wait_for_line(pool, length):
    deadline = time.monotonic() + PATIENCE
    while pool.stats().waiting != length:
        assert time.monotonic() < deadline
        os.sched_yield()


def test_a_tensor_takes_the_smallest_hole_and_holes_merge():
    pool = tw.Pool(1024)
    wide, _, narrow, _last = pieces = [pool.empty(n, "uint8") for n in (512, 64, 128, 320)]
    address = narrow.address
    wide.free()
    narrow.free()
    assert pool.stats() == tw.PoolStats(1024, 640, 512, 0)
    assert pool.empty((2, 10), "float32").address == address
    for piece in pieces:
        piece.free()
    assert pool.stats() == tw.PoolStats(1024, 1024, 1024, 0)


def test_threads_take_turns_with_a_contended_region():
    pool, start = tw.Pool("1MiB"), threading.Barrier(4)
    base, unserved = pool.empty(1, "uint8").address, [0, 1, 2, 3]

    def take(_):
        start.wait()
        tensor = pool.empty(MIB - 1, "uint8", wait=PATIENCE)
        unserved.pop()
        wait_for_line(pool, len(unserved))
        return tensor.address

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(take, range(4))) == [base] * 4
    assert pool.stats().free_bytes == MIB


def test_an_impossible_size_is_refused_at_once():
    pool = tw.Pool("1MiB")
    with pytest.raises(tw.OutOfMemory, match=str(2**40)):
        pool.empty(2**40, "uint8", wait=None)
    assert pool.empty(MIB, "uint8").nbytes == MIB


def test_a_wait_that_runs_out_says_what_was_asked_and_free():
    pool = tw.Pool(4096)
    held, start = pool.empty(3072, "uint8"), time.monotonic()
    with pytest.raises(tw.OutOfMemory, match=r"2000.*1024"):
        pool.empty(2000, "uint8", wait=0.15)
    assert time.monotonic() - start >= 0.15
    assert pool.stats() == tw.PoolStats(4096, 4096 - held.nbytes, 1024, 0)


def test_a_large_request_is_served_before_later_small_ones():
    pool = tw.Pool("1MiB")
    quarters = [pool.empty(MIB // 4, "uint8") for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        large, small = threads.submit(pool.empty, MIB, "uint8", PATIENCE), []
        wait_for_line(pool, 1)
        for quarter in quarters[1:]:
            quarter.free()
            with pytest.raises(tw.OutOfMemory):
                pool.empty(64, "uint8")
            small.append(threads.submit(pool.empty, 64, "uint8", PATIENCE))
            wait_for_line(pool, 1 + len(small))
        quarters[0].free()
        assert (large.result().nbytes, pool.stats().waiting) == (MIB, 3)
        large.result().free()
        assert len({request.result().address for request in small}) == 3


def test_a_free_that_races_a_request_always_serves_it():
    pool, start, slowest = tw.Pool(64), threading.Barrier(2), 0.0

    def free(tensor):
        start.wait()
        tensor.free()

    held = pool.empty(64, "uint8")
    with ThreadPoolExecutor(1) as thread:
        for _ in range(500):
            freeing = thread.submit(free, held)
            start.wait()
            began = time.monotonic()
            held = pool.empty(64, "uint8", wait=10.0)
            slowest = max(slowest, time.monotonic() - began)
            freeing.result()
    assert slowest < 5.0


@pytest.mark.parametrize("share", [tw.Tensor.numpy, tw.Tensor.memoryview, np.from_dlpack, tw.raw])
def test_a_freed_tensor_returns_once_nothing_shares_it(share):
    pool = tw.Pool(64)
    tensor = pool.empty(16, "int32")
    tensor.numpy()[:] = pattern(16)
    shared = share(tensor)
    tensor.free()
    tensor.free()
    assert repr(tensor) == "<tensorwire.Tensor, freed>"
    with pytest.raises(tw.Closed, match="freed"):
        share(tensor)
    assert (pool.stats().free_bytes, shared.tobytes()) == (0, pattern(16).tobytes())
    del shared
    assert pool.stats().free_bytes == 64


def test_readers_map_a_tensor_that_has_outlived_its_pool(owner, reader):
    tensor = tw.Pool("1MiB").empty((256, 1024), "int32")
    tensor.numpy()[:] = pattern((256, 1024))
    owner.publish({"a": tensor})
    tensor.free()
    assert np.array_equal(reader.get(["a"])["a"].numpy(), pattern((256, 1024)))
    assert reader.stats().transports["shm"].mapped_bytes == MIB


def test_ctrl_c_leaves_the_line(script):
    child = script("""
        import os, signal, threading
        pool = tw.Pool(128)
        held = pool.empty(64, "uint8")
        def interrupt():
            while not pool.stats().waiting:
                os.sched_yield()
            os.kill(os.getpid(), signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt).start()
        try:
            pool.empty(128, "uint8", wait=None)
        except KeyboardInterrupt:
            print(pool.stats().waiting, pool.empty(64, "uint8").nbytes)
    """)
    assert child.finish() == "0 64\n"


@pytest.mark.parametrize(("size", "kind"), [(0, ValueError), ("big", ValueError), (1.5, TypeError)])
def test_a_wrong_size_is_refused(size, kind):
    with pytest.raises(kind):
        tw.Pool(size)
