"""Move tensors between processes by name.

Peers meet at a `Node`; the bytes then go directly from one peer's memory to the other's. Start
with `connect`, or under a launcher with `init`. `tensorwire.torch` synchronises the weights of
PyTorch models.
"""

from tensorwire import _abi, _hooks
from tensorwire._connect import connect
from tensorwire._devices import device_count, device_of
from tensorwire._errors import (
    AlreadyExists,
    Cancelled,
    Closed,
    DeviceError,
    Error,
    InvalidArgument,
    IoError,
    LimitExceeded,
    Mismatch,
    NotFound,
    OutOfMemory,
    PeerLost,
    Timeout,
    Unauthorized,
    Unavailable,
    Unsupported,
    Withdrawn,
)
from tensorwire._insight import OpInfo
from tensorwire._launch import init
from tensorwire._node import Node
from tensorwire._op import Op, Queue
from tensorwire._peer import Group, Peer
from tensorwire._pool import Pool, PoolStats
from tensorwire._receipt import Receipt
from tensorwire._reservation import Reservation, ReserveOp
from tensorwire._results import NicStats, NodeInfo, Stat, Stats, Tensors, TransportStats
from tensorwire._selectors import DoesNotExist, Exists, In, NotIn
from tensorwire._store import Pins, Slots
from tensorwire._tensor import Tensor, empty
from tensorwire._view import Layers, View, blocks, concat, from_pointer, from_spans, raw, shard

_hooks.install()

__all__ = [
    "AlreadyExists",
    "Cancelled",
    "Closed",
    "DeviceError",
    "DoesNotExist",
    "Error",
    "Exists",
    "Group",
    "In",
    "InvalidArgument",
    "IoError",
    "Layers",
    "LimitExceeded",
    "Mismatch",
    "NicStats",
    "Node",
    "NodeInfo",
    "NotFound",
    "NotIn",
    "Op",
    "OpInfo",
    "OutOfMemory",
    "Peer",
    "PeerLost",
    "Pins",
    "Pool",
    "PoolStats",
    "Queue",
    "Receipt",
    "Reservation",
    "ReserveOp",
    "Slots",
    "Stat",
    "Stats",
    "Tensor",
    "Tensors",
    "Timeout",
    "TransportStats",
    "Unauthorized",
    "Unavailable",
    "Unsupported",
    "View",
    "Withdrawn",
    "blocks",
    "concat",
    "connect",
    "device_count",
    "device_of",
    "empty",
    "from_pointer",
    "from_spans",
    "get_include",
    "get_library",
    "init",
    "raw",
    "shard",
]

__version__: str = _abi.lib.tw_version().decode()


def get_include() -> str:
    """The folder that holds `tensorwire.h` and `tensorwire.hpp`."""
    return str(_abi.PACKAGE / "include")


def get_library() -> str:
    """The path of the shared library in use, for C code to link against."""
    return _abi.LIBRARY
