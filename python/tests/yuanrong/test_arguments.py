"""Names, signatures, and the exception that each wrong call raises."""

import dataclasses
import importlib
import inspect
import os
import socket
import string
import time

import numpy as np
import pytest
from callers import FUTURE_MS, Blobs, OldDLPack, OnlyDLPack, ones, same, value_of

import tensorwire as tw
from tensorwire.compat import yuanrong
from tensorwire.compat.yuanrong import (
    Blob,
    CacheType,
    CopyRange,
    DeviceBlobList,
    DsTensorClient,
    ExistenceOpt,
    FutureTimeoutException,
    HeteroClient,
    KVClient,
    SetParam,
    WriteMode,
)

SUBMODULES = {
    "ds_tensor_client": "DsTensorClient CopyRange",
    "hetero_client": "HeteroClient Blob DeviceBlobList Future",
    "kv_client": "KVClient SetParam ExistenceOpt WriteMode",
    "object_client": "WriteMode CacheType",
}
COMMON = (
    "connect_timeout_ms=9000 token='' client_public_key='' client_private_key='' "
    "server_public_key='' access_key='' secret_key='' tenant_id='' "
    "enable_cross_node_connection=False req_timeout_ms=0"
)
SIGNATURES = {
    DsTensorClient.__init__: "host port device_id connect_timeout_ms=9000 client_public_key='' "
    "client_private_key='' server_public_key='' req_timeout_ms=0 enable_remote_h2d=False",
    DsTensorClient.mset_d2h: "keys tensors set_param=SetParam",
    DsTensorClient.async_mset_d2h: "keys tensors set_param=SetParam",
    DsTensorClient.mget_h2d: "keys tensors sub_timeout_ms=0",
    DsTensorClient.async_mget_h2d: "keys tensors sub_timeout_ms=0",
    DsTensorClient.delete: "keys=None",
    DsTensorClient.exist: "keys",
    DsTensorClient.dev_mset: "keys tensors",
    DsTensorClient.dev_mget: "keys tensors sub_timeout_ms=0",
    DsTensorClient.dev_mget_into_tensor: "keys tensor copy_ranges sub_timeout_ms=60000",
    DsTensorClient.dev_delete: "keys=None",
    DsTensorClient.async_dev_delete: "keys=None",
    DsTensorClient.dev_local_delete: "keys",
    DsTensorClient.dev_send: "keys tensors",
    DsTensorClient.dev_recv: "keys tensors",
    DsTensorClient.put_page_attn_layerwise_d2d: "keys layer_tensors block_ids",
    DsTensorClient.get_page_attn_layerwise_d2d: "keys layer_tensors block_ids",
    DsTensorClient.mset_page_attn_blockwise_d2h: "keys layer_tensors block_ids",
    DsTensorClient.mget_page_attn_blockwise_h2d: "keys layer_tensors block_ids sub_timeout_ms=0",
    DsTensorClient.page_attn_layerwise_dbls: "layer_tensors block_ids",
    DsTensorClient.page_attn_blockwise_dbls: "layer_tensors block_ids device_id",
    HeteroClient.__init__: f"host port {COMMON} enable_remote_h2d=False "
    "enable_exclusive_connection=False",
    HeteroClient.mset_d2h: "keys data_blob_list set_param=SetParam",
    HeteroClient.mget_h2d: "keys data_blob_list sub_timeout_ms",
    HeteroClient.mset_d2h_from_multi_buffers: "keys addrs sizes set_param=SetParam",
    HeteroClient.mget_h2d_from_multi_buffers: "keys addrs sizes sub_timeout_ms=0",
    HeteroClient.pre_register_device_memory: "dev_ptrs sizes",
    KVClient.__init__: f"host='' port=0 {COMMON} fast_transport_mem_size=268435456 "
    "service_discovery=None enable_exclusive_connection=False",
    KVClient.mcreate: "keys sizes write_mode=WriteMode ttl_second=0",
    KVClient.mset_buffer: "buffers",
    KVClient.get_buffers: "keys timeout_ms=0",
    yuanrong.Future.get: "timeout_ms=60000",
}
WRITES = ["mset_d2h", "dev_mset", "dev_send"]
READS = ["mget_h2d", "dev_mget", "dev_recv"]
ASYNC = ["async_mset_d2h", "async_mget_h2d"]
BY_KEYS = ["delete", "exist", "dev_delete", "dev_local_delete"]
PAGED = [
    "put_page_attn_layerwise_d2d",
    "get_page_attn_layerwise_d2d",
    "mset_page_attn_blockwise_d2h",
    "mget_page_attn_blockwise_h2d",
]
BAD_KEYS = ["", "a b", "a/b", "é", "a\n", "a\0", "a$", "k" * 1025]


class OnAnotherDevice:
    def __dlpack_device__(self):
        return 7, 0

    def __dlpack__(self, **options):
        raise AssertionError("its memory must not be asked for")


def refuses(method, arguments, match):
    """Expects a `RuntimeError`: from the call, or for an `async_` form from its future."""
    if method.__name__.startswith("async_"):
        method, arguments = method(*arguments).get, [FUTURE_MS]
    with pytest.raises(RuntimeError, match=match):
        method(*arguments)


def test_every_name_is_in_its_submodule_and_at_the_top():
    for module, names in SUBMODULES.items():
        for name in names.split():
            submodule = importlib.import_module(f"tensorwire.compat.yuanrong.{module}")
            assert getattr(submodule, name) is getattr(yuanrong, name)
            assert name in yuanrong.__all__


def test_parameters_have_the_names_and_defaults_that_callers_use():
    def spelled(parameter):
        default = parameter.default
        if default is parameter.empty:
            return parameter.name
        plain = default is None or isinstance(default, (int, str))
        return f"{parameter.name}={repr(default) if plain else type(default).__name__}"

    for function, expected in SIGNATURES.items():
        parameters = inspect.signature(function).parameters.values()
        assert " ".join(spelled(p) for p in parameters if p.name != "self") == expected


def test_the_value_types_have_their_fields_and_accessors():
    assert vars(SetParam()) == {
        "write_mode": WriteMode.NONE_L2_CACHE,
        "ttl_second": 0,
        "existence": ExistenceOpt.NONE,
        "cache_type": CacheType.MEMEORY,
    }
    assert dataclasses.asdict(CopyRange(1, 2, 3)) == {"src_offset": 1, "dst_offset": 2, "length": 3}
    blob, blobs = Blob(dev_ptr=1, size=2), DeviceBlobList(dev_idx=3, blob_list=[])
    assert blobs.src_offset == 0
    blob.set_dev_ptr(4)
    blob.set_size(5)
    blobs.append_blob(blob)
    blobs.set_dev_idx(6)
    blobs.set_src_offset(1 << 40)
    assert (blob.dev_ptr, blob.size) == (blob.get_dev_ptr(), blob.get_size()) == (4, 5)
    assert blobs.get_blobs() is blobs.get_blob_list() is blobs.blob_list
    assert (blobs.blob_list, blobs.get_dev_idx(), blobs.src_offset) == ([blob], 6, 1 << 40)


def test_one_timeout_class_serves_three_styles_of_handler(client):
    for future in client.dev_send(["a"], [ones()]) + client.dev_recv(["b"], [ones()]):
        for handled in (FutureTimeoutException, TimeoutError, RuntimeError):
            with pytest.raises(handled, match="still runs") as caught:
                future.get(1)
            assert not isinstance(caught.value, tw.Timeout)
        with pytest.raises(RuntimeError, match="the limit is 1800000"):
            future.get(1_800_001)
        for timeout_ms in (-1, 1.0, True):
            with pytest.raises(TypeError, match="timeout_ms"):
                future.get(timeout_ms)


@pytest.mark.parametrize(
    "wrong",
    [
        {"host": b"h"},
        {"port": "1"},
        {"device_id": True},
        {"connect_timeout_ms": -1},
        {"req_timeout_ms": 1.0},
        {"server_public_key": None},
        {"enable_remote_h2d": 1},
    ],
    ids=str,
)
def test_the_constructor_checks_types(wrong):
    with pytest.raises(TypeError, match=next(iter(wrong))):
        DsTensorClient(**{"host": "127.0.0.1", "port": 1, "device_id": 0} | wrong)


def test_init_fails_where_no_node_listens():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        client = DsTensorClient(*unused.getsockname(), device_id=99, req_timeout_ms=-1)
        with pytest.raises(RuntimeError, match="cannot connect"):
            client.init()


def test_init_gives_up_on_a_silent_node_after_the_connect_timeout():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = DsTensorClient(*silent.getsockname(), device_id=0, connect_timeout_ms=200)
        start = time.monotonic()
        with pytest.raises(RuntimeError, match="cannot connect"):
            client.init()
        assert 0.2 <= time.monotonic() - start < 5


@pytest.mark.parametrize("kind", [HeteroClient, KVClient])
def test_a_token_is_passed_on_and_other_credentials_are_refused(new_client, monkeypatch, kind):
    token = os.environ["TENSORWIRE_TOKEN"]
    monkeypatch.setenv("TENSORWIRE_TOKEN", "not the node's token")
    with pytest.raises(RuntimeError, match="token"):
        new_client(kind)
    tuned = new_client(kind, token=token, enable_cross_node_connection=True, req_timeout_ms=5000)
    assert tuned.exist(["a"]) == [False]
    for name in ("client_public_key", "client_private_key", "access_key", "tenant_id"):
        with pytest.raises(RuntimeError, match=f"{name} cannot be used"):
            new_client(kind, token=token, **{name: "x"})


def test_a_kv_client_finds_its_node_and_reports_its_health(node, monkeypatch):
    monkeypatch.setenv("TENSORWIRE_ADDRESS", node.address)
    with pytest.raises(RuntimeError, match="service_discovery"):
        KVClient(service_discovery=object()).init()
    kv = KVClient(connect_timeout_ms=1000)
    kv.init()
    kv.init()
    assert kv.health_check().is_ok()
    node.close()
    assert not kv.health_check().is_ok()
    with pytest.raises(RuntimeError):
        kv.delete(["a"])
    kv.close()


def test_calls_before_init_fail():
    client = DsTensorClient("127.0.0.1", 1, 0)
    for name in WRITES + READS + ASYNC:
        refuses(getattr(client, name), [["a"], [ones()]], r"call init\(\)")
    for name in [*BY_KEYS, "async_dev_delete"]:
        refuses(getattr(client, name), [["a"]], r"call init\(\)")


@pytest.mark.parametrize("name", WRITES + READS + ASYNC)
def test_a_wrong_batch_of_tensors_does_nothing(client, owner, name):
    method, tensor = getattr(client, name), ones()
    wrong_types = [
        ("a", [tensor]),
        (("a",), [tensor]),
        ([b"a"], [tensor]),
        (["a"], (tensor,)),
        (["a"], tensor),
        (["a"], [[1.0]]),
        (["a"], [np.array([None])]),
        *((["a"], [wrap(tensor.T)]) for wrap in (np.asarray, OnlyDLPack, OldDLPack)),
        ([], [tensor[:, 0]]),
    ]
    for arguments in wrong_types:
        with pytest.raises(TypeError):
            method(*arguments)
    with pytest.raises(ValueError, match="only cpu, cuda and npu"):
        method(["a"], [OnAnotherDevice()])
    for arguments in (([], []), (["a"], []), ([], [tensor])):
        with pytest.raises(RuntimeError, match="is empty"):
            method(*arguments)
    refuses(method, [["a", "b"], [tensor]], "2 keys, but 1 tensors")
    refuses(method, [["a", "b"], [tensor, ones(0)]], "'b' has a tensor or blob of 0 bytes")
    refuses(method, [list(map(str, range(10_001))), [tensor] * 10_001], "limit of 10000")
    for key in BAD_KEYS:
        refuses(method, [["a", key], [tensor, tensor]], "is invalid")
    assert owner.list() == []


@pytest.mark.parametrize("name", [*BY_KEYS, "async_dev_delete"])
def test_a_wrong_list_of_keys_is_refused(client, name):
    method, limit = getattr(client, name), 100_000 if name == "exist" else 10_000
    for arguments in ([], ["a"], [("a",)], [[1]]):
        with pytest.raises(TypeError, match="keys"):
            method(*arguments)
    with pytest.raises(RuntimeError, match="keys is empty"):
        method([])
    refuses(method, [["a"] * (limit + 1)], f"limit of {limit} ")
    for key in BAD_KEYS:
        refuses(method, [[key]], "is invalid")


def test_a_key_may_have_1024_of_the_allowed_characters(client):
    key = (string.ascii_letters + string.digits + ".-_!@#%^*()+=:;").ljust(1024, "k")
    outs = [ones(), ones()]
    client.mset_d2h([key], [value_of(key)])
    assert client.dev_mset([key], [value_of(key)]) == []
    assert client.mget_h2d([key], outs[:1]) == client.dev_mget([key], outs[1:]) == []
    assert same(outs, [value_of(key)] * 2)


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack])
def test_a_read_only_tensor_is_a_source_but_no_destination(client, wrap):
    tensor, out = value_of("a"), ones()
    tensor.flags.writeable = False
    for name in [*READS, "async_mget_h2d"]:
        with pytest.raises(TypeError, match="read-only"):
            getattr(client, name)(["a"], [wrap(tensor)])
    assert client.dev_mset(["a"], [wrap(tensor[1:])]) == client.dev_mget(["a"], [out[:1]]) == []
    assert same(out[0], tensor[1])


def test_a_negative_timeout_is_a_type_error(client, kv):
    for method in (client.mget_h2d, client.async_mget_h2d, client.dev_mget):
        with pytest.raises(TypeError, match="sub_timeout_ms must not be negative"):
            method(["a"], [ones()], -1)
    with pytest.raises(TypeError, match="timeout_ms must not be negative"):
        kv.get_buffers(["a"], -1)


@pytest.mark.parametrize("mode", [WriteMode.WRITE_THROUGH_L2_CACHE, WriteMode.WRITE_BACK_L2_CACHE])
def test_write_modes_that_need_a_second_level_cache_are_refused(client, kv, mode):
    set_param = SetParam()
    set_param.write_mode = mode
    for method in (client.mset_d2h, client.async_mset_d2h):
        refuses(method, [["a"], [ones()], set_param], mode.name)
        with pytest.raises(TypeError, match="set_param"):
            method(["a"], [ones()], None)
    refuses(kv.mcreate, [["a"], [8], mode], mode.name)
    assert client.exist(["a"]) == [False]


@pytest.mark.parametrize(
    ("second", "error", "match"),
    [
        (CopyRange(0, 20, 8), RuntimeError, "outside the tensor of 24 bytes"),
        (CopyRange(0, -4, 4), RuntimeError, "outside the tensor"),
        (CopyRange(0, 8, 0), RuntimeError, "is empty"),
        (CopyRange(0, 8, -4), RuntimeError, "is empty"),
        (CopyRange(0, 4, 8), RuntimeError, "overlap"),
        (CopyRange(-1, 8, 8), RuntimeError, "negative src_offset"),
        (CopyRange(0, 8.0, 8), TypeError, "dst_offset"),
        ((0, 8, 8), TypeError, "CopyRange"),
    ],
    ids=str,
)
def test_a_wrong_range_is_refused_before_any_is_copied(client, second, error, match):
    assert client.dev_mset(["a", "b"], [value_of("a"), value_of("b")]) == []
    out = ones()
    with pytest.raises(error, match=match):
        client.dev_mget_into_tensor(["a", "b"], out, [CopyRange(0, 0, 8), second])
    assert same(out, ones())


def test_a_range_is_checked_against_its_source_and_its_target(client):
    assert client.dev_mset(["a", "b"], [value_of("a"), value_of("b")]) == []
    out = ones(6)
    for src_offset in (17, 1 << 70):
        with pytest.raises(RuntimeError, match="outside its blob 0 of 24 bytes"):
            client.dev_mget_into_tensor(["a"], out, [CopyRange(src_offset, 0, 8)])
    with pytest.raises(TypeError, match="tensor is not contiguous"):
        client.dev_mget_into_tensor(["a"], out[::2], [CopyRange(0, 0, 8)])
    with pytest.raises(RuntimeError, match="2 keys, but 1 copy ranges"):
        client.dev_mget_into_tensor(["a", "b"], out, [CopyRange(0, 0, 8)])
    ranges = [CopyRange(20, 0, 8), CopyRange(16, 12, 8)]
    assert client.dev_mget_into_tensor(["a", "b"], out, ranges) == ["a"]
    assert out.tolist() == [1, 1, 1, *value_of("b")[1, 1:], 1]


@pytest.mark.parametrize("name", PAGED)
def test_wrong_layers_and_block_ids_are_refused(client, owner, name):
    method, layer = getattr(client, name), ones((4, 3))
    cases = [
        ([], [0], ValueError),
        ([layer], [], ValueError),
        ([layer, OnAnotherDevice()], [0], ValueError),
        ((layer,), [0], TypeError),
        ([layer], (0,), TypeError),
        ([layer], [True], TypeError),
        ([layer.T], [0], TypeError),
        ([layer], [4], RuntimeError),
        ([layer], [-1], RuntimeError),
        ([layer, ones((2, 3))], [0, 2], RuntimeError),
        ([ones(4)], [0], RuntimeError),
        ([ones((2,) * 5)], [0], RuntimeError),
        ([ones((2, 10_241))], [0], RuntimeError),
    ]
    for layers, block_ids, error in cases:
        with pytest.raises(error, match=r"layer|block"):
            method(["a", "b"][: len(block_ids)], layers, block_ids)
    assert owner.list() == []


def test_a_destination_cannot_name_a_block_twice(client):
    layer, out = value_of("a", (4, 3)), ones((4, 3))
    client.put_page_attn_layerwise_d2d(["a"], [layer], [1, 1])
    with pytest.raises(RuntimeError, match=r"twice|overlap"):
        client.get_page_attn_layerwise_d2d(["a"], [out], [2, 2])[0].get(FUTURE_MS)
    assert client.get_page_attn_layerwise_d2d(["a"], [out], [2, 0])[0].get(FUTURE_MS) == []
    assert same(out[[2, 0]], layer[[1, 1]])


def test_wrong_blob_lists_and_buffers_are_refused(hetero, kv):
    blobs = Blobs([8])
    (address,) = blobs.addresses
    for wrong, error in [
        ([Blob(address, 8)], TypeError),
        ([DeviceBlobList(0, [Blob(address, 8.0)])], TypeError),
        ([DeviceBlobList(0, [])], RuntimeError),
        ([DeviceBlobList(0, [Blob(0, 8)])], RuntimeError),
        ([DeviceBlobList(0, [Blob(1 << 64, 8)])], RuntimeError),
        ([DeviceBlobList(0, [Blob(address, -8)])], RuntimeError),
        ([DeviceBlobList(0, [Blob(address, 8)], -1)], RuntimeError),
    ]:
        with pytest.raises(error, match=r"blob|src_offset"):
            hetero.dev_mget(["a"], wrong)
    for method in (hetero.mset_d2h_from_multi_buffers, hetero.mget_h2d_from_multi_buffers):
        for arguments in [
            ([], [], []),
            (["a"], [[]], [[]]),
            (["a", "b"], [[address]], [[8]]),
            (["a"], [[address]], [[4, 4]]),
        ]:
            with pytest.raises(ValueError, match="one length above 0"):
                method(*arguments)
    with pytest.raises(ValueError, match="one length above 0"):
        hetero.pre_register_device_memory([address], [])
    for sizes in ([0], [-1], [1 << 64], [8, 8]):
        with pytest.raises(RuntimeError, match=r"bytes|sizes"):
            kv.mcreate(["a"], sizes)
    with pytest.raises(TypeError, match="Buffer"):
        kv.mset_buffer([bytearray(8)])
