"""The kinds of object that count as a tensor, without torch."""

import array
import ctypes
import mmap
import os

import numpy as np
import pytest

import tensorwire as tw
from samples import both_transports, pattern

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", *INTEGERS, "float16", "float32", "float64", "complex64", "complex128"]
LAYOUTS = {
    "transposed": lambda a: a.T,
    "stepped": lambda a: a[1::2, ::3],
    "reversed": lambda a: a[::-1, ::-1],
    "column": lambda a: a[:, 2],
    "0-d": lambda a: a[2, 3, ...],
    "empty": lambda a: a[:0],
}


class Producer:
    """Has DLPack and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.mark.parametrize("wrap", [np.asarray, memoryview])
def test_every_numpy_dtype_keeps_its_name_and_bytes(owner, reader, wrap):
    arrays = {dtype: (pattern((3, 4)) % 101).astype(dtype) for dtype in DTYPES}
    owner.publish({dtype: wrap(data) for dtype, data in arrays.items()})
    for dtype, tensor in reader.get(DTYPES).items():
        assert tensor.dtype == tensor.numpy().dtype.name == dtype
        assert np.array_equal(tensor.numpy(), arrays[dtype])


@both_transports
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_work_and_bytes_outside_stay(owner, reader, layout):
    source, target, expected = pattern((6, 9)), pattern((6, 9), seed=1), pattern((6, 9), seed=1)
    view = LAYOUTS[layout]
    owner.publish({"w": view(source)})
    reader.fetch({"w": view(target)})
    view(expected)[...] = view(source)
    assert np.array_equal(target, expected)
    assert reader.get(["w"])["w"].numpy().shape == view(source).shape


def test_read_only_and_broadcast_arrays_are_sources(owner, reader):
    data = np.broadcast_to(pattern(4), (3, 4))
    owner.publish({"w": data, "scalar": np.float32(1.5)})
    got = reader.get(["w", "scalar"])
    assert np.array_equal(got["w"], data)
    assert got["scalar"].numpy() == np.float32(1.5)


def test_a_field_of_a_packed_record_array_works(owner, reader):
    records = np.zeros(5, [("flag", "u1"), ("value", "<i4")])
    owner.publish({"w": pattern(5)})
    reader.fetch({"w": records["value"]})
    assert np.array_equal(records["value"], pattern(5))
    assert not records["flag"].any()


def test_one_batch_mixes_every_kind_of_object(owner, reader):
    data = bytes(range(16))
    arrays = [np.zeros(16, "uint8") for _ in range(4)]
    targets = {
        "bytearray": bytearray(16),
        "numpy": arrays[0],
        "memoryview": memoryview(bytearray(32))[::2],
        "array": array.array("B", bytes(16)),
        "dlpack": Producer(arrays[1]),
        "mmap": mmap.mmap(-1, 16),
        "old dlpack": OldProducer(arrays[2]),
        "ctypes": (ctypes.c_uint8 * 16)(),
        "tensor": tw.empty(16, "uint8"),
        "pointer": tw.from_pointer(arrays[3].ctypes.data, 16, "uint8", owner=arrays[3]),
    }
    sources = {key: bytes(byte + n for byte in data) for n, key in enumerate(targets)}
    owner.publish(sources)
    reader.fetch(targets)
    assert {key: tw.raw(target).tobytes() for key, target in targets.items()} == sources
    assert arrays[1].tobytes() == sources["dlpack"]


def test_a_view_shares_memory_and_copies_nothing():
    data = pattern((4, 6))
    transposed = tw.from_pointer(data.ctypes.data, (6, 4), np.int32, strides=(1, 6), owner=data)
    whole = tw.raw(data)
    data += 1
    assert (whole.tobytes(), transposed.tobytes()) == (data.tobytes(), data.T.tobytes())


def test_a_tensor_shares_its_memory_and_is_mapped_by_readers(owner, reader):
    tensor = tw.empty((512, 1024), np.dtype("int32"))
    tensor.numpy()[:] = pattern((512, 1024))
    for shared in (np.asarray(tensor), np.from_dlpack(tensor), np.from_dlpack(OldProducer(tensor))):
        assert shared.ctypes.data == tensor.address
    assert np.from_dlpack(tensor, copy=True).ctypes.data != tensor.address
    assert np.array_equal(np.from_dlpack(tensor, copy=True), pattern((512, 1024)))
    owner.publish({"w": tensor.numpy()})
    assert np.array_equal(reader.get(["w"])["w"], pattern((512, 1024)))
    assert reader.stats().transports["shm"].mapped_bytes == tensor.nbytes


def test_exports_outlive_their_tensor():
    tensors = [tw.empty(1000, "int32") for _ in range(3)]
    for tensor in tensors:
        tensor.numpy()[:] = pattern(1000)
    exports = [tensors[0].numpy(), np.from_dlpack(tensors[1]), tensors[2].memoryview()]
    del tensors, tensor
    for other in [tw.empty(1000, "int32") for _ in range(6)]:
        other.numpy()[:] = 0
    assert {export.tobytes() for export in exports} == {pattern(1000).tobytes()}


def test_a_refused_or_unused_capsule_is_freed_and_keeps_the_consumers_error():
    def mapped_bytes():
        with open("/proc/self/statm") as sizes:
            return int(sizes.read().split()[0]) * os.sysconf("SC_PAGESIZE")

    def waste():
        tensor = tw.empty(4 << 20, "bfloat16")
        tensor.__dlpack__()
        with pytest.raises((BufferError, RuntimeError), match="dtype"):
            np.from_dlpack(tensor)

    waste()
    before = mapped_bytes()
    for _ in range(40):
        waste()
    assert mapped_bytes() - before < 160 << 20


class Copier:
    """A producer that exports a copy, whatever it is asked for, and says so."""

    def __init__(self, source):
        self.source = source

    def __dlpack__(self, **_):
        return self.source.__dlpack__(max_version=(1, 0), copy=True)


@pytest.mark.parametrize("make", [lambda: np.zeros(4, "uint8"), lambda: tw.empty(4, "uint8")])
def test_an_exported_copy_is_read_at_once_and_is_no_destination_or_view(owner, make):
    copier = Copier(make())
    np.asarray(copier.source)[:] = 7
    owner.put({"a": copier})
    assert owner.get(["a"])["a"].tobytes() == b"\7" * 4
    for use in (lambda value: owner.fetch({"a": value}), owner.register, tw.raw):
        with pytest.raises(ValueError, match="Copier exports only a copy"):
            use(copier)


def test_a_masked_array_is_refused(owner):
    masked = np.ma.array([0, 1], mask=[False, True])
    owner.publish({"a": masked.data})
    for use in (
        lambda: owner.publish({"b": masked}),
        lambda: owner.fetch({"a": masked}),
        lambda: tw.shard(masked, (0,), (2,)),
        lambda: tw.blocks(np.zeros(4), masked),
        lambda: tw.empty(2, masked.dtype).copy_from(masked),
    ):
        with pytest.raises(TypeError, match="would lose its mask"):
            use()
