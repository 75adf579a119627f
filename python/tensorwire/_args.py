"""Checks plain arguments and puts them into C's form.

ctypes wraps integers that do not fit and ends strings at a NUL, so nothing reaches it unchecked.
"""

import ctypes
import functools
import numbers
import operator
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsIndex, TypeAlias

from tensorwire._abi import TW_DTYPE_NAME_BYTES, TW_FOREVER, lib, tw_dtype
from tensorwire._errors import check

Batch: TypeAlias = Mapping[str, object] | Iterable[tuple[str, object]]

_INT64_MAX = 2**63 - 1


def kind_of(value: object) -> str:
    return type(value).__name__


def integer(value: SupportsIndex, name: str, low: int = 0, high: int = _INT64_MAX) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {kind_of(value)}") from None
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {number}")
    return number


def nanoseconds(seconds: float | None, name: str) -> int:
    """None and infinity mean no limit."""
    if seconds is None:
        return TW_FOREVER
    if not isinstance(seconds, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number of seconds, not {kind_of(seconds)}")
    if not seconds >= 0:
        raise ValueError(f"{name} must not be negative or NaN, but is {seconds}")
    return TW_FOREVER if seconds >= TW_FOREVER // 10**9 else round(float(seconds) * 1e9)


def option_nanoseconds(seconds: float | None, name: str) -> int:
    """A time in an option struct, where 0 asks for the default."""
    if seconds is None:
        return 0
    time_ns = nanoseconds(seconds, name)
    if time_ns == 0:
        raise ValueError(f"{name} must be more than 0")
    return time_ns


def text(value: str, name: str) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {kind_of(value)}")
    if "\0" in value:
        raise ValueError(f"{name} contains a NUL")
    try:
        return value.encode()
    except UnicodeEncodeError as cause:
        raise ValueError(f"{name} is not valid Unicode: {cause.reason}") from None


def optional_text(value: str | None, name: str) -> bytes | None:
    return None if value is None else text(value, name)


def name_list(names: Iterable[str] | None, name: str) -> bytes | None:
    """Some of the transports or NICs, joined with commas."""
    if names is None:
        return None
    chosen = strings(names, name)
    if not chosen:
        raise ValueError(f"{name} is empty; pass None to allow all of them")
    return b",".join(text(entry, f"an entry of {name}") for entry in chosen)


def size(value: int | str, name: str) -> int:
    """A number of bytes, or text such as "1GiB"."""
    if not isinstance(value, str):
        return integer(value, name)
    len_bytes = ctypes.c_uint64()
    check(lib.tw_parse_size(text(value, name), len_bytes))
    return len_bytes.value


def meta(value: bytes) -> bytes:
    if not isinstance(value, (bytes, bytearray, memoryview)):
        raise TypeError(f"meta must be bytes, not {kind_of(value)}")
    return bytes(value)


def strings(values: Iterable[str], name: str = "keys") -> tuple[str, ...]:
    if isinstance(values, (str, bytes)):
        raise TypeError(f"{name} must be a list of strings, not a bare string; write [{values!r}]")
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of strings, not {kind_of(values)}")
    return tuple(values)


def c_keys(keys: Sequence[str]) -> "ctypes.Array[ctypes.c_char_p]":
    try:
        sound = "\0" not in "".join(keys)
        encoded: list[Any] = list(map(str.encode, keys))
    except (TypeError, UnicodeEncodeError):
        sound = False
    if not sound:
        encoded = [text(key, f"key {key!r}") for key in keys]
    pointers = (ctypes.c_char_p * len(encoded))()
    pointers[:] = encoded
    return pointers


def batch(entries: Batch) -> tuple[tuple[str, ...], list[object]]:
    if isinstance(entries, (dict, Mapping)):
        return tuple(entries), list(entries.values())
    expected = "a batch is a mapping of keys to tensors, or a list of (key, tensor) pairs"
    if isinstance(entries, (str, bytes)) or not isinstance(entries, Iterable):
        raise TypeError(f"{expected}, not {kind_of(entries)}")
    keys, values = [], []
    for pair in entries:
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise TypeError(f"{expected}, but entry {len(keys)} is {kind_of(pair)}")
        keys.append(pair[0])
        values.append(pair[1])
    return tuple(keys), values


def int64s(values: Iterable[SupportsIndex], name: str) -> "array[int]":
    try:
        # `array` would take `bytes` for its own memory.
        return array("q", values if isinstance(values, list) else list(values))  # type: ignore[arg-type]
    except TypeError as cause:
        raise TypeError(f"{name} must be a sequence of integers: {cause}") from None
    except OverflowError:
        raise ValueError(f"an entry of {name} does not fit in 64 bits") from None


def naturals(values: Iterable[SupportsIndex], name: str) -> "array[int]":
    """Addresses or sizes."""
    converted = int64s(values, name)
    if converted and min(converted) < 0:
        raise ValueError(f"an entry of {name} is negative: {min(converted)}")
    return converted


def extents(values: Iterable[SupportsIndex] | SupportsIndex, name: str) -> "array[int]":
    """A shape or an origin. One integer stands for one dimension."""
    return int64s(values if isinstance(values, Iterable) else [values], name)


def zeros(count: int, typecode: str = "Q") -> "array[int]":
    return array(typecode, [0]) * count


def first(values: "array[int] | memoryview", c_type: Any = ctypes.c_uint64) -> Any:
    """What ctypes passes as a pointer to the array's first entry."""
    return c_type.from_buffer(values) if values else None


def dtype(value: object) -> tw_dtype:
    """The C dtype for a name such as "bfloat16", or a dtype of PyTorch or NumPy."""
    name = value.__name__ if isinstance(value, type) else str(value)
    return _dtype_named(name.removeprefix("torch."))


@functools.lru_cache
def _dtype_named(name: str) -> tw_dtype:
    found = tw_dtype()
    check(lib.tw_dtype_from_name(text(name, "dtype"), found))
    return found


def dtype_name(value: tw_dtype) -> str:
    return _dtype_name(bytes(value))


@functools.lru_cache
def _dtype_name(packed: bytes) -> str:
    name = ctypes.create_string_buffer(TW_DTYPE_NAME_BYTES)
    check(lib.tw_dtype_name(tw_dtype.from_buffer_copy(packed), len(name), name))
    return name.value.decode()
