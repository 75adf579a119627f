"""Finds the address and size of a contiguous tensor: PyTorch, NumPy, MindSpore or DLPack."""

import ctypes
import math
import sys
from collections.abc import Sequence
from ctypes import POINTER, PYFUNCTYPE, c_char_p, c_int, c_int64, c_void_p, py_object, pythonapi
from typing import Any, NamedTuple

import tensorwire as tw
from tensorwire import _buffer, _pytorch
from tensorwire._abi import TW_DLPACK_IS_COPIED, TW_DLPACK_READ_ONLY
from tensorwire._writes import Tracked
from tensorwire.compat.yuanrong import _checks
from tensorwire.compat.yuanrong._value import Value

_DLPACK_CPU = 1
_DLPACK_DEVICES = {2: "cuda", 12: "npu"}


class Memory(NamedTuple):
    address: int
    nbytes: int
    shape: Sequence[int]
    contiguous: bool
    writable: bool
    owner: object
    device: str = "cpu"
    tracked: Tracked | None = None


def memories(name: str, tensors: list[Any], *, writable: bool) -> list[Memory]:
    _checks.exactly(list, **{name: tensors})
    return [memory(f"{name}[{i}]", tensor, writable=writable) for i, tensor in enumerate(tensors)]


def values(tensors: list[Any], *, writable: bool) -> list[Value]:
    found = memories("tensors", tensors, writable=writable)
    return [Value([m.address], [m.nbytes], m.owner, 0, m.device, m.tracked) for m in found]


def memory(name: str, tensor: Any, *, writable: bool) -> Memory:
    # Whoever passes a framework's tensor has imported that framework already.
    if isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ())):
        found = _of_torch(name, tensor, is_destination=writable)
    elif isinstance(tensor, getattr(sys.modules.get("numpy"), "ndarray", ())):
        found = _of_numpy(name, tensor)
    elif isinstance(tensor, getattr(sys.modules.get("mindspore"), "Tensor", ())):
        found = _of_mindspore(name, tensor)
    elif hasattr(tensor, "__dlpack__"):
        found = _of_dlpack(name, tensor)
    else:
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if not found.contiguous:
        raise TypeError(f"{name} is not contiguous")
    if writable and not found.writable:
        raise TypeError(f"{name} is read-only, and so cannot be a destination")
    return found


def _unsupported_device(name: str, device: object) -> ValueError:
    return ValueError(f"{name} is on device {device}; only cpu, cuda and npu are supported")


def _of_torch(name: str, tensor: Any, *, is_destination: bool) -> Memory:
    device = "cpu" if tensor.is_cpu else str(tensor.device)
    if not device.startswith(("cpu", "cuda:", "npu:")):
        raise _unsupported_device(name, device)
    if _pytorch.has_private_format(tensor):
        raise TypeError(f"{name} has a private NPU format, and so is not contiguous")
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_nested:
        raise TypeError(f"{name} is sparse or nested, and so not contiguous")
    if _pytorch.is_unresolved(tensor):
        raise TypeError(f"{name} is lazily conjugated or negated; its memory holds other values")
    if _pytorch.is_wrapper(type(tensor)):
        raise TypeError(f"{name} is a {type(tensor).__name__}, which has no memory of its own")
    # An alias keeps the storage even if the tensor is given another, as `module.to()` does.
    alias = tensor.data
    # FSDP frees storages under their tensors.
    address, nbytes = alias.data_ptr(), alias.nbytes
    if nbytes and not (address and alias.untyped_storage().nbytes() >= nbytes):
        raise TypeError(f"{name} has no memory of its own")
    tracked = Tracked.of([tensor]) if is_destination else None
    writable, contiguous = tracked is None or tracked.is_writable(), alias.is_contiguous()
    return Memory(address, nbytes, alias.shape, contiguous, writable, alias, device, tracked)


def _of_numpy(name: str, array: Any) -> Memory:
    _buffer.refuse_masked(array)
    if array.dtype.hasobject:
        raise TypeError(f"{name} holds Python objects, which cannot leave the process")
    address, read_only = array.__array_interface__["data"]
    contiguous = array.flags.c_contiguous
    return Memory(address, array.nbytes, array.shape, contiguous, not read_only, array)


def _of_mindspore(name: str, tensor: Any) -> Memory:
    """MindSpore's CPU tensors export neither DLPack nor a buffer."""
    if not tensor.device.startswith(("CPU", "Ascend")):
        raise _unsupported_device(name, tensor.device)
    # One made from an initializer has no memory yet. `data_ptr` waits for the op that fills it.
    address = tensor.data_ptr() or tensor.init_data().data_ptr()
    contiguous, device = tensor.is_contiguous(), tw.device_of(address)
    return Memory(address, tensor.nbytes, tensor.shape, contiguous, True, tensor, device)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLVersioned(ctypes.Structure):
    _fields_ = (
        ("major_minor", ctypes.c_uint32 * 2),
        ("context_deleter", c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_is_capsule = PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_IsValid", pythonapi))
_pointer = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", pythonapi))


def _dlpack_device(name: str, kind: int, ordinal: int) -> str:
    if kind not in (_DLPACK_CPU, *_DLPACK_DEVICES):
        raise _unsupported_device(name, (kind, ordinal))
    return "cpu" if kind == _DLPACK_CPU else f"{_DLPACK_DEVICES[kind]}:{ordinal}"


def _of_dlpack(name: str, tensor: Any) -> Memory:
    if hasattr(tensor, "__dlpack_device__"):
        _dlpack_device(name, *tensor.__dlpack_device__())
    try:
        try:
            capsule = tensor.__dlpack__(max_version=(1, 1), copy=False)
        except TypeError:  # It predates DLPack 1.0.
            capsule = tensor.__dlpack__()
    except (BufferError, RuntimeError) as cause:
        raise TypeError(f"{name} cannot export its memory: {cause}") from cause
    # The capsule is never consumed, so it keeps the memory alive until it is collected.
    if _is_capsule(py_object(capsule), b"dltensor_versioned"):
        managed = _DLVersioned.from_address(_pointer(capsule, b"dltensor_versioned"))
        described, flags = managed.tensor, managed.flags
    elif _is_capsule(py_object(capsule), b"dltensor"):
        described, flags = _DLTensor.from_address(_pointer(capsule, b"dltensor")), 0
    else:
        raise TypeError(f"{name}.__dlpack__ did not give a DLPack capsule")
    shape = described.shape[: described.ndim]
    return Memory(
        address=(described.data or 0) + described.byte_offset,
        nbytes=(math.prod(shape) * described.bits * described.lanes + 7) // 8,
        shape=shape,
        contiguous=not described.strides or _is_row_major(shape, described.strides[: len(shape)]),
        writable=not flags & (TW_DLPACK_READ_ONLY | TW_DLPACK_IS_COPIED),
        owner=capsule,
        device=_dlpack_device(name, described.device_type, described.device_id),
    )


def _is_row_major(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return 0 in shape or all(
        size == 1 or strides[axis] == math.prod(shape[axis + 1 :])
        for axis, size in enumerate(shape)
    )
