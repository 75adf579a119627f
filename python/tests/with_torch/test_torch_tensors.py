"""PyTorch's tensors, and the dtypes that NumPy lacks."""

import time

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import tensorwire as tw
from samples import both_transports, collected, mapping_of, pattern

pytestmark = pytest.mark.torch

FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]


@pytest.mark.parametrize("name", ["bool", "int64", "float16", "bfloat16", "complex64", *FLOAT8])
def test_a_dtype_keeps_its_name_and_bytes(owner, reader, name):
    dtype = getattr(torch, name)
    data = torch.from_numpy(pattern((4, 16), "uint8") % (2 if name == "bool" else 251))
    owner.publish({"w": data.view(dtype)})
    out = torch.zeros_like(data)
    reader.fetch({"w": out.view(dtype)})
    got = reader.get(["w"])["w"]
    assert got.dtype == tw.empty(1, dtype).dtype == name
    assert torch.from_dlpack(got).dtype == dtype
    assert torch.from_dlpack(got).data_ptr() == got.address
    assert got.tobytes() == out.numpy().tobytes() == data.numpy().tobytes()


def test_dtypes_of_one_width_do_not_match(owner, reader):
    owner.publish({"w": torch.ones(4, dtype=torch.bfloat16)})
    with pytest.raises(tw.Mismatch, match=r"bfloat16.*float16|float16.*bfloat16"):
        reader.fetch({"w": torch.ones(4, dtype=torch.float16)})


def test_ml_dtypes_arrays_match_torch_tensors(owner, reader):
    data = np.arange(6).astype(ml_dtypes.bfloat16)
    owner.publish({"w": data})
    out = torch.zeros(6, dtype=torch.bfloat16)
    reader.fetch({"w": out})
    assert out.tolist() == list(range(6))
    assert np.array_equal(reader.get(["w"])["w"].numpy(), data)


@both_transports
def test_parameters_and_odd_shapes_are_filled_in_place(owner, reader):
    def tensors():
        with torch.inference_mode():
            inference = torch.rand(3)
        return {
            "parameter": torch.nn.Parameter(torch.rand(5, 7)),
            "computed": torch.rand(3, requires_grad=True) * 2,
            "inference": inference,
            "strided": torch.rand(8, 9, 10).permute(2, 0, 1)[1::2, 3:],
            "0-d": torch.rand(()),
            "empty": torch.rand(0, 3),
        }

    sources, targets = tensors(), tensors()
    owner.publish(sources)
    reader.fetch(targets)
    assert all(torch.equal(targets[key], sources[key]) for key in sources)
    assert targets["parameter"].requires_grad


def test_an_offer_holds_the_storage_that_a_parameter_gives_up(owner, reader):
    memory = pattern(100_000, "float32")
    freed, layer = collected(memory), torch.nn.Linear(1, 1)
    layer.weight = torch.nn.Parameter(torch.from_numpy(memory))
    owner.publish({"w": layer.weight})
    del memory
    layer.half()
    assert not freed.is_set()
    assert np.array_equal(reader.get(["w"])["w"], pattern(100_000, "float32"))
    owner.withdraw(["w"])
    assert freed.is_set()


def test_ids_may_be_a_tensor():
    pool = torch.rand(300, 4)
    for ids in (torch.tensor([299, 0, 7]), torch.arange(300, dtype=torch.int32)[::7]):
        assert tw.blocks(pool, ids).tobytes() == pool[ids].numpy().tobytes()


def freed_storage(start):
    tensor = torch.zeros(8)[start:]
    tensor.untyped_storage().resize_(0)
    return tensor


COMPLEX = torch.ones(4, dtype=torch.complex64)
REFUSED = {
    "meta": (lambda: torch.empty(4, device="meta"), tw.Unsupported, "device 'meta'"),
    "sparse": (lambda: torch.eye(2).to_sparse(), TypeError, "sparse"),
    "conjugated": (COMPLEX.conj, ValueError, "resolve_conj"),
    "negated": (lambda: COMPLEX.conj().imag, ValueError, "resolve_neg"),
    "wrapper": (lambda: TwoTensor(torch.ones(4), torch.ones(4))[1:], TypeError, "wraps other"),
    "expanded": (lambda: torch.ones(1).expand(4), ValueError, "overlap"),
    "freed": (lambda: freed_storage(0), ValueError, "freed"),
    "slice of freed": (lambda: freed_storage(4), ValueError, "freed"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_tensor_without_plain_memory_is_refused_by_key(reader, name):
    make, error, cause = REFUSED[name]
    with pytest.raises(error, match=f"culprit.*{cause}"):
        reader.fetch({"first": torch.zeros(4), "culprit": make()}, wait=0)


def test_10_000_tensors_cost_under_3_times_their_dlpack_calls(owner, reader, monkeypatch):
    source, target = torch.rand(10_000, 16), torch.zeros(10_000, 16)
    batch = {f"model.layers.{number}.weight": row for number, row in enumerate(target)}
    owner.publish(zip(batch, source, strict=True))
    # This thread's CPU time, which other load on the machine does not change.
    clock, in_c = time.thread_time, [0.0]

    def timed(function):
        def call(*arguments):
            started = clock()
            status = function(*arguments)
            in_c[0] += clock() - started
            return status

        return call

    def cost(call):
        started, in_c[0] = clock(), 0.0
        call()
        return clock() - started - in_c[0]

    for name, function in list(vars(tw._abi.lib).items()):
        monkeypatch.setattr(tw._abi.lib, name, timed(function))
    exports = min(cost(lambda: [row.__dlpack__() for row in batch.values()]) for _ in range(7))
    fetches = min(cost(lambda: reader.fetch(batch)) for _ in range(7))
    print(f"__dlpack__: {exports * 1e3:.1f} ms; fetch beyond C: {fetches * 1e3:.1f} ms")
    assert torch.equal(target, source)
    assert fetches < 3 * exports


def test_a_stored_tensor_is_read_in_place_and_stays_pinned_under_torch(owner, reader):
    source = torch.arange(1 << 16).reshape(256, 256).to(torch.bfloat16).T
    owner.put({"w": source})
    with reader.pin(["w"]) as values:
        shared = torch.from_dlpack(values["w"])
        assert "memfd:tensorwire" in mapping_of(shared.data_ptr())
    owner.put({"w": torch.zeros_like(source)})
    owner.put({"next": torch.ones_like(source)})
    assert torch.equal(shared, source)
