"""The pool: tensors from one region, for callers that would rather wait than grow."""

import ctypes
from collections.abc import Iterable
from dataclasses import dataclass

from tensorwire import _args, _capsule, _devices
from tensorwire._abi import TW_PENDING, lib, tw_pool_usage
from tensorwire._errors import check
from tensorwire._handle import Handle
from tensorwire._op import SLICE_NS
from tensorwire._tensor import Allocation, Tensor, tensor_of


@dataclass(frozen=True, slots=True)
class PoolStats:
    """The state of a `Pool`."""

    len_bytes: int
    free_bytes: int
    largest_hole_bytes: int
    """The largest tensor that would fit."""
    waiting: int
    """Calls of `empty` that wait."""


class _Request(Handle):
    __slots__ = ()
    _free = lib.tw_request_free


class Pool(Handle):
    """One region of memory like that of `empty`, handed out by best fit in lines of 64 bytes.

    `size` is a number of bytes, or text such as "1MiB". A pool is thread-safe and needs no peer.
    Its memory goes once it and all its tensors are dropped.
    """

    __slots__ = ()
    _free = lib.tw_pool_free

    def __init__(self, size: int | str, device: object = "cpu") -> None:
        check(lib.tw_pool_new_on(_devices.named(device), _args.size(size, "size"), self._id))

    def empty(self, shape: Iterable[int] | int, dtype: object, wait: float | None = 0.0) -> Tensor:
        """A tensor with unspecified contents, which returns to the pool when freed or dropped.

        If none fits, it waits up to `wait`, in order of arrival, and then raises `OutOfMemory`.
        """
        element, sizes = _args.dtype(dtype), _args.extents(shape, "shape")
        wanted = element, _args.first(sizes, ctypes.c_int64), len(sizes)
        wait_ns = _args.nanoseconds(wait, "wait")
        request, allocation = _Request(), Allocation()
        _capsule.sweep()
        try:
            check(lib.tw_pool_request(self._id, *wanted, wait_ns, request._id))
            collect = request._id, SLICE_NS, allocation._id
            while (status := lib.tw_request_wait(*collect)) == TW_PENDING:
                _capsule.sweep()
            check(status)
            return tensor_of(allocation)
        except BaseException:
            # The traceback would keep the place in the wait queue, or the allocation.
            request._free_now()
            allocation._free_now()
            raise

    def stats(self) -> PoolStats:
        """Its present state."""
        usage = tw_pool_usage()
        check(lib.tw_pool_stats(self._id, usage))
        return PoolStats(usage.len_bytes, usage.free_bytes, usage.largest_hole_bytes, usage.waiting)

    def __repr__(self) -> str:
        stats = self.stats()
        return f"<tensorwire.Pool of {stats.len_bytes} bytes, {stats.free_bytes} free>"
