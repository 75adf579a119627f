"""The library's functions that take Python's own objects, so that a verb is one call.

They find what they need of this package in `hooks`, which `_hooks` fills.
"""

import ctypes
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING

from tensorwire._abi import LIBRARY

if TYPE_CHECKING:
    from tensorwire._results import Receipt


class _Functions(SimpleNamespace):
    """A verb takes a peer, an op and `partial` first. Without an op it waits, and has a result."""

    publish: "Callable[..., Receipt]"
    fetch: "Callable[..., Receipt]"
    put: "Callable[..., Receipt]"
    skip: "Callable[..., Receipt]"
    withdraw: "Callable[..., Receipt]"
    delete: "Callable[..., Receipt]"
    exists: Callable[..., list[bool]]


hooks = SimpleNamespace()
_bind = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
native = _Functions(**_bind(("tensorwire_python_bind", ctypes.CDLL(LIBRARY)))(hooks))
