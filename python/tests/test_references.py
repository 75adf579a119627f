"""The library's functions that take Python's own objects leave every reference count as it was."""

import gc
import sys
import tracemalloc

import numpy as np
import pytest

import tensorwire as tw
from samples import pattern

CALLS = 1000


class Arguments:
    """Objects that nothing else refers to, and so have counts that only a call can change."""

    def __init__(self, peer):
        self.peer, self.source = peer, f"{peer.contact} "
        self.key, self.offered, self.absent = (f"{name}/{peer.id}" for name in "koa")
        self.version, self.seconds, self.meta = int("1000"), float("30"), bytes(range(9))
        self.numpy_version = np.int64(self.version)
        self.data, self.out, self.buffer = pattern(4), np.zeros(4, "int32"), bytearray(16)
        self.memory = memoryview(self.buffer).cast("i")
        self.view, self.tensor = tw.shard(self.out, [0], [4]), tw.empty(4, "int32")
        self.keys, self.ids, self.id_array = [self.offered], [3, 2, 1, 0], np.arange(4)
        self.batch, self.wrong = {self.offered: self.out}, object()
        peer.publish({self.offered: self.data}, version=self.version)

    def counts(self):
        gc.collect()
        classes = {kind.__name__: kind for kind in (tw.Receipt, tw.Op, tw.NotFound, np.ndarray)}
        return {name: sys.getrefcount(value) for name, value in (vars(self) | classes).items()}


def publish(peer, a):
    peer.publish({a.key: a.data}, version=a.version, meta=a.meta)
    assert peer.withdraw([a.key], version=a.version, grace=a.seconds).failures == {}


def publish_async(peer, a):
    peer.publish_async([(a.key, a.memory)], version=a.numpy_version, meta=a.buffer).result()
    peer.withdraw_async(iter([a.key])).result()


def send(peer, a):
    sent = peer.send({a.key: a.tensor}, ttl=a.seconds, listed=False)
    peer.skip([a.key], source=a.source, wait=a.seconds)
    sent.result()


def fetch(peer, a):
    for out in (a.out, a.memory, a.view, a.tensor):
        assert peer.fetch({a.offered: out}, version=a.version, wait=a.seconds).bytes == 16


def fetch_async(peer, a):
    assert peer.fetch_async(a.batch, source=a.source).result().version == a.version
    peer.fetch_async({a.absent: a.out}, wait=None)


def blocks(peer, a):
    for ids in (a.ids, a.id_array, range(4)):
        assert tw.blocks(a.view, ids, axis=-1).shape == (4,)


def get_and_pin(peer, a):
    assert list(peer.get(a.keys, source=a.source)) == list(peer.pin(a.keys)) == a.keys


def put(peer, a):
    peer.put({a.key: a.data}, version=a.version, meta=a.meta)
    peer.put_async({a.key: a.view}, version=a.version).result()
    peer.delete([a.key], version=a.version)


def commit(peer, a):
    peer.create({a.key: 16}).commit(version=a.version, meta=a.meta)
    peer.delete_async([a.key]).result()


def exists_and_stat(peer, a):
    assert peer.exists(a.keys, hold=a.seconds) == peer.exists_async(a.keys).result() == [True]
    assert peer.stat(a.keys, version=a.version)[0].version == a.version


def failing_keys(peer, a):
    batch = [(a.absent, a.out), (a.absent, a.buffer), (a.offered, a.tensor)]
    assert list(peer.fetch(batch, wait=0, partial=True).failures) == [a.absent]
    with pytest.raises(tw.NotFound):
        peer.fetch_async({a.absent: a.out}, wait=0).result()
    with pytest.raises(tw.AlreadyExists):
        peer.publish({a.offered: a.data}, version=a.version)


def bad_arguments(peer, a):
    for call, error in [
        (lambda: peer.publish({a.key: a.data, a.absent: a.wrong}), TypeError),
        (lambda: peer.send({a.key: a.data, a.wrong: a.data}), TypeError),
        (lambda: peer.publish({a.key: a.buffer, "": a.data}), ValueError),
        (lambda: peer.fetch({a.key: a.out, a.absent: a.meta}), ValueError),
        (lambda: peer.fetch(a.batch, version=a.wrong), TypeError),
        (lambda: peer.fetch(a.batch, source=a.key), ValueError),
        (lambda: peer.exists([a.key, a.wrong]), TypeError),
        (lambda: tw.blocks(a.view, [a.version]), ValueError),
    ]:
        with pytest.raises(error):
            call()


CASES = [
    *(publish, publish_async, send, fetch, fetch_async, blocks, get_and_pin, put, commit),
    *(exists_and_stat, failing_keys, bad_arguments),
]


@pytest.mark.parametrize("case", CASES)
def test_calls_keep_no_argument_and_leak_no_object(owner, case):
    arguments = Arguments(owner)

    def repeat(count):
        for _ in range(count):
            case(owner, arguments)
        # What the library's threads were about to let go of has come back by the end of this.
        owner.withdraw([arguments.absent])
        return arguments.counts(), sys.getrefcount(None), sys.getrefcount(True)

    counts, nones, trues = repeat(10)
    tracemalloc.start()
    try:
        later_counts, later_nones, later_trues = repeat(CALLS)
        kept_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert later_counts == counts
    # The interpreter's caches move these a little. No object is smaller than 16 bytes.
    assert abs(later_nones - nones) + abs(later_trues - trues) < CALLS // 2
    assert kept_bytes < 16 * CALLS
