"""What stands in for a framework in the processes that run on the simulated devices."""

import ctypes
import sys
import types

import numpy as np

import doubles
from tensorwire import _abi, _capsule

DLPACK_TYPES = {"cuda": 2, "npu": 12}


def payload(seed, shape):
    return np.random.default_rng(seed).random(shape, np.float32)


class Array:
    """A row-major device tensor of some other library, which speaks DLPack."""

    def __init__(self, device, values):
        self._like, self.streams = values, []
        self.memory = doubles.Memory(device, values.nbytes)
        self.memory.write(0, values)

    def values(self):
        return np.frombuffer(self.memory.read(), self._like.dtype).reshape(self._like.shape)

    def __dlpack_device__(self):
        kind, ordinal = self.memory.device.split(":")
        return DLPACK_TYPES[kind], int(ordinal)

    def __dlpack__(self, stream=None, **_):
        self.streams.append(stream)
        capsule = self._like.__dlpack__()
        described = describe(capsule)
        described.data = self.memory.address
        described.device = _abi.tw_device(*self.__dlpack_device__())
        return capsule


def describe(capsule):
    (address,) = _capsule.pointers([capsule], _capsule.PLAIN)
    return ctypes.cast(address, ctypes.POINTER(_abi.tw_dltensor)).contents


def make_current(device, stream):
    """Installs just as much of PyTorch's interface as tells the current stream."""
    kind, ordinal = device.split(":")
    streams = {int(ordinal): types.SimpleNamespace(**{f"{kind}_stream": stream.handle})}
    backend = types.SimpleNamespace(
        is_initialized=lambda: True,
        current_device=lambda: int(ordinal),
        current_stream=streams.__getitem__,
    )
    sys.modules["torch"] = types.SimpleNamespace(**{kind: backend})
