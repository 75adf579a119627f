"""The largest batches. The bound is loose, and catches work that grows with a batch's square."""

import random
import time

import numpy as np
import pytest
from callers import Blobs, ones, results, same, value_of

from tensorwire.compat.yuanrong import HeteroClient

pytestmark = pytest.mark.slow

KEYS = [f"key_{index}" for index in range(10_000)]


@pytest.fixture(autouse=True)
def bounded():
    start = time.process_time()
    yield
    assert time.process_time() - start < 20


@pytest.fixture
def rows():
    return value_of("rows", (len(KEYS), 16)), ones((len(KEYS), 16))


def test_10000_host_keys(client, other, rows):
    source, out = rows
    client.mset_d2h(KEYS, list(source))
    assert other.mget_h2d(KEYS, list(out)) == []
    assert same(out, source)
    assert other.delete(KEYS[::2]) == []
    assert other.exist(KEYS * 10) == [False, True] * 50_000


def test_10000_buffers(kv):
    buffers = kv.mcreate(KEYS, list(map(len, KEYS)))
    for key, buffer in zip(KEYS, buffers, strict=True):
        buffer.MutableData()[:] = key.encode()
    kv.mset_buffer(buffers)
    assert [bytes(found).decode() for found in kv.get_buffers(KEYS)] == KEYS


def test_10000_device_keys(client, other, rows):
    source, out = rows
    assert client.dev_mset(KEYS, list(source)) == other.dev_mget(KEYS, list(out)) == []
    assert same(out, source)
    assert client.dev_local_delete(KEYS) == client.dev_delete(KEYS) == []


def test_10000_hand_offs_with_the_receiver_first(client, other, rows):
    source, out = rows
    received = other.dev_recv(KEYS, list(out))
    assert results(client.dev_send(KEYS, list(source)) + received) == [[]] * 20_000
    assert same(out, source)


def test_10000_deleted_offers_each_fail(client, rows):
    futures = client.dev_send(KEYS, list(rows[0]))
    assert client.dev_delete(KEYS) == []
    for key, future in zip(KEYS, futures, strict=True):
        with pytest.raises(RuntimeError) as caught:
            future.get()
        assert repr(key) in str(caught.value)


def test_a_range_of_each_of_8192_blobs(hetero, new_client):
    source, out = Blobs([512] * 8192, "a"), Blobs([8] * 8192, src_offset=100)
    assert hetero.dev_mset(["a"], [source.list]) == []
    start = time.process_time()
    assert new_client(HeteroClient).dev_mget(["a"], [out.list]) == []
    assert time.process_time() - start < 2
    assert out.holds([blob[100:108] for blob in source.contents()])


def test_8192_blocks_in_one_key(client, other):
    layer, out = value_of("a", (8192, 64)), ones((8192, 64))
    ours, theirs = (np.random.default_rng(seed).permutation(8192).tolist() for seed in (0, 1))
    sent = client.put_page_attn_layerwise_d2d(["a"], [layer], ours)
    assert results(other.get_page_attn_layerwise_d2d(["a"], [out], theirs) + sent) == [[], []]
    assert same(out[theirs], layer[ours])


@pytest.mark.parametrize("namespace", ["host", "device"])
def test_every_key_may_have_its_own_blob_sizes(hetero, new_client, namespace):
    keys, reader = KEYS[:500], new_client(HeteroClient)
    layouts = [random.Random(key).choices(range(1, 99), k=4) for key in keys]
    sources, outs = list(map(Blobs, layouts, keys)), list(map(Blobs, layouts))
    on_host = namespace == "host"
    write, read = (
        (hetero.mset_d2h, reader.mget_h2d) if on_host else (hetero.dev_mset, reader.dev_mget)
    )
    assert not write(keys, [source.list for source in sources])
    assert read(keys, [out.list for out in outs], 0) == []
    assert all(out.holds(source.contents()) for out, source in zip(outs, sources, strict=True))
