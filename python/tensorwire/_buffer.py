"""Describes memory that is not exported through DLPack: buffers, and unusual NumPy arrays."""

import ctypes
import sys
from collections.abc import Sequence
from ctypes import POINTER, PYFUNCTYPE, c_int, c_ssize_t, c_void_p, py_object, pythonapi
from typing import Any, NamedTuple

from tensorwire import _args
from tensorwire._abi import tw_dtype
from tensorwire._native import native


class Memory(NamedTuple):
    address: int
    dtype: tw_dtype
    shape: Sequence[int]
    strides_bytes: Sequence[int] | None
    read_only: bool
    owner: object
    device: bytes | None = None


class _PyBuffer(ctypes.Structure):
    _fields_ = (
        ("buf", c_void_p),
        ("obj", c_void_p),
        ("len", c_ssize_t),
        ("itemsize", c_ssize_t),
        ("readonly", c_int),
        ("ndim", c_int),
        ("format_shape_strides_suboffsets_internal", c_void_p * 5),
    )


_PYBUF_RECORDS_RO = 0x1C
_acquire = PYFUNCTYPE(c_int, py_object, POINTER(_PyBuffer), c_int)(
    ("PyObject_GetBuffer", pythonapi)
)
_release = PYFUNCTYPE(None, POINTER(_PyBuffer))(("PyBuffer_Release", pythonapi))


def refuse_masked(value: object) -> None:
    if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError("a masked array would lose its mask; pass its data and its mask instead")


def of_buffer(value: Any) -> Memory:
    try:
        # While this view exists, the exporter can neither resize nor close its memory.
        view = memoryview(value)
    except TypeError:
        raise TypeError(
            f"{_args.kind_of(value)} is not a tensor: it has neither __dlpack__ nor the buffer "
            "protocol"
        ) from None
    name = native.buffer_dtype(view.format, view.itemsize)
    if name is None:
        raise TypeError(f"the buffer's format {view.format!r} is not a number in native byte order")
    buffer = _PyBuffer()
    try:
        _acquire(view, buffer, _PYBUF_RECORDS_RO)
        address = buffer.buf or 0
    finally:
        _release(buffer)
    return Memory(address, _args.dtype(name), view.shape or (), view.strides, view.readonly, view)


def of_array(array: Any) -> Memory:
    """For NumPy arrays that refuse DLPack: those of ml_dtypes, or with odd strides, for example."""
    if array.dtype.hasobject:
        raise TypeError(f"dtype {array.dtype} holds Python objects, which cannot leave the process")
    if not array.dtype.isnative:
        raise TypeError(f"dtype {array.dtype} is not in native byte order")
    try:
        dtype = _args.dtype(array.dtype.name)
    except ValueError:
        raise TypeError(f"dtype {array.dtype} is not supported; view it as uint8") from None
    read_only = not array.flags.writeable
    return Memory(array.ctypes.data, dtype, array.shape, array.strides, read_only, array)
