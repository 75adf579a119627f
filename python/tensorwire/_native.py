"""The library's functions that take Python's own objects, so that a verb is one call.

They find what they need of this package in `hooks`, which `_hooks` fills.
"""

import ctypes
from collections.abc import Callable
from types import SimpleNamespace

from tensorwire._abi import LIBRARY
from tensorwire._receipt import Receipt


class _Functions(SimpleNamespace):
    """A verb takes a peer, an op and `partial` first. Without an op it waits, and has a result."""

    publish: Callable[..., Receipt]
    fetch: Callable[..., Receipt]
    put: Callable[..., Receipt]
    skip: Callable[..., Receipt]
    withdraw: Callable[..., Receipt]
    delete: Callable[..., Receipt]
    exists: Callable[..., list[bool]]
    has_tags: Callable[[], bool]


hooks = SimpleNamespace()
_bind = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
native = _Functions(**_bind(("tensorwire_python_bind", ctypes.CDLL(LIBRARY)))(hooks))

# Each function ends by dropping the objects that the library has let go of. This one does no more.
drop_released = native.has_tags
