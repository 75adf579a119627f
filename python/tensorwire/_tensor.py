"""Tensors that the library allocates, and their export to other libraries."""

import ctypes
import importlib
from collections.abc import Iterable
from typing import Any

from tensorwire import _args, _capsule, _devices
from tensorwire._abi import (
    TW_DLPACK_IS_COPIED,
    lib,
    tw_dlmanaged_versioned,
    tw_dltensor,
    tw_tensor_options,
)
from tensorwire._errors import Closed, check
from tensorwire._handle import Handle
from tensorwire._view import View


class Allocation(Handle):
    __slots__ = ()
    _free = lib.tw_tensor_free

    def address(self) -> int:
        described = tw_dltensor()
        check(lib.tw_tensor_describe(self._id, described))
        return int(described.data + described.byte_offset)


class Tensor(View):
    """Row-major memory that readers on this machine map, from `empty`, a `Pool` or a verb.

    `numpy()`, `memoryview()` and `torch.from_dlpack(tensor)` share it and keep it alive. On a
    device only the last does. Of a pinned value, each gets a copy-on-write mapping of its own.
    """

    __slots__ = ("_allocation",)
    # None once it has been freed. Memoryviews refer to this, so that they outlast `free`.
    _allocation: Allocation | None
    _tracked = None
    # Reached through the class, because module globals may be gone while the interpreter exits.
    _sweep = staticmethod(_capsule.sweep)

    def __del__(self) -> None:
        self.free()

    def free(self) -> None:
        """Lets go of the memory, which returns once no array, view, offer or op uses it.

        Any other use of this object then raises `Closed`. Freeing again does nothing.
        """
        if getattr(self, "_allocation", None) is not None:
            type(self)._free(self._id)
            self._allocation = None
            self._sweep()

    def _memory(self) -> Allocation:
        if (allocation := self._allocation) is None:
            raise Closed("the tensor has been freed")
        return allocation

    @property
    def address(self) -> int:
        """The address of its first byte, a multiple of 64."""
        return self._memory().address()

    def memoryview(self) -> memoryview:
        """Its bytes, flat, and writable if the tensor is."""
        allocation = self._memory()
        if self.device != "cpu":
            raise TypeError(
                f"the host cannot reach memory of {self.device}; copy it with tobytes()"
            )
        info = self._info()
        if not info.writable:
            # `torch.from_numpy` and `torch.frombuffer` make writable tensors of read-only memory.
            pin, allocation = allocation, Allocation()
            check(lib.tw_tensor_copy_on_write(pin._id, allocation._id))
        memory = (ctypes.c_char * info.len_bytes).from_address(allocation.address())
        memory.owner = allocation
        flat = memoryview(memory).cast("B")
        return flat if info.writable else flat.toreadonly()

    def numpy(self) -> Any:
        """A NumPy array over the same memory, writable if the tensor is."""
        numpy = importlib.import_module("numpy")
        try:
            dtype = numpy.dtype(self.dtype)
        except TypeError:
            raise TypeError(
                f"NumPy has no {self.dtype}; use torch.from_dlpack(tensor), or import ml_dtypes"
            ) from None
        return numpy.frombuffer(self.memoryview(), dtype).reshape(self.shape)

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Any:
        array = self.numpy()
        if copy is False and dtype is not None and array.dtype != dtype:
            raise ValueError(f"{self.dtype} cannot become {dtype} without a copy")
        return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))

    def __dlpack_device__(self) -> tuple[int, int]:
        device = self._device()
        return device.device_type, device.device_id

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        # Our work on a device is complete when its op ends, so no stream need wait for it.
        on_host = self.device == "cpu"
        if on_host and stream not in (None, -1):
            raise ValueError("host memory takes no stream")
        if copy and not on_host:
            raise BufferError(f"a tensor on {self.device} is only shared; let the consumer copy it")
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"the tensor cannot be exported to DLPack device {dl_device}")
        source = self
        if copy:
            source = empty(self.shape, self.dtype)
            ctypes.memmove(source.address, self.address, self.nbytes)
        managed = ctypes.c_void_p()
        if max_version is None or max_version[0] < 1:
            if not source.writable:
                raise BufferError("the tensor is read-only, which needs DLPack 1.0 or a copy")
            check(lib.tw_tensor_export(source._memory()._id, managed))
            return _capsule.export(managed, _capsule.PLAIN)
        check(lib.tw_tensor_export_versioned(source._memory()._id, managed))
        if copy:
            tw_dlmanaged_versioned.from_address(managed.value or 0).flags |= TW_DLPACK_IS_COPIED
        return _capsule.export(managed, _capsule.VERSIONED)

    def __repr__(self) -> str:
        return "<tensorwire.Tensor, freed>" if self._allocation is None else super().__repr__()


def tensor_of(allocation: Allocation) -> Tensor:
    tensor = Tensor.__new__(Tensor)
    tensor._allocation = allocation
    check(lib.tw_tensor_view(allocation._id, tensor._id))
    return tensor


def empty(shape: Iterable[int] | int, dtype: object, device: object = "cpu") -> Tensor:
    """Allocates a tensor with unspecified contents. Offering it is the fastest path on one machine.

    `dtype` is a name such as "bfloat16", or a dtype of PyTorch or NumPy. `device` is "cpu",
    "cuda:N", "npu:N" or a `torch.device`.
    """
    options = tw_tensor_options(device=_devices.named(device))
    element, sizes = _args.dtype(dtype), _args.extents(shape, "shape")
    _capsule.sweep()
    allocation = Allocation()
    start = _args.first(sizes, ctypes.c_int64)
    check(lib.tw_tensor_empty(element, start, len(sizes), options, allocation._id))
    return tensor_of(allocation)
