"""The base of objects that own a handle of the library."""

import ctypes
from collections.abc import Callable
from typing import ClassVar, NoReturn, TypeVar

H = TypeVar("H", bound="Handle")


class Handle:
    """Frees its handle when it is collected.

    The object exists first and the library writes the handle straight into `_id`, so no
    KeyboardInterrupt can fall between making a handle and owning it.
    """

    __slots__ = ("__weakref__", "_id")
    _free: ClassVar[Callable[[ctypes.c_uint64], int]]
    _id: ctypes.c_uint64

    def __new__(cls: type[H], *args: object, **options: object) -> H:
        self = object.__new__(cls)
        self._id = ctypes.c_uint64()
        return self

    def __del__(self) -> None:
        # This fails, harmlessly, only for a handle that was inherited across fork.
        type(self)._free(self._id)

    def _free_now(self) -> None:
        type(self)._free(self._id)
        self._id.value = 0

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a tensorwire.{type(self).__name__} cannot be copied or pickled")
