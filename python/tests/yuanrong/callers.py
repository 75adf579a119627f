"""What the tests of the drop-in share with the processes that they start."""

import random
import string
import zlib

import numpy as np

from tensorwire.compat.yuanrong import Blob, DeviceBlobList, DsTensorClient

FUTURE_MS = 10_000


def connect(address, kind=DsTensorClient, **options):
    host, port = address.rsplit(":", 1)
    device = {"device_id": 0} if kind is DsTensorClient else {}
    client = kind(host=host, port=int(port), **device, **options)
    assert client.init() is None
    return client


def random_keys(count, seed=0):
    """The same in every process."""
    source, letters = random.Random(seed), string.ascii_letters + string.digits + "!@#%^*()_+=-"
    return ["".join(source.choices(letters, k=10)) for _ in range(count)]


def value_of(key, shape=(2, 3), dtype="float32"):
    """Elements that depend on the key and the position, and are neither 0 nor 1."""
    return np.random.default_rng(zlib.crc32(key.encode())).integers(2, 250, shape).astype(dtype)


def ones(shape=(2, 3), dtype="float32"):
    return np.ones(shape, dtype)


def same(left, right):
    """Whether two arrays, or two lists of them, hold the same bytes."""
    if isinstance(left, list):
        return all(same(one, other) for one, other in zip(left, right, strict=True))
    return left.tobytes() == right.tobytes()


def results(futures):
    return [future.get(FUTURE_MS) for future in futures]


class Blobs:
    """Blobs of the given sizes in one array, with a spare byte after each."""

    def __init__(self, sizes, key=None, src_offset=0):
        self.sizes = list(sizes)
        self.starts = (np.cumsum([0, *self.sizes[:-1]]) + np.arange(len(self.sizes))).tolist()
        total = sum(self.sizes) + len(self.sizes)
        self.memory = ones(total, "uint8") if key is None else value_of(key, total, "uint8")
        self.addresses = [self.memory.ctypes.data + start for start in self.starts]
        self.list = DeviceBlobList(0, list(map(Blob, self.addresses, self.sizes)), src_offset)

    def contents(self):
        spans = zip(self.starts, self.sizes, strict=True)
        return [self.memory[start : start + size].tobytes() for start, size in spans]

    def is_untouched(self):
        return bool((self.memory == 1).all())

    def holds(self, contents):
        """Whether the blobs hold these bytes, and nothing between them was written."""
        spares = self.memory[np.add(self.starts, self.sizes)]
        return self.contents() == contents and bool((spares == 1).all())


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldDLPack:
    """A producer from before DLPack 1.0."""

    def __init__(self, array):
        self.__dlpack__ = lambda stream=None: array.__dlpack__()
