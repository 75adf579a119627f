"""Fetches one small tensor without an op, which would take many times as long as the read."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

from tensorwire import _capsule, _pytorch
from tensorwire._abi import TW_NEWEST, TW_OK, TW_VERSION_MAX, lib
from tensorwire._results import Receipt
from tensorwire._wrap import ViewHandle

_BYTES_MAX = 64 << 10


def fetch(peer: ctypes.c_uint64, batch: dict[Any, Any], version: object) -> Receipt | None:
    """None leaves the fetch to an op, which also reports whatever is wrong with the arguments."""
    ((key, value),) = batch.items()
    if version is None:
        version = TW_NEWEST
    elif type(version) is not int or not 0 <= version <= TW_VERSION_MAX:
        return None
    kind: type = type(value)
    export = _exporter(kind)
    if export is None or type(key) is not str or "\0" in key:
        return None
    made, found, size = ctypes.c_uint64(), ctypes.c_uint64(), ctypes.c_uint64()
    try:
        name, source = key.encode(), export(value)
        if source is None:
            return None
        if isinstance(source, ViewHandle):
            view = source._id
        else:
            view = made
            lib.tw_view_from_dltensors(ctypes.c_void_p(_capsule.plain(source)), 1, None, made)
        status = lib.tw_peer_try_fetch(peer, name, view, version, found, size)
    except (BufferError, RuntimeError, TypeError, ValueError):
        return None
    finally:
        if made:
            lib.tw_view_free(made)
    return Receipt(size.value, ["shm"], {key: found.value}, {}) if status == TW_OK else None


@functools.lru_cache
def _exporter(kind: type) -> Callable[[Any], object] | None:
    """What gives a view itself, a capsule of a small tensor in host memory, or None."""
    if issubclass(kind, ViewHandle):
        return lambda view: view
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        return lambda array: array.__dlpack__() if array.nbytes <= _BYTES_MAX else None
    if _pytorch.is_tensor(kind) and not _pytorch.is_wrapper(kind):
        return lambda tensor: (
            _pytorch.capsules([tensor])[0]
            if tensor.is_cpu and tensor.nbytes <= _BYTES_MAX
            else None
        )
    return None
