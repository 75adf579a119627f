"""The rules for arguments and failed batches, with the exceptions that callers expect."""

import collections
import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence, Sized

import tensorwire as tw

BATCH_KEYS_MAX = 10_000
EXIST_KEYS_MAX = 100_000

_KEY = re.compile(r"[A-Za-z0-9.\-_!@#%^*()+=:;]{1,1024}")

Failures = Mapping[str, object]
"""The reason why each failed key failed."""


def exactly(kind: type, **arguments: object) -> None:
    for name, value in arguments.items():
        if type(value) is not kind:
            raise TypeError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}")


def list_of(kind: type, name: str, values: Sequence[object]) -> None:
    exactly(list, **{name: values})
    for found in set(map(type, values)):
        if found is bool or not issubclass(found, kind):
            raise TypeError(f"{name} must hold only {kind.__name__}, not {found.__name__}")


def times(**arguments: int) -> None:
    exactly(int, **arguments)
    for name, value in arguments.items():
        if value < 0:
            raise TypeError(f"{name} must not be negative, but is {value}")


def seconds(name: str, time_ms: int) -> float:
    times(**{name: time_ms})
    # Over 30 years is no limit in practice, and larger waits overflow in `threading`.
    return min(time_ms, 10**12) / 1000


def key_list(keys: list[str] | None) -> list[str]:
    """A copy, since the caller may change its list while an operation runs."""
    exactly(list, keys=keys)
    assert keys is not None
    list_of(str, "keys", keys)
    return keys.copy()


def not_empty(**lists: Sized) -> None:
    for name, values in lists.items():
        if not len(values):
            raise RuntimeError(f"{name} is empty")


def one_each(keys: Sized, name: str, values: Sized) -> None:
    if len(keys) != len(values):
        raise RuntimeError(f"there are {len(keys)} keys, but {len(values)} {name}")


def valid_keys(keys: Sequence[str], *, limit: int = BATCH_KEYS_MAX) -> None:
    not_empty(keys=keys)
    if len(keys) > limit:
        raise RuntimeError(f"{len(keys)} keys are more than the limit of {limit} in one call")
    if not all(map(_KEY.fullmatch, keys)):
        bad = next(key for key in keys if not _KEY.fullmatch(key))
        raise RuntimeError(
            f"key {bad[:64]!r} is invalid: a key is 1 to 1024 ASCII letters, digits and "
            "characters of .-_!@#%^*()+=:;"
        )


def distinct(keys: Sequence[str]) -> None:
    if len(set(keys)) < len(keys):
        ((key, count),) = collections.Counter(keys).most_common(1)
        raise RuntimeError(f"key {key!r} is written {count} times in one call")


def failure(failures: Failures) -> RuntimeError:
    key, reason = next(iter(failures.items()))
    others = f" ({len(failures)} keys failed)" if len(failures) > 1 else ""
    error = RuntimeError(f"key {key!r} failed: {reason}{others}")
    error.__cause__ = reason if isinstance(reason, Exception) else None
    return error


def batch_rule(keys: Sequence[str], failures: Failures) -> list[str]:
    """The failed keys in the caller's order, or an error if no key succeeded."""
    if not failures:
        return []
    asked = dict.fromkeys(keys)
    if len(failures) == len(asked):
        raise failure(failures)
    return [key for key in asked if key in failures]


@contextlib.contextmanager
def runtime_errors() -> Iterator[None]:
    """Turns the library's errors into the one class that callers catch."""
    try:
        yield
    except tw.Error as cause:
        raise RuntimeError(str(cause)) from cause
