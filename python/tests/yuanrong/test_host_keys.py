"""The host namespace, through all three clients."""

import gc
import random
import threading
import time

import numpy as np
import pytest
from callers import FUTURE_MS, Blobs, ones, same, value_of

import tensorwire as tw
from samples import collected
from tensorwire.compat.yuanrong import (
    CacheType,
    ExistenceOpt,
    FutureTimeoutException,
    HeteroClient,
    KVClient,
    SetParam,
    WriteMode,
)


def param(**fields):
    made = SetParam()
    vars(made).update(fields)
    return made


def read(client, key):
    out = ones()
    assert client.mget_h2d([key], [out]) == []
    return out


def write(kv, key, data, **options):
    (buffer,) = kv.mcreate([key], [len(data)], **options)
    buffer.MutableData()[:] = data
    assert kv.mset_buffer([buffer]) is None


def test_one_name_is_two_keys_and_neither_delete_touches_the_other(client):
    client.mset_d2h(["a", "b"], [value_of("host a"), value_of("host b")])
    assert client.dev_mset(["a", "b", "c"], [value_of(key) for key in "abc"]) == []
    assert client.delete(["a"]) == client.dev_delete(["b"]) == []
    assert client.exist(["c", "b", "a"]) == [False, True, False]
    outs = [ones(), ones()]
    assert client.dev_mget(["a", "b"], outs) == ["b"]
    assert same([*outs, read(client, "b")], [value_of("a"), ones(), value_of("host b")])


def test_a_value_is_a_copy_that_outlives_its_writer(process, client):
    process("""
        tensor = value_of("a")
        client.mset_d2h(["a"], [tensor])
        tensor[:] = 0
    """).finish()
    assert same(read(client, "a"), value_of("a"))


def test_only_bytes_travel(client):
    client.mset_d2h(["a"], [value_of("a")])
    out = ones((4, 1, 3), "int16")
    assert client.mget_h2d(["a"], [out]) == []
    assert same(out, value_of("a"))


def test_mset_keeps_the_old_value_and_the_kv_client_overwrites(client, other, hetero, kv):
    client.mset_d2h(["a"], [value_of("first")])
    other.mset_d2h(["a", "b"], [value_of("second"), value_of("b")])
    other.mset_d2h(["a"], [ones(99)], param(existence=ExistenceOpt.NX, cache_type=CacheType.DISK))
    assert same([read(other, "a"), read(other, "b")], [value_of("first"), value_of("b")])
    blobs = Blobs([20, 4], "c")
    hetero.mset_d2h(["c"], [blobs.list])
    for key in "ac":
        write(kv, key, value_of("third").tobytes())
        assert same(read(other, key), value_of("third"))


def test_a_key_may_be_read_twice_in_a_call_but_not_written_twice(client, kv):
    with pytest.raises(RuntimeError, match="written 2 times"):
        client.mset_d2h(["a", "a"], [ones(), ones()])
    with pytest.raises(RuntimeError, match="written 2 times"):
        kv.mcreate(["a", "a"], [1, 1])
    client.mset_d2h(["a"], [value_of("a")])
    outs = [ones(), ones()]
    assert client.mget_h2d(["a", "a"], outs) == []
    assert same(outs + kv.get_buffers(["a", "a"]), [value_of("a")] * 4)


@pytest.mark.parametrize("wait_ms", [0, 200])
def test_an_absent_key_fails_alone_after_its_wait(client, wait_ms):
    client.mset_d2h(["b"], [value_of("b")])
    outs, start = [ones() for _ in range(3)], time.monotonic()
    assert client.mget_h2d(["c", "b", "a"], outs, wait_ms) == ["c", "a"]
    assert time.monotonic() - start >= wait_ms / 1000
    assert same(outs, [ones(), value_of("b"), ones()])
    assert client.async_mget_h2d(["a", "b"], outs[:2]).get(FUTURE_MS) == ["a"]
    with pytest.raises(RuntimeError, match="2 keys failed"):
        client.mget_h2d(["a", "c"], outs[:2])
    assert client.delete(["a", "b", "a"]) == []


def test_an_expired_get_cancels_nothing(client, other):
    out = ones()
    future = client.async_mget_h2d(["a"], [out], FUTURE_MS)
    for timeout_ms in (0, 20):
        with pytest.raises(FutureTimeoutException):
            future.get(timeout_ms)
    other.mset_d2h(["a"], [value_of("a")])
    assert future.get(1_800_001) == future.get(0) == []
    assert same(out, value_of("a"))


def test_a_read_goes_on_without_its_future_and_then_lets_go(client, other):
    memory = ones()
    out = memory[:]
    freed = collected(out)
    client.async_mget_h2d(["a"], [out], FUTURE_MS)
    del out
    gc.collect()
    assert not freed.is_set()
    other.mset_d2h(["a"], [value_of("a")])
    assert freed.wait(10)
    assert same(memory, value_of("a"))


IRREGULAR = random.Random(0).choices(range(2, 200), k=8192)
OTHER_SIZES = [
    ([24], [23]),
    ([24], [25]),
    ([24], [8, 16]),
    ([8, 16], [24]),
    ([8, 16], [16, 8]),
    ([8, 16], [8, 15]),
    (IRREGULAR, [*IRREGULAR[:-2], IRREGULAR[-2] - 1, IRREGULAR[-1] + 1]),
]


@pytest.mark.parametrize(("stored", "asked"), OTHER_SIZES)
def test_other_blob_sizes_fail_the_whole_call_before_a_byte_is_written(hetero, stored, asked):
    sources, outs = [Blobs([9], "good"), Blobs(stored, "a")], [Blobs([9]), Blobs(asked)]
    hetero.mset_d2h(["good", "a"], [source.list for source in sources])
    with pytest.raises(RuntimeError, match="key 'a' was stored with another number of blobs"):
        hetero.mget_h2d(["good", "a"], [out.list for out in outs], 0)
    assert all(out.is_untouched() for out in outs)
    right = Blobs(stored)
    assert hetero.mget_h2d(["a"], [right.list], 0) == []
    assert right.holds(sources[1].contents())


@pytest.mark.parametrize(("stored", "asked"), OTHER_SIZES)
def test_other_blob_sizes_also_fail_when_the_value_arrives_later(hetero, stored, asked):
    source, out = Blobs(stored, "a"), Blobs(asked)
    future = hetero.async_mget_h2d(["a"], [out.list], FUTURE_MS)
    assert hetero.async_mset_d2h(["a"], [source.list]).get(FUTURE_MS) == []
    with pytest.raises(RuntimeError, match="another number of blobs, or other sizes"):
        future.get(FUTURE_MS)


def test_the_reader_of_blocks_chooses_its_own_ids(client):
    shapes = [(6, 3, 4), (5, 7)]
    layers = [value_of(str(shape), shape) for shape in shapes]
    outs, expected = [ones(shape) for shape in shapes], [ones(shape) for shape in shapes]
    assert client.mset_page_attn_blockwise_d2h(["a", "b"], layers, [4, 0]).get(FUTURE_MS) == []
    future = client.mget_page_attn_blockwise_h2d(["b", "absent", "a"], outs, [3, 2, 1])
    assert future.get(FUTURE_MS) == ["absent"]
    for layer, image in zip(layers, expected, strict=True):
        image[[3, 1]] = layer[[0, 4]]
    assert same(outs, expected)


def test_a_value_expires_after_its_ttl(client, kv):
    start = time.monotonic()
    client.mset_d2h(["kept"], [ones()])
    client.mset_d2h(["a"], [ones()], param(ttl_second=1))
    write(kv, "b", b"b", ttl_second=1)
    while any(client.exist(["a", "b"])):
        assert time.monotonic() - start < 10
        time.sleep(0.05)
    assert time.monotonic() - start >= 1
    assert client.exist(["kept"]) == [True]


@pytest.mark.parametrize("writer", ["mset", "write_back", "blockwise", "kv"])
def test_a_full_store_drops_only_evictable_values(new_client, writer):
    with tw.Node(store="4MiB") as small:
        client = new_client(address=small.address, req_timeout_ms=1000)
        kept, large = value_of("kept", 1 << 20, "uint8"), ones((1, 256, 8192), "uint8")
        client.mset_d2h(["kept"], [kept])
        if writer == "kv":
            kv = new_client(KVClient, small.address)
            write(kv, "a", large.tobytes(), write_mode=WriteMode.NONE_L2_CACHE_EVICT)
        elif writer == "blockwise":
            assert client.mset_page_attn_blockwise_d2h(["a"], [large], [0]).get(FUTURE_MS) == []
        else:
            back = writer == "write_back"
            mode = WriteMode.WRITE_BACK_L2_CACHE_EVICT if back else WriteMode.NONE_L2_CACHE_EVICT
            client.mset_d2h(["a"], [large], param(write_mode=mode))
        client.mset_d2h(["b"], [large])
        assert client.exist(["kept", "a", "b"]) == [True, False, True]
        if writer == "mset":
            with pytest.raises(RuntimeError, match="key 'c' failed") as caught:
                client.mset_d2h(["c"], [large])
            assert isinstance(caught.value.__cause__, tw.OutOfMemory)


def test_the_calls_of_vllm_ascend(new_client):
    hetero = new_client(HeteroClient, enable_exclusive_connection=True, enable_remote_h2d=True)
    keys, layouts = ["model@0@a1", "model@0@b2"], [[64, 32, 64], [7]]
    sources = [Blobs(sizes, key) for key, sizes in zip(keys, layouts, strict=True)]
    outs = [Blobs(sizes) for sizes in layouts]
    assert hetero.pre_register_device_memory(sources[0].addresses, sources[0].sizes) is None
    evict = param(write_mode=WriteMode.NONE_L2_CACHE_EVICT)
    addrs = [source.addresses for source in sources]
    assert hetero.mset_d2h_from_multi_buffers(keys, addrs, layouts, evict) is None
    found = hetero.batch_is_exist([keys[0], "absent", keys[1]])
    assert (found, set(map(type, found))) == ([1, 0, 1], {int})
    addrs = [out.addresses for out in outs]
    assert hetero.mget_h2d_from_multi_buffers([keys[0], "absent"], addrs, layouts) == ["absent"]
    assert hetero.exist(keys) == [True, True]
    assert hetero.mget_h2d(keys=keys[1:], data_blob_list=[outs[1].list], sub_timeout_ms=0) == []
    assert all(out.holds(source.contents()) for out, source in zip(outs, sources, strict=True))


def test_buffers_are_filled_by_threads_and_seen_only_once_published(kv, process):
    keys, size = [f"{index}@field" for index in range(4)], 100_001
    buffers = kv.mcreate(keys, [size] * 4)
    assert [buffer.GetSize() for buffer in buffers] == [size] * 4

    def fill(key, buffer):
        with buffer.MutableData() as memory:
            memory[:] = value_of(key, size, "uint8").tobytes()

    threads = [threading.Thread(target=fill, args=pair) for pair in zip(keys, buffers, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert kv.exist(keys) == [False] * 4
    kv.mset_buffer(buffers[:1])
    assert kv.exist(keys) == [True, False, False, False]
    (extra,) = kv.mcreate(["extra"], [size])
    fill("extra", extra)
    kv.mset_buffer([*buffers[1:], extra])
    for again in (buffers[0].MutableData, lambda: kv.mset_buffer(buffers)):
        with pytest.raises(RuntimeError, match="has been published"):
            again()
    process(f"""
        keys, kv = {[*keys, "extra"]}, connect(address, KVClient)
        assert same(kv.get_buffers(keys), [value_of(key, {size}, "uint8") for key in keys])
        assert kv.delete(keys) == []
    """).finish()
    assert kv.exist(keys) == [False] * 4


@pytest.mark.parametrize("transports", ["shm", "tcp"])
def test_read_buffers_stay_valid_while_they_are_referred_to(new_client, monkeypatch, transports):
    monkeypatch.setenv("TENSORWIRE_TRANSPORTS", transports)
    kv, data = new_client(KVClient), value_of("a", 50_000, "uint8").tobytes()
    write(kv, "a", data)
    missing, found = kv.get_buffers(["absent", "a"])
    assert missing is None
    assert memoryview(found).readonly
    array = np.frombuffer(found, "uint8")
    del found
    gc.collect()
    for _ in range(3):
        write(kv, "a", bytes(50_000))
        assert kv.delete(["a"]) == []
    kv.close()
    assert array.tobytes() == data


def test_get_buffers_waits_and_raises_if_all_are_missing(kv, client):
    start = time.monotonic()
    with pytest.raises(RuntimeError, match="2 keys failed"):
        kv.get_buffers(["a", "b"], timeout_ms=100)
    assert time.monotonic() - start >= 0.1
    written = client.async_mset_d2h(["a"], [value_of("a")])
    assert same(kv.get_buffers(["a"], FUTURE_MS), [value_of("a")])
    assert written.get(FUTURE_MS) == []


def test_a_dropped_buffer_gives_its_room_back(new_client):
    with tw.Node(store="4MiB") as small:
        kv = new_client(KVClient, small.address)
        for _ in range(3):
            assert kv.mcreate(["a"], [3 << 20])[0].GetSize() == 3 << 20
        assert kv.exist(["a"]) == [False]
        with pytest.raises(RuntimeError) as caught:
            kv.mcreate(["a"], [5 << 20])
        assert isinstance(caught.value.__cause__, tw.OutOfMemory)
