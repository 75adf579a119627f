"""Fetches one small tensor without the steps of a batch, which take longer than the read.

On one machine it needs no op either.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from tensorwire import _args, _capsule, _pytorch, _results, _writes
from tensorwire._abi import TW_NEWEST, TW_OK, TW_PENDING, TW_VERSION_MAX, lib
from tensorwire._handle import Handle
from tensorwire._op import Op
from tensorwire._results import Receipt
from tensorwire._writes import ViewHandle

_BYTES_MAX = 64 << 10


def fetch(
    peer: Handle, batch: dict[Any, Any], version: object, wait: float | None, *, partial: bool
) -> Receipt | None:
    """None leaves it to `fetch_async`, which also reports whatever is wrong with the arguments."""
    ((key, value),) = batch.items()
    if version is None:
        version = TW_NEWEST
    elif type(version) is not int or not 0 <= version <= TW_VERSION_MAX:
        return None
    kind: type = type(value)
    export = _exporter(kind)
    if export is None or type(key) is not str or "\0" in key:
        return None
    written: Sequence[Any] = ()
    made, found, size = ctypes.c_uint64(), ctypes.c_uint64(), ctypes.c_uint64()
    try:
        try:
            name, source = key.encode(), export(value)
            if source is None:
                return None
            if isinstance(source, ViewHandle):
                view = source._id
                if (tracked := source._tracked) is not None:
                    tracked.check()
                    if not tracked.is_writable():
                        return None
                    written = tracked.counted
            else:
                if export is _of_tensor:
                    written = (value,)
                view = made
                lib.tw_view_from_dltensors(ctypes.c_void_p(_capsule.plain(source)), 1, None, made)
        except (BufferError, RuntimeError, TypeError, ValueError):
            return None
        status = lib.tw_peer_try_fetch(peer._id, name, view, version, found, size)
        if status == TW_OK:
            return Receipt(size.value, ["shm"], {key: found.value}, {})
        # A caller's own view may be on a device, and have a stream to wait for.
        if status != TW_PENDING or view is not made:
            return None
        op = Op(peer, (key,), _results.receipt, partial=partial)
        op._owners = source
        params = version, _args.nanoseconds(wait, "wait"), None
        arguments = ctypes.c_char_p(name), view, 1, *params
        return op._start(lib.tw_peer_fetch_async, arguments, None, detach=False).result()
    finally:
        if made:
            lib.tw_view_free(made)
        if written:
            _writes.mark(written)


@functools.lru_cache
def _exporter(kind: type) -> Callable[[Any], object] | None:
    """What gives a view itself, a capsule of a small tensor in host memory, or None."""
    if issubclass(kind, ViewHandle):
        return lambda view: view
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        return _of_array
    if _pytorch.is_tensor(kind) and not _pytorch.is_wrapper(kind):
        return _of_tensor
    return None


def _of_array(array: Any) -> object:
    if array.nbytes > _BYTES_MAX:
        return None
    lender = None if array.base is None else _writes.tensor_under(array)
    return array.__dlpack__() if lender is None or _writes.are_writable((lender,)) else None


def _of_tensor(tensor: Any) -> object:
    if not tensor.is_cpu or tensor.nbytes > _BYTES_MAX:
        return None
    capsule = _pytorch.capsules([tensor])[0]
    return capsule if _writes.are_writable((tensor,)) else None
