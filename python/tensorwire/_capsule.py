"""DLPack's capsules: reading those of other libraries, and making our own."""

import collections
import ctypes
import sys
from collections.abc import Iterable, Iterator
from ctypes import PYFUNCTYPE, c_char_p, c_int, c_void_p, py_object, pythonapi
from itertools import repeat

from tensorwire._abi import TW_DLPACK_IS_COPIED, tw_dlmanaged, tw_dlmanaged_versioned

PLAIN = b"dltensor"
VERSIONED = b"dltensor_versioned"

# Prototypes of our own, since every library in the process shares the attributes of `pythonapi`.
_new = PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", pythonapi))
_is_valid = PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_IsValid", pythonapi))
_pointer = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", pythonapi))


def name_of(capsule: object) -> bytes | None:
    """None for anything but a DLPack capsule that nobody has consumed."""
    if _is_valid(py_object(capsule), VERSIONED):
        return VERSIONED
    return PLAIN if _is_valid(py_object(capsule), PLAIN) else None


def is_copied(capsule: object, name: bytes) -> bool:
    """Whether the producer says that it has exported a copy."""
    if name != VERSIONED:
        return False
    managed = tw_dlmanaged_versioned.from_address(_pointer(capsule, name))
    return bool(managed.version_major == 1 and managed.flags & TW_DLPACK_IS_COPIED)


def pointers(capsules: Iterable[object], name: bytes) -> Iterator[int]:
    """This does not consume the capsules: each keeps its memory alive until it is collected."""
    return map(_pointer, capsules, repeat(name))


# Our capsules have no destructor. It would have to be a ctypes callback, and those replace the
# exception in flight when a consumer refuses a capsule. So they wait here, each in a list of its
# own, until they are consumed or nothing else refers to them.
_exported: collections.deque[list[object]] = collections.deque()
_SWEEP_MAX = 16


def _references(box: list[object]) -> int:
    return sys.getrefcount(box[0])


_ONLY_THE_BOX = _references([object()])


def export(managed: ctypes.c_void_p, name: bytes) -> object:
    sweep()
    capsule: object = _new(managed, name, None)
    _exported.append([capsule])
    return capsule


def sweep() -> None:
    """Frees the tensors of capsules that were dropped unconsumed; a few at each call."""
    for _ in range(min(len(_exported), _SWEEP_MAX)):
        try:
            box = _exported.popleft()
        except IndexError:  # Another thread took the last.
            return
        # Counting comes first: once the count is down, nobody can consume the capsule.
        dropped = _references(box) == _ONLY_THE_BOX
        name = name_of(box[0])
        if name is not None and dropped:
            address = _pointer(box[0], name)
            layout = tw_dlmanaged if name == PLAIN else tw_dlmanaged_versioned
            layout.from_address(address).deleter(address)
        elif name is not None:
            _exported.append(box)
