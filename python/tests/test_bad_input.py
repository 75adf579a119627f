"""Wrong arguments name their cause, move nothing, and leave the peer usable."""

import copy
import math

import numpy as np
import pytest

import tensorwire as tw
from samples import pattern
from tensorwire import _abi, _capsule


class NoCapsule:
    def __dlpack__(self, **options):
        return 7


class OnDevice:
    """Host memory that claims to be on a Vulkan device."""

    def __dlpack__(self, **options):
        capsule = np.zeros(4).__dlpack__()
        (address,) = _capsule.pointers([capsule], _capsule.PLAIN)
        _abi.tw_dltensor.from_address(address).device.device_type = 7
        return capsule


def read_only(array):
    array.flags.writeable = False
    return array


DESTINATIONS = {
    "bytes": (bytes(16), ValueError, "read-only"),
    "read-only array": (read_only(np.zeros(4, "int32")), ValueError, "read-only"),
    "read-only blocks": (tw.blocks([read_only(np.zeros(4))], [0]), ValueError, "read-only"),
    "repeated ids": (tw.blocks(np.zeros(4), [1, 1]), ValueError, "overlap|twice"),
    "list": ([1, 2], TypeError, "list is not a tensor"),
    "str": ("text", TypeError, "str is not a tensor"),
    "None": (None, TypeError, "NoneType is not a tensor"),
    "objects": (np.array([{}, {}]), TypeError, "Python objects"),
    "strings": (np.array(["a"]), TypeError, "not supported"),
    "records": (np.zeros(2, "i4,f4"), TypeError, "not supported"),
    "big-endian": (np.zeros(4, ">i4"), TypeError, "byte order"),
    "big-endian buffer": (memoryview(np.zeros(4, ">i4")), TypeError, "byte order"),
    "no capsule": (NoCapsule(), TypeError, "DLPack capsule"),
    "device": (OnDevice(), tw.Unsupported, "device"),
}


@pytest.mark.parametrize("name", DESTINATIONS)
def test_a_bad_destination_is_named_before_any_byte_moves(owner, reader, name):
    destination, error, cause = DESTINATIONS[name]
    owner.publish({"first": pattern(4), "culprit": pattern(4)})
    first = np.zeros(4, "int32")
    with pytest.raises(error, match=f"culprit.*({cause})"):
        reader.fetch({"first": first, "culprit": destination})
    assert not first.any()
    reader.fetch({"first": first})
    assert np.array_equal(first, pattern(4))


def test_a_bad_source_publishes_nothing(owner):
    with pytest.raises(TypeError, match="key 'culprit': int is not a tensor"):
        owner.publish({"first": b"x", "culprit": 7})
    assert owner.list() == []


@pytest.mark.parametrize("verb", ["get", "skip", "withdraw", "delete", "exists", "stat"])
def test_a_bare_string_is_not_a_list_of_keys(reader, verb):
    with pytest.raises(TypeError, match=r"bare string; write \['weights'\]"):
        getattr(reader, verb)("weights")


DATA = np.zeros((4, 4))
CALLS = {
    "wait must not be negative": (ValueError, lambda p: p.get(["k"], wait=-1)),
    "wait must not be negative or NaN": (ValueError, lambda p: p.get(["k"], wait=math.nan)),
    "wait must be a number": (TypeError, lambda p: p.get(["k"], wait="1")),
    "ttl must not be negative": (ValueError, lambda p: p.send({"k": b""}, ttl=-1)),
    "grace must not be negative": (ValueError, lambda p: p.withdraw(["k"], grace=-1)),
    "timeout must not be negative": (ValueError, lambda p: p.list_async().wait(-1)),
    "stall_timeout must be more": (ValueError, lambda p: tw.connect("", stall_timeout=0)),
    "version must be from 0": (ValueError, lambda p: p.get(["k"], version=-1)),
    "not 18446744073709551616": (ValueError, lambda p: p.publish({}, version=2**64)),
    "version must be an integer": (TypeError, lambda p: p.publish({}, version=1.5)),
    "readers must be from 1": (ValueError, lambda p: p.get(["k"], readers=0)),
    "meta must be bytes": (TypeError, lambda p: p.publish({}, meta="text")),
    "1024": (tw.LimitExceeded, lambda p: p.publish({"k": b""}, meta=bytes(1025))),
    "4096": (tw.LimitExceeded, lambda p: p.exists(["k" * 4097])),
    "key 7 must be a str": (TypeError, lambda p: p.publish({7: b""})),
    "contains a NUL": (ValueError, lambda p: p.exists(["a\0b"])),
    "not valid Unicode": (ValueError, lambda p: p.exists(["\ud800"])),
    "key": (ValueError, lambda p: p.exists([""])),
    "a batch is a mapping": (TypeError, lambda p: p.fetch("k")),
    "entry 0 is str": (TypeError, lambda p: p.fetch(["ab"])),
    "'other' is not in this op": (ValueError, lambda p: p.get_async(["k"]).wait(keys=["other"])),
    "queue must come from": (TypeError, lambda p: p.list_async(queue=[])),
    "transports must be a list": (TypeError, lambda p: tw.connect("", transports="tcp")),
    "pigeon": (ValueError, lambda p: tw.connect(p.nodes()[0].address, transports=["pigeon"])),
    "device cuda:999": (tw.Unsupported, lambda p: tw.connect("h:1", device="cuda:999")),
    "device cuda:998": (tw.Unsupported, lambda p: tw.empty(1, "int8", device="cuda:998")),
    "device npu:999": (tw.Unsupported, lambda p: tw.from_pointer(64, 1, "int8", device="npu:999")),
    "unknown device": (ValueError, lambda p: tw.Pool(64, device="gpu")),
    "stream must be": (TypeError, lambda p: p.publish({"a": b"a"}, stream="default")),
    "float7": (ValueError, lambda p: tw.empty(1, "float7")),
    "negative": (ValueError, lambda p: tw.empty((2, -1), "int8")),
    "64 bits": (ValueError, lambda p: tw.empty(2**64, "int8")),
    "memory": (tw.OutOfMemory, lambda p: tw.empty(2**46, "int8")),
    "(?i)null": (ValueError, lambda p: tw.from_pointer(0, 4, "int8")),
    "1 strides do not fit": (
        ValueError,
        lambda p: tw.from_pointer(64, (2, 2), "int8", strides=[1]),
    ),
    r"\[1, 0\]": (ValueError, lambda p: tw.shard(DATA, (1, 0), (4, 8))),
    "differ in length": (ValueError, lambda p: tw.shard(DATA, (0,), (4, 4))),
    "origin.*negative": (ValueError, lambda p: tw.shard(DATA, (-1, 0), (8, 8))),
    "77": (ValueError, lambda p: tw.blocks(DATA, [77])),
    "-3": (ValueError, lambda p: tw.blocks(DATA, np.array([-3], "int32"))),
    "ids must be integers": (TypeError, lambda p: tw.blocks(DATA, np.array([1.0]))),
    "ids must be a sequence": (TypeError, lambda p: tw.blocks(DATA, [1.0])),
    "one dimension": (ValueError, lambda p: tw.blocks(DATA, np.array([[1]]))),
    "axis must be from -2 to 1": (ValueError, lambda p: tw.blocks([DATA], [0], axis=2)),
    "layer 1: int is not": (TypeError, lambda p: p.register([DATA, 7])),
    "layer": (ValueError, lambda p: p.register([DATA, DATA[1:]])),
    "129": (ValueError, lambda p: tw.raw(DATA, length=129)),
    "cannot be copied": (TypeError, lambda p: copy.copy(p)),
}


@pytest.mark.parametrize("message", CALLS)
def test_a_wrong_argument_says_what_is_wrong(reader, message):
    error, call = CALLS[message]
    with pytest.raises(error, match=message):
        call(reader)
    assert reader.list() == []


def test_use_after_close_is_an_error(reader):
    running = reader.get_async(["never"], wait=None)
    reader.close()
    reader.close()
    calls = [running.result, reader.list, reader.nodes, reader.stats, reader.queue]
    calls += [lambda verb=verb: verb({"k": bytearray(1)}) for verb in (reader.publish, reader.send)]
    calls += [lambda: reader.fetch({"k": bytearray(1)}), lambda: reader.register([DATA])]
    for verb in ("get", "skip", "withdraw", "delete", "exists", "stat"):
        calls.append(lambda verb=verb: getattr(reader, verb)(["k"]))
    for call in calls:
        with pytest.raises(tw.Closed):
            call()
