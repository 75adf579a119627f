"""Waiting, cancelling, queues and `await`."""

import asyncio
import select

import numpy as np
import pytest

import tensorwire as tw
from samples import pattern


def test_a_wait_that_expires_cancels_nothing(owner, reader):
    op = reader.get_async(["w"], wait=None)
    assert (op.wait(0), op.wait(0.15), op.done()) == (False, False, False)
    owner.publish({"w": b"abc"})
    assert op.wait()
    assert op.result() is op.result()
    assert op.result()["w"].tobytes() == b"abc"


def test_a_cancelled_op_ends_with_cancelled(reader):
    op = reader.fetch_async({"w": bytearray(1)}, wait=None)
    op.cancel()
    assert op.wait(10)
    with pytest.raises(tw.Cancelled):
        op.result()


def test_keys_can_be_waited_for_one_by_one(owner, reader):
    batch = {key: np.zeros(8, "int32") for key in ("good", "bad", "late")}
    op = reader.fetch_async(batch, wait=None)
    owner.publish({"good": pattern(8), "bad": pattern(9)})
    assert op.wait(keys=["good"])
    assert np.array_equal(batch["good"], pattern(8))
    with pytest.raises(tw.Mismatch, match="bad"):
        op.wait(keys=["good", "bad"])
    assert not op.wait(0, keys=["late"])
    assert list(op.failures()) == ["bad"]


def test_a_queue_keeps_its_ops_and_signals_their_ends(owner, reader):
    queue, outs = reader.queue(), np.zeros((300, 2), "int32")
    for number, out in enumerate(outs):
        reader.fetch_async({f"k{number}": out}, wait=None, queue=queue)
    assert (queue.poll(), select.select([queue], [], [], 0)[0]) == ([], [])
    owner.publish({f"k{number}": row for number, row in enumerate(pattern((300, 2)))})
    assert select.select([queue], [], [], 10)[0] == [queue]
    ended = []
    while len(ended) < 300:
        ended += queue.poll(timeout=None)
    assert sorted(op.keys for op in ended) == sorted((f"k{number}",) for number in range(300))
    assert np.array_equal(outs, pattern((300, 2)))
    assert select.select([queue], [], [], 0)[0] == []


def test_await_leaves_the_loop_free(owner, reader):
    async def main():
        gets = asyncio.gather(*(reader.get_async([f"k{n}"], wait=None) for n in range(50)))
        await asyncio.gather(*(owner.send({f"k{n}": bytes([n])}) for n in range(50)))
        with pytest.raises(tw.NotFound):
            await reader.get_async(["missing"], wait=0.01)
        return [got[f"k{n}"].tobytes() for n, got in enumerate(await gets)]

    assert asyncio.run(main()) == [bytes([n]) for n in range(50)]


def test_a_cancelled_await_has_ended_its_op(reader):
    op = reader.fetch_async({"never": bytearray(1)}, wait=None)

    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(op, 0.05)
        assert op.done()

    asyncio.run(main())
    assert type(op.failures()["never"]) is tw.Cancelled
