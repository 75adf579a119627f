"""Turns any objects into view handles, in bulk, and keeps their memory alive."""

import ctypes
import functools
import operator
import re
import sys
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from tensorwire import _args, _buffer, _capsule, _devices, _dtensor, _process, _pytorch
from tensorwire._abi import TW_DEVICE_CUDA, TW_NO_STREAM, TW_OK, lib, tw_view_options
from tensorwire._errors import Error, LimitExceeded, check, error_of
from tensorwire._writes import Destinations, Tracked, ViewHandle, any_over_tensors

_OBJECTS_MAX = 1 << 24
_tracked_by = operator.attrgetter("_tracked")


class Wrapped:
    """The view handles of `values`, valid inside a `with` block.

    With `lasting`, each object is held until the library releases it. Otherwise the caller keeps
    `owners` for as long as the views are in use, which saves waking a thread.
    `label` names the value at a position in errors. If they are `ordered`, views of device memory
    wait for the work on `stream`, by default the framework's current one. The first `written`
    values are about to be written; `destinations` has them if that concerns PyTorch.
    """

    __slots__ = (
        "_foreign",
        "_label",
        "_lasting",
        "_made",
        "_ordered",
        "_stream",
        "_tracks",
        "_values",
        "_written",
        "destinations",
        "handles",
        "owners",
    )

    def __init__(
        self,
        values: Sequence[object],
        label: Callable[[int], str],
        *,
        lasting: bool,
        ordered: bool = False,
        stream: object = None,
        written: int = 0,
    ) -> None:
        if len(values) > _OBJECTS_MAX:
            raise LimitExceeded(f"{len(values)} tensors in a call; the limit is {_OBJECTS_MAX}")
        self._values, self._label, self._lasting = values, label, lasting
        self._stream = None if stream is None else _devices.handle_of(stream)
        self._ordered, self._foreign = ordered, False
        # Whether there are torch tensors, or views that track anything.
        self._written, self._tracks = written, False
        self.destinations: Destinations | None = None
        self._made: list[array[int]] = []
        self.owners: list[object] = []

    def __enter__(self) -> "Wrapped":
        try:
            self.handles = self._wrap_all()
            if self._ordered:
                self._order()
            if self._written and self._tracks:
                self.destinations = Destinations(self._values[: self._written], self._label)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for handles in self._made:
            lib.tw_view_free_many(_args.first(handles), len(handles))

    def give(self, view: ViewHandle) -> None:
        """Hands over the handle of the only value, which was not a view before."""
        (handle,) = self._made.pop()
        view._id.value = handle

    def tracked(self) -> Tracked | None:
        """What a view of all the values tracks."""
        return Tracked.of(self._values) if self._tracks else None

    def spans(
        self,
        addresses: "array[int]",
        sizes: "array[int]",
        owner: object,
        *,
        read_only: bool,
        device: bytes,
    ) -> None:
        """Makes one view of them all, for `give`."""
        leading = _args.first(addresses, ctypes.c_void_p), _args.first(sizes), len(sizes)
        check(
            self._make(
                [owner], lib.tw_view_from_spans, *leading, read_only=read_only, device=device
            )[0]
        )

    def _order(self) -> None:
        if self._stream is not None:
            self.handles = self._after(self.handles, self._stream)
        elif _devices.has_framework():
            # Without a stream, DLPack's producers put their work before the default one.
            if self._foreign:
                self.handles = self._after(self.handles, 0)
            handles = self.handles = array("Q", self.handles)
            for device, positions in _devices.by_device(handles).items():
                views = array("Q", map(handles.__getitem__, positions))
                ordered = self._after(views, _devices.current_stream(device))
                for position, handle in zip(positions, ordered, strict=True):
                    handles[position] = handle

    def _after(self, views: "array[int]", stream: int) -> "array[int]":
        out = self._new_handles(len(views))
        check(lib.tw_view_after(_args.first(views), len(views), stream, _args.first(out)))
        return out

    def _wrap_all(self) -> "array[int]":
        values = self._values
        kinds: set[type] = set(map(type, values))
        routes = set(map(_route, kinds))
        if len(routes) == 1:
            return routes.pop()(self, values, range(len(values)))
        groups: dict[_Route, list[int]] = {route: [] for route in routes}
        by_kind = {kind: groups[_route(kind)] for kind in kinds}
        for position, value in enumerate(values):
            by_kind[type(value)].append(position)
        handles = _args.zeros(len(values))
        for route, positions in groups.items():
            made = route(self, [values[position] for position in positions], positions)
            for position, handle in zip(positions, made, strict=True):
                handles[position] = handle
        return handles

    def _each(
        self, convert: Callable[[Any], Any], values: Sequence[object], positions: Sequence[int]
    ) -> list[Any]:
        converted: list[Any] = []
        try:
            for value in values:
                converted.append(convert(value))
        except (Error, TypeError, ValueError, BufferError) as cause:
            kind = next((k for k in (TypeError, ValueError) if isinstance(cause, k)), TypeError)
            message = f"{self._label(positions[len(converted)])}: {cause}"
            raise (type(cause) if isinstance(cause, Error) else kind)(message) from cause.__cause__
        return converted

    # Each route gives the handles of `values`, which stand at `positions` of the whole batch.

    def views(self, values: Sequence[Any], positions: Sequence[int]) -> "array[int]":
        if any(map(_tracked_by, values)):
            self._tracks = True
            # One view for each registered cache is enough.
            firsts = dict(zip(map(_tracked_by, values), positions, strict=True))
            firsts.pop(None, None)
            self._each(Tracked.check, list(firsts), list(firsts.values()))
        return array("Q", [view._id.value for view in values])

    def torch(self, values: Sequence[Any], positions: Sequence[int]) -> "array[int]":
        self._tracks = True
        try:
            capsules = _pytorch.capsules(values)
        except (BufferError, RuntimeError, ValueError):
            capsules = self._each(_torch_capsule, values, positions)
        return self._from_capsules(capsules, _capsule.PLAIN, positions)

    def torch_wrappers(self, values: Sequence[Any], positions: Sequence[int]) -> "array[int]":
        return self.torch(self._each(_pytorch.unwrap, values, positions), positions)

    def dtensors(self, values: Sequence[Any], positions: Sequence[int]) -> "array[int]":
        boxes = self._each(_dtensor.box_of, values, positions)
        handles = self.torch([box.local for box in boxes], positions)
        return array("Q", self._each(self._place, [*zip(handles, boxes, strict=True)], positions))

    def _place(self, entry: tuple[int, _dtensor.Box]) -> int:
        handle, box = entry
        out = self._new_handles(1)
        place(handle, box.origin, box.of, _args.first(out))
        return out[0]

    def others(self, values: Sequence[Any], positions: Sequence[int]) -> "array[int]":
        self._foreign = True
        export = (
            _export if self._stream is None else functools.partial(_export, stream=self._stream)
        )
        exports = self._each(export, values, positions)
        self._tracks = self._tracks or ("torch" in sys.modules and any_over_tensors(values))
        if set(map(type, values)) != {getattr(sys.modules.get("numpy"), "ndarray", None)}:
            self._each(self._vet, [*zip(values, exports, positions, strict=True)], positions)
        handles = _args.zeros(len(values))
        for name in {name for name, _ in exports}:
            indices = [index for index, export in enumerate(exports) if export[0] == name]
            group, at = [exports[i][1] for i in indices], [positions[i] for i in indices]
            made: Sequence[int]
            if name is None:
                made = self._each(self._from_memory, group, at)
            else:
                made = self._from_capsules(group, name, at)
            for index, handle in zip(indices, made, strict=True):
                handles[index] = handle
        return handles

    def _vet(self, entry: tuple[object, tuple[bytes | None, Any], int]) -> None:
        """Refuses an export that does not stand for its value. A plain ndarray's always does."""
        value, (name, capsule), position = entry
        _buffer.refuse_masked(value)
        # Only a verb that reads it at once can use a copy. A view would go on showing old values.
        needs_original = position < self._written or not self._ordered
        if needs_original and name is not None and _capsule.is_copied(capsule, name):
            raise ValueError(
                f"{_args.kind_of(value)} exports only a copy of its memory, which can be neither "
                "a destination nor part of a view"
            )

    def _new_handles(self, count: int) -> "array[int]":
        self._made.append(_args.zeros(count))
        return self._made[-1]

    def _make(
        self,
        owners: Sequence[object],
        make: Callable[..., int],
        *leading: object,
        read_only: bool,
        device: bytes | None = None,
    ) -> tuple[int, "array[int]"]:
        """Calls a `tw_view_from_*`, with one view for each owner."""
        out = self._new_handles(len(owners))
        options = tw_view_options(read_only=read_only, device=device)
        if not self._lasting:
            self.owners.append(owners)
            return make(*leading, options, _args.first(out)), out
        options.release_queue = _process.queue()
        tags = array("Q", _process.new_tags(len(owners)))
        options.release_tags = ctypes.pointer(_args.first(tags))
        try:
            _process.hold(tags, owners)
            return make(*leading, options, _args.first(out)), out
        finally:
            if not out[0]:
                _process.forget(tags)

    def _from_capsules(
        self, capsules: Sequence[object], name: bytes, positions: Sequence[int]
    ) -> "array[int]":
        make = lib.tw_view_from_dltensors if name == _capsule.PLAIN else lib.tw_view_from_versioned
        pointers = _args.first(array("Q", _capsule.pointers(capsules, name)), ctypes.c_void_p)
        status, handles = self._make(capsules, make, pointers, len(capsules), read_only=False)
        if status != TW_OK:
            message, index = lib.tw_last_error(), lib.tw_last_error_index()
            if index >= 0:
                label = self._label(positions[index]).encode()
                message = label + b": " + re.sub(rb"^tensors\[\d+\]: ", b"", message)
            raise error_of(status, message)
        return handles

    def _from_memory(self, memory: _buffer.Memory) -> int:
        status, handles = self._make(
            [memory.owner],
            lib.tw_view_from_pointer,
            *layout(memory),
            read_only=memory.read_only,
            device=memory.device,
        )
        check(status)
        return handles[0]


_Route = Callable[[Wrapped, Sequence[Any], Sequence[int]], "array[int]"]


@functools.lru_cache
def _route(kind: type) -> _Route:
    if issubclass(kind, ViewHandle):
        return Wrapped.views
    if _pytorch.is_dtensor(kind):
        return Wrapped.dtensors
    if _pytorch.is_tensor(kind):
        return Wrapped.torch_wrappers if _pytorch.is_wrapper(kind) else Wrapped.torch
    return Wrapped.others


def _torch_capsule(tensor: object) -> object:
    _pytorch.check(tensor)
    try:
        return _pytorch.capsules([tensor])[0]
    except RuntimeError as cause:
        raise TypeError(f"PyTorch cannot export the tensor: {cause}") from None


def _export(value: Any, stream: int | None = None) -> tuple[bytes | None, Any]:
    """A capsule with its name, or None and a `Memory`."""
    if isinstance(value, _buffer.Memory):
        return None, value
    if not hasattr(value, "__dlpack__"):
        return None, _buffer.of_buffer(value)
    order = {}
    if (
        stream is not None
        and getattr(value, "__dlpack_device__", lambda: (0,))()[0] == TW_DEVICE_CUDA
    ):
        # The producer makes that stream wait for its own. DLPack calls the default stream 1.
        order["stream"] = -1 if stream == TW_NO_STREAM else stream or 1
    try:
        try:
            capsule = value.__dlpack__(max_version=(1, 1), copy=False, **order)
        except TypeError:  # It predates DLPack 1.0.
            capsule = value.__dlpack__(**order)
    except (BufferError, RuntimeError, TypeError) as cause:
        if isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ())):
            return None, _buffer.of_array(value)
        raise TypeError(f"{_args.kind_of(value)} cannot export its memory: {cause}") from cause
    name = _capsule.name_of(capsule)
    if name is None:
        raise TypeError(f"{_args.kind_of(value)}.__dlpack__ did not give a DLPack capsule")
    return name, capsule


def layout(memory: _buffer.Memory) -> tuple[object, ...]:
    """The leading arguments of `tw_view_from_pointer`."""
    shape = _args.first(array("q", memory.shape), ctypes.c_int64)
    strides = _args.first(array("q", memory.strides_bytes or ()), ctypes.c_int64)
    return memory.address, memory.dtype, shape, strides, len(memory.shape)


def place(handle: int, origin: Sequence[int], of: Sequence[int], out: ctypes.c_uint64) -> None:
    """Makes the shard of a view."""
    if len(origin) != len(of):
        raise ValueError(f"origin {tuple(origin)} and of {tuple(of)} differ in length")
    corner, whole = (_args.first(array("q", extents), ctypes.c_int64) for extents in (origin, of))
    check(lib.tw_view_shard(handle, corner, whole, len(of), out))
