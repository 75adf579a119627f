"""Views: memory with a dtype and a logical shape, and the functions that compose them."""

import ctypes
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, SupportsIndex

from tensorwire import _args, _buffer, _devices
from tensorwire._abi import TW_TO_END, TW_WHOLE_SOURCE, lib, tw_device, tw_view_info
from tensorwire._errors import check
from tensorwire._native import native
from tensorwire._wrap import Wrapped, place
from tensorwire._writes import Tracked, ViewHandle

_ID_TYPECODES = {
    **{f"int{array(code).itemsize * 8}": code for code in "bhiq"},
    **{f"uint{array(code).itemsize * 8}": code for code in "BHIQ"},
}


class View(ViewHandle):
    """Memory with a dtype and a logical shape. It never changes, and keeps its memory alive.

    Views come from `blocks`, `shard`, `raw`, `concat`, `from_pointer`, `from_spans` and
    `Peer.register`.
    """

    __slots__ = ()

    def __init__(self) -> None:
        raise TypeError("views come from tw.blocks, tw.shard, tw.raw, tw.from_pointer or tw.empty")

    def _info(self) -> tw_view_info:
        info = tw_view_info()
        check(lib.tw_view_describe(self._id, info))
        return info

    @property
    def shape(self) -> tuple[int, ...]:
        """Its own shape, which for a shard is not that of the whole tensor."""
        info = self._info()
        return tuple(info.shape[: info.ndim])

    @property
    def origin(self) -> tuple[int, ...]:
        """Where it starts in the whole tensor; zeros unless it is a shard."""
        return self._place()[0]

    @property
    def whole_shape(self) -> tuple[int, ...]:
        """The shape of the whole tensor; its own unless it is a shard."""
        return self._place()[1]

    @property
    def is_raw(self) -> bool:
        """Whether it is raw bytes, which match any dtype and shape."""
        return self._place()[2]

    def _place(self) -> tuple[tuple[int, ...], tuple[int, ...], bool]:
        ndim, is_raw = self._info().ndim, ctypes.c_uint32()
        origin, of = (ctypes.c_int64 * ndim)(), (ctypes.c_int64 * ndim)()
        check(lib.tw_view_place(self._id, ndim, origin, of, is_raw))
        return tuple(origin), tuple(of), bool(is_raw)

    @property
    def dtype(self) -> str:
        """PyTorch's name for its elements, such as "bfloat16"."""
        return _args.dtype_name(self._info().dtype)

    @property
    def nbytes(self) -> int:
        """The size of its elements together."""
        return int(self._info().len_bytes)

    @property
    def writable(self) -> bool:
        """Whether a fetch may fill it."""
        return bool(self._info().writable)

    @property
    def device(self) -> str:
        """Where its memory is: "cpu", "cuda:N" or "npu:N"."""
        return _devices.name_of(self._device())

    def _device(self) -> tw_device:
        device = tw_device()
        check(lib.tw_view_devices(self._id, 1, device))
        return device

    def tobytes(self, *, stream: object = None) -> bytes:
        """A copy of its elements in row-major order. On a device it waits for `stream`."""
        copy = bytearray(self.nbytes)
        start = ctypes.byref(ctypes.c_char.from_buffer(copy)) if copy else None
        self._copy_to(start, len(copy), stream)
        return bytes(copy)

    def _copy_to(self, start: object, len_bytes: int, stream: object = None) -> None:
        with Wrapped([self], _the_view, lasting=False, ordered=True, stream=stream) as wrapped:
            check(lib.tw_view_copy_to(wrapped.handles[0], len_bytes, start))

    def copy_from(self, data: bytes | bytearray | memoryview, *, stream: object = None) -> None:
        """Overwrites its elements in row-major order. On a device it waits for `stream`."""
        _buffer.refuse_masked(data)
        source = data if isinstance(data, bytes) else memoryview(data).tobytes()
        with Wrapped(
            [self], _the_view, lasting=False, ordered=True, stream=stream, written=1
        ) as wrapped:
            check(lib.tw_view_copy_from(wrapped.handles[0], source, len(source)))

    def __getitem__(self, index: SupportsIndex) -> "View":
        """One entry of the leading dimension, without that dimension."""
        position, size = _args.integer(index, "a view's index", low=-(2**63)), self.shape[:1]
        if not size or not -size[0] <= position < size[0]:
            raise IndexError(f"index {position} is outside a view of shape {self.shape}")
        layer = _new_view(self._tracked_in(position))
        check(lib.tw_view_layer(self._id, position % size[0], layer._id))
        return layer

    def _tracked_in(self, index: int) -> Tracked | None:
        return self._tracked

    def __repr__(self) -> str:
        place = "" if self.device == "cpu" else f" on {self.device}"
        return f"<tensorwire.{type(self).__name__} {self.dtype}{list(self.shape)}{place}>"


class Layers(View):
    """A registered list of layers. `blocks` counts its `axis` within a layer, as for the list."""

    __slots__ = ("_layers",)
    # What each layer tracks, so that a fetch into one leaves the others' version counters alone.
    _layers: list[Tracked | None]

    def _tracked_in(self, index: int) -> Tracked | None:
        return self._layers[index] if self._layers else self._tracked

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[View]:
        return map(self.__getitem__, range(len(self)))


def _the_view(_: int) -> str:
    return "the view"


def _new_view(tracked: Tracked | None) -> View:
    view = View.__new__(View)
    view._tracked = tracked
    return view


def stack(layers: Sequence[object], join: Callable[..., int] = lib.tw_view_stack) -> Layers:
    stacked = Layers.__new__(Layers)
    with Wrapped(layers, "layer {}".format, lasting=True) as wrapped:
        check(join(_args.first(wrapped.handles), len(layers), stacked._id))
    stacked._tracked, stacked._layers = wrapped.tracked(), []
    return stacked


def register(layers: Sequence[object], join: Callable[..., int]) -> Layers:
    """`stack`, for layers that may be used one by one."""
    stacked = stack(layers, join)
    if stacked._tracked is not None:
        stacked._layers = [Tracked.of([layer]) for layer in layers]
    return stacked


def _view_of(value: object, name: str) -> View:
    if isinstance(value, View):
        return value
    view = View.__new__(View)
    with Wrapped([value], lambda _: name, lasting=True) as wrapped:
        wrapped.give(view)
    view._tracked = wrapped.tracked()
    return view


def int64_ids(ids: Any) -> "array[int]":
    if isinstance(ids, (list, tuple, range)):
        return _args.int64s(ids, "ids")
    _buffer.refuse_masked(ids)
    with Wrapped([ids], lambda _: "ids", lasting=False, ordered=True) as wrapped:
        info = tw_view_info()
        check(lib.tw_view_describe(wrapped.handles[0], info))
        dtype, shape = _args.dtype_name(info.dtype), info.shape[: info.ndim]
        if len(shape) != 1:
            raise ValueError(f"ids must have one dimension, not the shape {tuple(shape)}")
        # An empty array is a float array unless its maker said otherwise.
        if dtype not in _ID_TYPECODES and shape[0]:
            raise TypeError(f"ids must be integers, not {dtype}")
        copy = _args.zeros(shape[0], _ID_TYPECODES.get(dtype, "q"))
        check(lib.tw_view_copy_to(wrapped.handles[0], info.len_bytes, copy.buffer_info()[0]))
    return _widen(copy)


def _widen(ids: "array[int]") -> "array[int]":
    """The ids as 64-bit integers, with no step for each id."""
    if ids.typecode == "q":
        return ids
    narrow, size = ids.tobytes(), ids.itemsize
    # Padding with zeros is right for little-endian ids whose top bit is clear.
    if sys.byteorder != "little" or not narrow[size - 1 :: size].isascii():
        return _args.int64s(ids, "ids")
    wide = bytearray(8 * len(ids))
    for byte in range(size):
        wide[byte::8] = narrow[byte::size]
    return array("q", wide)


def blocks(layers: object, ids: Sequence[int] | object, axis: int = 0) -> View:
    """The entries `ids` of `axis`, in that order, from each layer of a paged cache.

    `layers` is a list of tensors or the result of `Peer.register`, and the view has the shape
    `[len(layers), *layer.shape]` with the layer's `axis` resized to `len(ids)`. Given one tensor or
    view there is no leading dimension. `ids` is a list or any one-dimensional integer array.
    """
    source = stack(layers) if isinstance(layers, (list, tuple)) else _view_of(layers, "layers")
    view = _new_view(source._tracked)
    native.blocks(view, source, ids, axis, isinstance(source, Layers))
    return view


def shard(view: object, origin: Iterable[int], of: Iterable[int]) -> View:
    """Places a tensor or view at `origin` inside a larger tensor of shape `of`."""
    corner, whole = _args.extents(origin, "origin"), _args.extents(of, "of")
    source = _view_of(view, "view")
    placed = _new_view(source._tracked)
    place(source._id.value, corner, whole, placed._id)
    return placed


def raw(
    view: object, offset: int = 0, length: int | None = None, source_offset: int | None = None
) -> View:
    """`length` bytes of a tensor or view from `offset` on, which match any dtype and shape.

    A fetch with a `source_offset` reads that range of the offer; without, the sizes must be equal.
    """
    bounds = (
        _args.integer(offset, "offset"),
        TW_TO_END if length is None else _args.integer(length, "length"),
        TW_WHOLE_SOURCE if source_offset is None else _args.integer(source_offset, "source_offset"),
    )
    source = _view_of(view, "view")
    result = _new_view(source._tracked)
    check(lib.tw_view_raw(source._id, *bounds, result._id))
    return result


def concat(parts: Iterable[object]) -> View:
    """A raw view of the bytes of each tensor or view in turn, whatever their dtypes and shapes."""
    if isinstance(parts, (str, bytes)) or not isinstance(parts, Iterable):
        raise TypeError(f"parts must be a list of tensors or views, not {_args.kind_of(parts)}")
    listed, joined = list(parts), View.__new__(View)
    with Wrapped(listed, "part {}".format, lasting=True) as wrapped:
        check(lib.tw_view_concat(_args.first(wrapped.handles), len(listed), joined._id))
    joined._tracked = wrapped.tracked()
    return joined


def from_spans(
    addresses: Iterable[int],
    sizes: Iterable[int],
    *,
    device: object = "cpu",
    owner: object = None,
    read_only: bool = False,
) -> View:
    """A raw view of `sizes[i]` bytes at each `addresses[i]` in turn.

    Only device memory is checked. `owner` is as for `from_pointer`.
    """
    starts, lengths = _args.naturals(addresses, "addresses"), _args.naturals(sizes, "sizes")
    if len(starts) != len(lengths):
        raise ValueError(f"{len(starts)} addresses do not fit {len(lengths)} sizes")
    view = _new_view(None if owner is None else Tracked.of([owner]))
    with Wrapped((), str, lasting=owner is not None) as wrapped:
        wrapped.spans(
            starts, lengths, owner, read_only=bool(read_only), device=_devices.named(device)
        )
        wrapped.give(view)
    return view


def from_pointer(
    address: int,
    shape: Iterable[int] | int,
    dtype: object,
    device: object = "cpu",
    strides: Iterable[int] | None = None,
    owner: object = None,
    *,
    read_only: bool = False,
) -> View:
    """A view of the memory at `address`. Only device memory can be checked.

    `strides` count elements, as in PyTorch; None is row-major. `owner` is kept alive for as long
    as the view, or an offer or op made from it, exists. If it is a torch tensor, autograd sees a
    fetch into the view as a write to it.
    """
    element, sizes = _args.dtype(dtype), _args.extents(shape, "shape")
    steps = None
    if strides is not None:
        element_bytes = element.bits * element.lanes // 8
        in_bytes = [step * element_bytes for step in _args.extents(strides, "strides")]
        steps = _args.int64s(in_bytes, "strides")
        if len(steps) != len(sizes):
            raise ValueError(f"{len(steps)} strides do not fit the shape {tuple(sizes)}")
    start = _args.integer(address, "address", high=2**64 - 1)
    memory = _buffer.Memory(
        start, element, sizes, steps, bool(read_only), owner, _devices.named(device)
    )
    view = _view_of(memory, "from_pointer")
    view._tracked = Tracked.of([owner], start if memory.device == b"cpu" and all(sizes) else 0)
    return view
