"""What a write from outside owes to PyTorch's tensors: checks before it, and a word to autograd."""

import ctypes
import functools
import sys
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tensorwire import _args, _pytorch
from tensorwire._abi import TW_OK, lib
from tensorwire._handle import Handle
from tensorwire._native import native


class Tracked:
    """The torch tensors under a view.

    `counted` are all that have a version counter: the plain `tensors`, and any that wrap them.
    """

    __slots__ = ("_addresses", "_bare", "_is_writable", "counted", "tensors")

    def __init__(self, tensors: list[Any], counted: list[Any], bare: list[int]) -> None:
        """`bare` are host addresses that the caller has called writable."""
        self.tensors, self.counted, self._bare = tensors, counted, bare
        self._addresses, self._is_writable = _addresses(tensors), False

    @staticmethod
    def of(values: Sequence[object], address: int = 0) -> "Tracked | None":
        """For a view of these tensors and views, or of a host `address` that they own."""
        tensors, counted, views = _sort(values)
        bare = [address] if address else []
        if not (counted or bare) and len(views) < 2:
            return next(iter(views), None)
        for view in views:
            tensors += view.tensors
            counted += view.counted
            bare += view._bare
        return Tracked(tensors, counted, bare)

    def check(self) -> None:
        if _addresses(self.tensors) != self._addresses:
            raise ValueError(
                "a tensor's storage has been freed, resized or moved since the view was made"
            )

    def is_writable(self) -> bool:
        self._is_writable = self._is_writable or are_writable(self.tensors, self._bare)
        return self._is_writable


class ViewHandle(Handle):
    """Something that is a view already."""

    __slots__ = ("_tracked",)
    _free = native.free_view
    _tracked: Tracked | None


class Destinations:
    """Those of one op. They are marked when it starts, and again once they have been written."""

    __slots__ = ("_counted", "_marked", "_values")

    def __init__(self, values: Sequence[object], label: Callable[[int], str]) -> None:
        self._values = values
        self._marked: set[int] = set()
        self._counted, is_writable = _survey(values)
        if not is_writable:
            index = next(i for i, value in enumerate(values) if not _survey([value])[1])
            raise ValueError(
                f"{label(index)}: its memory is read-only, as that of a file mapped for reading is"
            )
        mark(self._counted)

    def mark(self, positions: Iterable[int] | None = None) -> None:
        """The values at `positions`, or all, have been written. Each is marked for that once."""
        if positions is None and not self._marked:
            mark(self._counted)
            return
        fresh = set(range(len(self._values)) if positions is None else positions) - self._marked
        mark(_survey([self._values[position] for position in fresh])[0])
        self._marked |= fresh


def _survey(values: Sequence[object]) -> tuple[list[Any], bool]:
    """What a write to the values must mark, and whether they can be written."""
    tensors, counted, views = _sort(values)
    is_writable = are_writable(tensors)
    for view in views:
        counted += view.counted
        is_writable = is_writable and view.is_writable()
    return counted, is_writable


def _sort(values: Sequence[Any]) -> tuple[list[Any], list[Any], set[Tracked]]:
    """The plain tensors, those together with their wrappers, and what the views track."""
    wrappers: list[Any] = []
    tensors, views = [], set()
    for value in values:
        kind: type = type(value)
        if _pytorch.is_plain(kind):
            tensors.append(value)
        elif isinstance(value, ViewHandle):
            if value._tracked is not None:
                views.add(value._tracked)
        elif _pytorch.is_tensor(kind):
            inner, counted, _ = _sort([_pytorch.inside(value)])
            tensors += inner
            wrappers += value, *counted[len(inner) :]
        elif (lender := tensor_under(value)) is not None:
            tensors.append(lender)
    return tensors, tensors + wrappers, views


def tensor_under(array: Any) -> Any:
    """The torch tensor whose `numpy()` this is, or is a part of; else None."""
    ndarray: Any = getattr(sys.modules.get("numpy"), "ndarray", ())
    while isinstance(array, ndarray):
        array = array.base
    kind: type = type(array)
    return array if _pytorch.is_plain(kind) else None


def any_over_tensors(arrays: Iterable[object]) -> bool:
    """Most arrays own their memory, or share one base."""
    bases = {
        id(base): base for array in arrays if (base := getattr(array, "base", None)) is not None
    }
    return any(tensor_under(base) is not None for base in bases.values())


def _addresses(tensors: Sequence[Any]) -> list[int]:
    return list(map(sys.modules["torch"].Tensor.data_ptr, tensors)) if tensors else []


def are_writable(tensors: Sequence[Any], bare: Sequence[int] = ()) -> bool:
    """It asks the kernel about memory that PyTorch did not allocate, and yet calls writable."""
    addresses = list(bare)
    for tensor in tensors:
        if not tensor.untyped_storage().resizable() and tensor.is_cpu:
            addresses.append(tensor.data_ptr())
    if not addresses:
        return True
    first = _args.first(array("Q", addresses), ctypes.c_void_p)
    return bool(lib.tw_check_writable(first, len(addresses)) == TW_OK)


def mark(tensors: Sequence[Any]) -> None:
    """Raises their version counters, so that a backward pass through their old values fails."""
    if tensors:
        _version_raiser()(tensors)


@functools.cache
def _version_raiser() -> Callable[[Sequence[Any]], object]:
    torch = sys.modules["torch"]
    increment: Callable[[Any], object] = torch.autograd.graph.increment_version
    if torch.__version__ >= (2, 5):
        return increment
    # Before that it takes one tensor, which must have a counter.
    return lambda tensors: [increment(tensor) for tensor in tensors if not tensor.is_inference()]
