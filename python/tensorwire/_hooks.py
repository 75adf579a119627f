"""What the library's functions in `_native` leave to Python: unusual arguments, and PyTorch."""

import datetime
import sys
from collections.abc import Callable, Sequence
from typing import Any

from tensorwire import _args, _errors, _process, _pytorch, _results, _view
from tensorwire._native import hooks
from tensorwire._receipt import Receipt
from tensorwire._wrap import Wrapped
from tensorwire._writes import Destinations, ViewHandle

# How the memory of an object is found. The library knows these numbers.
_OTHER, _BUFFER, _ARRAY, _VIEW, _CAPSULE, _TENSOR = range(6)
_CLASSES_MAX = 256


class _Sources(dict[type, int]):
    """One of those numbers for each class that has been met."""

    def __missing__(self, kind: type) -> int:
        if len(self) >= _CLASSES_MAX:
            self.clear()
        ndarray = getattr(sys.modules.get("numpy"), "ndarray", ())
        if kind in (bytes, bytearray, memoryview):
            source = _BUFFER
        elif kind is ndarray:
            source = _ARRAY
        elif issubclass(kind, ViewHandle):
            source = _VIEW
        elif kind is type(datetime.datetime_CAPI):
            source = _CAPSULE
        else:
            source = _TENSOR if _pytorch.is_tensor(kind) or issubclass(kind, ndarray) else _OTHER
        self[kind] = source
        return source


_sources = _Sources()


def _labels(keys: Sequence[str]) -> Callable[[int], str]:
    return lambda index: f"key {keys[index]!r}"


def _vet(
    keys: Sequence[str], values: list[Any], fills: bool
) -> tuple[list[object], Destinations | None] | None:
    """The values, with a capsule for each tensor, if all are plain and PyTorch has no objection.

    None leaves them to `_wrap`, which also says what is wrong.
    """
    positions, tracked = [], set()
    for position, value in enumerate(values):
        kind: type = type(value)
        source = _sources[kind]
        if source == _VIEW:
            tracked.add(value._tracked)
        elif source == _TENSOR and _pytorch.is_plain(kind) and value.is_cpu:
            positions.append(position)
        elif source not in (_ARRAY, _BUFFER):
            return None
    exported = values.copy()
    try:
        for views in filter(None, tracked):
            views.check()
        capsules = _pytorch.capsules([values[p] for p in positions]) if positions else ()
    except (BufferError, RuntimeError, ValueError):
        return None
    for position, capsule in zip(positions, capsules, strict=True):
        exported[position] = capsule
    return exported, Destinations(values, _labels(keys)) if fills else None


def _wrap(
    keys: Sequence[str], values: list[object], stream: object, lasting: bool, fills: bool
) -> Wrapped:
    written = len(keys) if fills else 0
    return Wrapped(
        values, _labels(keys), lasting=lasting, ordered=True, stream=stream, written=written
    ).__enter__()


def _axis(axis: int, ndim: int) -> int:
    if ndim == 0:
        raise ValueError("a tensor without dimensions has no blocks")
    return _args.integer(axis, "axis", -ndim, ndim - 1) % ndim


def install() -> None:
    vars(hooks).update(
        Receipt=Receipt,
        axis=_axis,
        batch=_args.batch,
        batch_error=_errors.batch_error,
        error_of=_errors.error_of,
        ids=_view.int64_ids,
        integer=_args.integer,
        meta=_args.meta,
        nanoseconds=_args.nanoseconds,
        prepare=_process.prepare,
        refuse_key=lambda key: _args.text(key, f"key {key!r}"),
        release_now=_process.release_now,
        sources=_sources,
        strings=_args.strings,
        text=_args.text,
        transports=_results.TRANSPORTS,
        vet=_vet,
        wrap=_wrap,
    )
