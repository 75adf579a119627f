"""The package and the openYuanrong clients on the simulated devices, for each vendor."""

import textwrap
from pathlib import Path

import pytest

import doubles

pytestmark = pytest.mark.slow

PRELUDE = f"""
sys.path.insert(0, {str(Path(__file__).parent)!r})
import doubles, pytest
from stand_ins import *
from tensorwire.compat.yuanrong import *
from tensorwire.compat.yuanrong.hetero_client import Blob, DeviceBlobList
host, port = address.split(":")
"""


@pytest.fixture(params=["cuda", "npu"])
def process(request, script, monkeypatch):
    """Starts a script in which `kind` is the vendor, and `first` and `second` two devices."""
    kind = request.param
    head = f"{PRELUDE}kind, first, second = {kind!r}, '{kind}:0', '{kind}:1'\n"
    with doubles.Machine() as machine:
        for name, value in machine.env().items():
            monkeypatch.setenv(name, value)
        yield lambda source: script(head + textwrap.dedent(source))


def test_dlpack_tensors_and_registered_blocks_move_between_processes(process):
    sender = process("""
        peer = tw.connect(address, device=first)
        kv = peer.register([Array(first, payload(layer, (9, 500))) for layer in range(3)])
        assert kv.device == first
        peer.send({"kv": tw.blocks(kv, [4, 8, 2]), "w": Array(first, payload(7, (3, 2)))}).result()
    """)
    process("""
        peer = tw.connect(address)
        layers = [Array(second, np.zeros((5, 500), "f4")) for _ in range(3)]
        ids = Array(second, np.array([3, 0, 1]))
        receipt = peer.fetch({"kv": tw.blocks(layers, ids)}, wait=60)
        assert receipt.transports == [{"cuda": "cuda_ipc", "npu": "hccl"}[kind]], receipt
        for index, layer in enumerate(layers):
            assert (layer.values()[[3, 0, 1]] == payload(index, (9, 500))[[4, 8, 2]]).all()
            assert not layer.values()[[2, 4]].any()
        tensor = peer.get(["w"], device=second)["w"]
        assert (tensor.device, tensor.tobytes()) == (second, payload(7, (3, 2)).tobytes())
        peer.close()
    """).finish()
    sender.finish()


def test_tensors_pools_and_pointers_name_their_device(process):
    process("""
        assert tw.device_count(kind) == 8
        values = payload(1, (4, 8))
        pool = tw.Pool("1MiB", second)
        for tensor in tw.empty((4, 8), "float32", second), pool.empty((4, 8), "float32"):
            tensor.copy_from(values.tobytes())
            assert doubles.read(tensor.address, 128) == values.tobytes()
            assert tw.device_of(tensor.address) == tensor.device == second
            assert second in repr(tensor)
            capsule = tensor.__dlpack__(stream=1)
            exported = describe(capsule)
            assert (exported.data, exported.device.device_id) == (tensor.address, 1)
            assert tensor.__dlpack_device__() == (DLPACK_TYPES[kind], 1)
            assert exported.device.device_type == DLPACK_TYPES[kind]
            column = tw.from_pointer(tensor.address + 4, [4], "float32", second, strides=[8])
            assert column.tobytes() == values[:, 1].tobytes()
            for reach in tensor.numpy, tensor.memoryview:
                with pytest.raises(TypeError, match=second):
                    reach()
    """).finish()


def test_a_verb_follows_its_stream_or_the_frameworks_current_one(process):
    process("""
        peer, out = tw.connect(address), np.zeros(999, "f4")
        array, stream = Array(second, out), doubles.Stream(second)
        registered = peer.register(array)
        peer.put({"warm": registered})
        peer.fetch({"warm": registered})
        calls = [(array, {"stream": stream.handle}), (array, {}), (registered, {})]
        for seed, (source, options) in enumerate(calls):
            if not options:
                make_current(second, stream)
            stream.hold()
            stream.write(array.memory.address, payload(seed, 999))
            sent = peer.send({"sent": source}, **options)
            put = peer.put_async({"put": source}, **options)
            assert not put.wait(0.05) and peer.exists(["sent"]) == [False]
            peer.publish({f"now{seed}": source}, stream=-1)
            stream.release()
            put.result()
            for key in "sent", "put":
                peer.fetch({key: out}, wait=60)
                assert (out == payload(seed, 999)).all()
            sent.result()
        assert (stream.handle in array.streams) == (kind == "cuda")
        assert tw.empty(1, "int8", kind).device == second

        stream.hold()
        stream.write(array.memory.address, np.ones(999, "f4"))
        fetch = peer.fetch_async({"warm": registered})
        assert not fetch.wait(0.05)
        stream.release()
        fetch.result()
        assert not array.values().any()
    """).finish()


def test_bad_input_is_a_typed_error(process):
    process("""
        peer, on_host, memory = tw.connect(address), np.zeros(64, "u1"), doubles.Memory(first, 64)
        host_address = on_host.ctypes.data
        for error, words, call in [
            (ValueError, "host memory", lambda: tw.from_pointer(host_address, 64, "uint8", first)),
            (ValueError, "not host memory", lambda: tw.from_pointer(memory.address, 64, "uint8")),
            (ValueError, first, lambda: tw.from_spans([memory.address], [64], device=second)),
            (ValueError, "cannot join", lambda: tw.concat([on_host, tw.empty(1, "int8", first)])),
            (ValueError, "stream", lambda: peer.put({"a": tw.empty(1, "int8", first)}, stream=9)),
            (tw.Unsupported, "sees 8", lambda: tw.connect(address, device=f"{kind}:8")),
            (tw.OutOfMemory, "1099511627776", lambda: tw.empty(2**40, "uint8", first)),
            (tw.OutOfMemory, first, lambda: tw.Pool(2**40, first)),
        ]:
            with pytest.raises(error, match=words):
                call()
    """).finish()


def test_yuanrong_host_keys_take_device_tensors_blobs_and_pages(process):
    process("""
        client, hetero = DsTensorClient(host, int(port), 0), HeteroClient(host, int(port))
        client.init(), hetero.init()
        client.mset_d2h(["a", "b"], [Array(first, payload(1, 6)), payload(2, 6)])
        outs = [np.zeros(6, "f4"), *(Array(second, np.zeros(6, "f4")) for _ in range(2))]
        assert client.mget_h2d(["a", "b", "absent"], outs) == ["absent"]
        assert (outs[0] == payload(1, 6)).all() and (outs[1].values() == payload(2, 6)).all()

        layers = [Array(first, payload(layer, (4, 6))) for layer in range(2)]
        client.mset_page_attn_blockwise_d2h(["p3", "p1"], layers, [3, 1]).get(60_000)
        pages = [Array(second, np.zeros((4, 6), "f4")) for _ in range(2)]
        client.mget_page_attn_blockwise_h2d(["p3"], pages, [0]).get(60_000)
        assert hetero.mget_h2d(["p1"], client.page_attn_blockwise_dbls(pages, [2], 1), 0) == []
        for layer, page in zip(layers, pages):
            assert (page.values()[[0, 2]] == layer.values()[[3, 1]]).all()

        at = pages[0].memory.address
        hetero.mset_d2h_from_multi_buffers(["raw"], [[at, at + 48]], [[24, 24]])
        assert hetero.mget_h2d_from_multi_buffers(["raw"], [[at + 24, at + 72]], [[24, 24]]) == []
        assert (pages[0].values()[[1, 3]] == pages[0].values()[[0, 2]]).all()
        with pytest.raises(RuntimeError, match="other sizes"):
            hetero.mget_h2d_from_multi_buffers(["raw"], [[at, at + 48]], [[8, 40]])
        with pytest.raises(ValueError, match="different devices"):
            client.page_attn_layerwise_dbls([layers[0], pages[0]], [0])
    """).finish()


def test_yuanrong_device_keys_go_from_device_to_device(process):
    holder = process("""
        client, hetero = DsTensorClient(host, int(port), 0), HeteroClient(host, int(port))
        client.init(), hetero.init()
        rows = Array(first, payload(2, (2, 6)))
        blobs = [Blob(rows.memory.address + 24 * row, 24) for row in range(2)]
        assert hetero.dev_mset(["rows"], [DeviceBlobList(0, blobs)]) == []
        assert client.dev_mset(["w"], [Array(first, payload(1, 6))]) == []
        client.dev_send(["last"], [Array(first, payload(3, 6))])[0].get(60_000)
        client.close(), hetero.close()
    """)
    process("""
        client, hetero = DsTensorClient(host, int(port), 1), HeteroClient(host, int(port))
        client.init(), hetero.init()
        whole, ends, last = (Array(second, np.zeros(size, "f4")) for size in (6, 4, 6))
        assert client.dev_mget(["w"], [whole], 60_000) == []
        blobs = [Blob(ends.memory.address + 8 * row, 8) for row in range(2)]
        assert hetero.dev_mget(["rows"], [DeviceBlobList(1, blobs, src_offset=16)]) == []
        client.dev_recv(["last"], [last])[0].get(60_000)
        assert (whole.values() == payload(1, 6)).all() and (last.values() == payload(3, 6)).all()
        assert (ends.values() == payload(2, (2, 6))[:, 4:].ravel()).all()
        assert doubles.counter("h2d_bytes") == 0
        client.close(), hetero.close()
    """).finish()
    holder.finish()
