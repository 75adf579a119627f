"""The scenarios that callers of the original run, between real processes and to the byte."""

import re

import numpy as np
import pytest
from callers import (
    FUTURE_MS,
    OldDLPack,
    OnlyDLPack,
    ones,
    random_keys,
    results,
    same,
    value_of,
)

from samples import ROOT
from tensorwire.compat.yuanrong import CopyRange, FutureTimeoutException

RANKS = 8


def barrier(ranks, line):
    for rank in ranks:
        rank.expect(line)
    for rank in ranks:
        rank.tell()


@pytest.mark.parametrize("first", ["sender", "receiver"])
def test_t1_send_recv(process, first):
    sources = {
        "sender": """
            keys = random_keys(1)
            futures = client.dev_send(keys, [value_of(keys[0], (10, 20))])
            print("posted")
            assert results(futures) == [[]]
        """,
        "receiver": """
            keys, out = random_keys(1), ones((10, 20))
            futures = client.dev_recv(keys, [out])
            print("posted")
            assert results(futures) == [[]]
            assert out.nbytes == 800 and same(out, value_of(keys[0], (10, 20)))
        """,
    }
    early = process(sources.pop(first))
    early.expect("posted")
    late = process(*sources.values())
    assert (early.finish(), late.finish()) == ("", "posted\n")


def test_t2_host_async(process, client):
    process("""
        keys = random_keys(2)
        tensors = [value_of(key, (1, 1024), "float16") for key in keys]
        assert client.async_mset_d2h(keys, tensors).get(FUTURE_MS) == []
    """).finish()
    keys = random_keys(2)
    outs = [np.zeros((1, 1024), "float16") for _ in keys]
    assert client.async_mget_h2d(keys, outs).get(FUTURE_MS) == []
    assert client.delete(keys) == []
    assert same(outs, [value_of(key, (1, 1024), "float16") for key in keys])


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack, OldDLPack])
def test_t3_t4_host_sync_with_each_tensor_type(client, other, wrap):
    keys = random_keys(2)
    tensors = [value_of(key, (1, 1024), "float16") for key in keys]
    outs = [np.zeros((1, 1024), "float16") for _ in keys]
    assert client.mset_d2h(keys, list(map(wrap, tensors))) is None
    assert other.exist(keys) == [True, True]
    assert other.mget_h2d(keys, list(map(wrap, outs))) == []
    assert other.delete(keys) == []
    assert same(outs, tensors)
    assert client.exist(keys) == [False, False]


@pytest.mark.parametrize("first", ["setter", "getter"])
def test_t5_dev_set_get(process, first):
    sources = {
        "setter": """
            keys = random_keys(1)
            assert client.dev_mset(keys, [value_of(keys[0])]) == []
            meet("started")
        """,
        "getter": """
            keys, out = random_keys(1), ones()
            print("started")
            assert client.dev_mget(keys, [out], 20_000) == []
            assert client.dev_delete(keys) == []
            assert out.nbytes == 24 and same(out, value_of(keys[0]))
        """,
    }
    started = {}
    for role in sorted(sources, key=lambda role: role != first):
        started[role] = process(sources[role])
        started[role].expect("started")
    started["getter"].finish()
    started["setter"].finish()


def test_t6_layerwise_d2d(process, client):
    sender = process("""
        keys = random_keys(1)
        layers = [value_of(keys[0], (4, 32, 128, 16))]
        assert client.dev_delete(keys) == []
        assert results(client.put_page_attn_layerwise_d2d(keys, layers, [0, 1, 2, 3])) == [[]]
    """)
    keys, layers = random_keys(1), [ones((4, 32, 128, 16))]
    assert results(client.get_page_attn_layerwise_d2d(keys, layers, [0, 1, 2, 3])) == [[]]
    sender.finish()
    (blobs,) = client.page_attn_layerwise_dbls(layers, [0, 1, 2, 3])
    assert [blob.get_size() for blob in blobs.get_blobs()] == [262_144] * 4
    assert same(layers[0], value_of(keys[0], (4, 32, 128, 16)))


def test_t7_blockwise_host(process, client):
    process("""
        keys = random_keys(4)
        layers = [value_of(key, (4, 32, 128, 16), "float16") for key in keys]
        assert client.mset_page_attn_blockwise_d2h(keys, layers, [0, 1, 2, 3]).get(FUTURE_MS) == []
    """).finish()
    keys = random_keys(4)
    layers = [np.zeros((4, 32, 128, 16), "float16") for _ in keys]
    assert client.mget_page_attn_blockwise_h2d(keys, layers, [0, 1, 2, 3]).get(FUTURE_MS) == []
    assert client.delete(keys) == []
    lists = client.page_attn_blockwise_dbls(layers, [0, 1, 2, 3], 0)
    assert [[blob.size for blob in blobs.blob_list] for blobs in lists] == [[131_072] * 4] * 4
    assert same(layers, [value_of(key, (4, 32, 128, 16), "float16") for key in keys])


def test_t8_async_dev_delete(process, client):
    setter = process("""
        keys = random_keys(100)
        assert client.dev_mset(keys, [value_of(key) for key in keys]) == []
        input()
    """)
    keys = random_keys(100)
    outs = [ones() for _ in keys]
    assert client.dev_mget(keys, outs, 20_000) == []
    assert client.async_dev_delete(keys).get() == []
    assert same(outs, [value_of(key) for key in keys])
    with pytest.raises(RuntimeError, match="100 keys failed"):
        client.dev_mget(keys, outs)
    setter.tell()
    setter.finish()


def test_t9_keys_must_be_a_list(client):
    with pytest.raises(TypeError, match="keys must be of type list, not str"):
        client.dev_send("only_key", [])


def test_t10_a_non_contiguous_tensor_is_not_advertised(client, owner):
    with pytest.raises(TypeError, match="not contiguous"):
        client.dev_mset(["key"], [value_of("key").T])
    assert owner.list() == []


def spans(blobs):
    return [(blob.get_dev_ptr(), blob.get_size()) for blob in blobs.get_blob_list()]


def test_t11_layerwise_blobs(client):
    layers = [ones((20, 3, 4), "float16") for _ in range(2)]
    assert list(map(spans, client.page_attn_layerwise_dbls(layers, [0, 1, 2]))) == [
        [(layer.ctypes.data + offset, 24) for offset in (0, 24, 48)] for layer in layers
    ]


def test_t12_blockwise_blobs(client):
    layers = [ones((20, 3, 4), "float16") for _ in range(2)]
    lists = client.page_attn_blockwise_dbls(layers, [0, 1, 2], 5)
    assert list(map(spans, lists)) == [
        [(layer.ctypes.data + 24 * i, 24) for layer in layers] for i in range(3)
    ]
    assert [blobs.get_dev_idx() for blobs in lists] == [5, 5, 5]


@pytest.mark.parametrize("first", [0, 8])
def test_t13_range_across_processes(process, client, first):
    setter = process("""
        tensor = np.arange(16, dtype="float32").reshape(2, 8)
        assert client.dev_mset(random_keys(1), [tensor]) == []
        input()
    """)
    keys, out = random_keys(1), ones((1, 8))
    assert client.dev_mget_into_tensor(keys, out, [CopyRange(4 * first, 0, 32)], 20_000) == []
    assert client.dev_delete(keys) == []
    assert same(out, np.arange(first, first + 8, dtype="float32"))
    setter.tell()
    setter.finish()


def test_t14_ranges_same_client(client):
    keys, out = random_keys(2), ones(50)
    for key, start in zip(keys, (0, 100), strict=True):
        assert client.dev_mset([key], [np.arange(start, start + 50, dtype="float32")]) == []
    ranges = [CopyRange(0, 0, 100), CopyRange(100, 100, 100)]
    assert client.dev_mget_into_tensor(keys, out, ranges) == []
    assert client.dev_delete(keys) == []
    assert same(out, np.array([*range(25), *range(125, 150)], "float32"))


def test_t15_all_to_all(process):
    source = """
        mine = [f"{rank}_{j}" for j in range(8)]
        assert client.dev_mset(mine, [value_of(key) for key in mine]) == []
        meet("set")
        keys, outs = [f"{j}_{rank}" for j in range(8)], [ones() for _ in range(8)]
        assert client.dev_mget(keys, outs, 60_000) == []
        assert same(outs, [value_of(key) for key in keys])
        meet("got")
        assert client.dev_delete(mine) == []
    """
    ranks = [process(f"        rank = {rank}{source}") for rank in range(RANKS)]
    barrier(ranks, "set")
    barrier(ranks, "got")
    assert [rank.finish() for rank in ranks] == [""] * RANKS


def test_t16_all_gather(process):
    source = """
        every = [f"device_id_{i}" for i in range(8)]
        assert client.dev_mset([every[rank]], [value_of(every[rank])]) == []
        meet("set")
        keys, outs = every[:rank] + every[rank + 1 :], [ones() for _ in range(7)]
        assert client.dev_mget(keys, outs, 60_000) == []
        assert same(outs, [value_of(key) for key in keys])
        meet("got")
        assert client.dev_delete(every) == []
    """
    ranks = [process(f"        rank = {rank}{source}") for rank in range(RANKS)]
    barrier(ranks, "set")
    barrier(ranks, "got")
    assert [rank.finish() for rank in ranks] == [""] * RANKS


@pytest.mark.parametrize("timeout", [True, "1"])
def test_t17_timeout_type(client, timeout):
    keys, out = random_keys(1), ones((1, 1024))
    assert client.dev_mset(keys, [value_of(keys[0], (1, 1024))]) == []
    with pytest.raises(TypeError, match="sub_timeout_ms"):
        client.dev_mget_into_tensor(keys, out, [CopyRange(0, 0, 4096)], timeout)
    assert same(out, ones((1, 1024)))


def test_a_ring_that_receives_before_it_sends_cannot_deadlock(new_client):
    clients, outs = [new_client() for _ in range(3)], [ones(1 << 18) for _ in range(3)]
    receives = [c.dev_recv([f"to_{i}"], [outs[i]])[0] for i, c in enumerate(clients)]
    with pytest.raises(FutureTimeoutException):
        receives[0].get(0)
    keys = ["to_1", "to_2", "to_0"]
    sends = [c.dev_send([k], [value_of(k, 1 << 18)])[0] for k, c in zip(keys, clients, strict=True)]
    assert [future.get(FUTURE_MS) for future in receives + sends] == [[]] * 6
    assert same(outs, [value_of(f"to_{i}", 1 << 18) for i in range(3)])


def test_the_migration_pages_example_runs_as_written(script):
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs/yuanrong.md").read_text(), re.S)[1]
    assert script(source).finish() == source.rpartition("# ")[2]
