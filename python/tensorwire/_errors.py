"""The exceptions, one for each status of the library."""

from tensorwire._abi import TW_OK, lib


class Error(Exception):
    """The base of tensorwire's errors. `failures` maps each failed key to its own error."""

    def __init__(self, message: str = "", failures: "dict[str, Error] | None" = None) -> None:
        super().__init__(message)
        self.failures: dict[str, Error] = failures or {}


class InvalidArgument(Error, ValueError):
    """The library refused an argument."""


class NotFound(Error):
    """No offer covered the key before `wait` ran out."""


class AlreadyExists(Error):
    """An offer of this key and version overlaps another."""


class Mismatch(Error):
    """The two sides differ in dtype, shape or number of readers."""


class Withdrawn(Error):
    """The offer was withdrawn or deleted."""


class PeerLost(Error):
    """The other peer is dead or frozen."""


class Timeout(Error, TimeoutError):
    """A `ttl` ran out, and the op has ended."""


class Cancelled(Error):
    """The op was cancelled."""


class OutOfMemory(Error):
    """There is not enough memory."""


class Unavailable(Error):
    """No node answers."""


class Unauthorized(Error):
    """The tokens differ."""


class Unsupported(Error):
    """This library or machine cannot do what was asked."""


class LimitExceeded(Error):
    """A key, batch or view is larger than its limit."""


class DeviceError(Error):
    """A device reported an error."""


class IoError(Error):
    """The operating system reported an error."""


class Closed(Error):
    """The object is closed, or was inherited across `fork`."""


# A status that is not here, such as TW_INTERNAL, is a plain `Error`.
CLASSES: dict[int, type[Error]] = {
    2: InvalidArgument,
    3: Closed,  # TW_INVALID_HANDLE: only closing frees a handle that Python can still reach.
    4: NotFound,
    5: AlreadyExists,
    6: Mismatch,
    7: Withdrawn,
    8: PeerLost,
    9: Timeout,
    10: Cancelled,
    11: OutOfMemory,
    12: Unavailable,
    13: Unauthorized,
    14: Unsupported,
    15: LimitExceeded,
    16: DeviceError,
    17: IoError,
    18: Closed,
}
for _class in (Error, *CLASSES.values()):
    _class.__module__ = "tensorwire"


def error_of(status: int, message: bytes) -> Error:
    return CLASSES.get(status, Error)(message.decode(errors="replace"))


def check(status: int) -> None:
    """Raises the error of the call that this thread has just made."""
    if status != TW_OK:
        raise error_of(status, lib.tw_last_error())


def batch_error(failures: dict[str, Error]) -> Error:
    """An error of the first failure's class that carries all of them."""
    first = next(iter(failures.values()))
    others = f" ({len(failures)} keys failed; see .failures)" if len(failures) > 1 else ""
    return type(first)(f"{first}{others}", failures)
