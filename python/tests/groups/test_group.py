"""`Group` as Python sees it: arguments, errors, lifetimes, queues and `await`."""

import asyncio
import os
import signal
import threading

import numpy as np
import pytest

import tensorwire as tw
from samples import both_transports, collected, pattern

LARGE = 100_000


@pytest.fixture
def pair(owner, reader):
    joins = [peer.group_async("pair", rank=r, size=2) for r, peer in enumerate([owner, reader])]
    with joins[0].result() as first, joins[1].result() as second:
        yield first, second


def test_a_group_describes_itself_and_leaves_its_peer_open(pair, reader):
    second = pair[1]
    assert (second.name, second.rank, second.size, second.peer) == ("pair", 1, 2, reader)
    assert repr(second) == "<tensorwire.Group 'pair', rank 1 of 2>"
    second.close()
    with pytest.raises(tw.Closed):
        second.barrier()
    assert reader.list() == []


@both_transports
def test_messages_match_by_tag_and_take_any_strides(pair, transport):
    small, large = pattern(5), pattern((LARGE, 2))
    sends = [pair[0].send_async(large[:, 1], 1, tag=2**32 - 1), pair[0].send_async(small, 1)]
    got_small, got_large = np.empty_like(small), np.empty(LARGE, large.dtype)
    pair[1].recv(got_small, 0)
    receipt = pair[1].recv(got_large[::-1], 0, tag=2**32 - 1)
    assert (receipt.bytes, receipt.transports) == (4 * LARGE, [transport])
    assert [send.result().bytes for send in sends] == [4 * LARGE, 20]
    assert np.array_equal(got_small, small)
    assert np.array_equal(got_large[::-1], large[:, 1])


def test_a_dropped_send_or_collective_goes_on_and_then_frees_its_tensor(pair):
    sent, added, got = pattern(LARGE), np.ones(LARGE, np.int32), np.empty(LARGE, np.int32)
    freed = [collected(sent), collected(added)]
    pair[0].send_async(sent, 1)
    pair[0].all_reduce_async(added)
    del sent, added
    assert not any(event.is_set() for event in freed)
    pair[1].recv(got, 0)
    pair[1].all_reduce(got)
    assert np.array_equal(got, pattern(LARGE) + 1)
    assert all(event.wait(60) for event in freed)


def test_a_dropped_recv_is_cancelled(pair):
    dropped, kept = bytearray(2), bytearray(2)
    pair[1].recv_async(dropped, 0)
    pair[0].send(b"ab", 1)
    pair[1].recv(kept, 0)
    assert (dropped, kept) == (bytes(2), b"ab")


def test_ops_can_be_awaited_and_queued(pair, owner):
    async def total(group):
        values = np.array([group.rank + 2.0])
        await group.all_reduce_async(values, op="product")
        return values[0]

    async def both():
        return await asyncio.gather(*map(total, pair))

    assert asyncio.run(both()) == [6, 6]
    queue = owner.queue()
    barrier = pair[0].barrier_async(queue=queue)
    assert queue.poll() == []
    pair[1].barrier()
    assert queue.poll(timeout=60) == [barrier]


def test_ranks_that_disagree_all_get_mismatch_and_may_go_on(pair):
    for other in (np.ones(3), np.ones(2, np.int64)):
        for op in (pair[0].all_reduce_async(np.ones(2)), pair[1].all_reduce_async(other)):
            with pytest.raises(tw.Mismatch):
                op.result()
    assert all(op.result() for op in [group.barrier_async() for group in pair])


def test_a_failed_join_raises(owner, reader):
    with pytest.raises(tw.Timeout, match="rank 1"):
        owner.group("lonely", rank=0, size=2, wait=0.01)
    for join in (owner.group_async("g", rank=0, size=2), reader.group_async("g", rank=1, size=3)):
        with pytest.raises(tw.Mismatch):
            join.result()


def test_ctrl_c_cancels_a_recv(pair):
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    timer = threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGVTALRM])
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        pair[1].recv(bytearray(2), 0)
    signal.signal(signal.SIGVTALRM, before)
    pair[0].send(b"ab", 1)
    assert pair[1].recv(bytearray(2), 0).bytes == 2


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda g: g.send(b"", 2), ValueError, "dst must be from 0 to 1"),
        (lambda g: g.send(b"", 1, tag=-1), ValueError, "tag"),
        (lambda g: g.send("text", 1), TypeError, "tensor: "),
        (lambda g: g.recv(b"a", 1), ValueError, "read-only"),
        (lambda g: g.broadcast(bytearray(1), "0"), TypeError, "root"),
        (lambda g: g.all_reduce(np.ones(1), op="mean"), ValueError, "sum, product, min, max"),
        (lambda g: g.all_reduce(np.ones(1, np.complex64)), ValueError, "complex64"),
        (lambda g: g.all_gather(None, np.ones(1)), TypeError, "out: "),
        (lambda g: g.all_gather(np.ones(3), np.ones(1)), ValueError, "out"),
        (lambda g: g.all_to_all(np.ones(2), np.ones(2), in_splits=[2]), ValueError, "2 ranks"),
        (lambda g: g.all_to_all(np.ones(2), np.ones(2), in_splits=[3, -1]), ValueError, "negative"),
        (lambda g: g.peer.group("g", rank=2, size=2), ValueError, "rank"),
        (lambda g: g.peer.group("g", rank=0, size=1025), tw.LimitExceeded, "1024"),
        (lambda g: tw.Group(), TypeError, "tw.init"),
    ],
)
def test_bad_arguments_are_refused(pair, call, error, words):
    with pytest.raises(error, match=words):
        call(pair[0])
