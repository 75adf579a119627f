"""The operators on labels, and how selectors, labels and resources are spelled for the library."""

import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from tensorwire import _args

_KEY = re.compile(r"[A-Za-z0-9_./-]+")


@dataclass(frozen=True, slots=True, init=False, repr=False)
class _Listing:
    values: tuple[str, ...]

    def __init__(self, *values: str) -> None:
        name = type(self).__name__
        if not values:
            raise ValueError(f"{name} needs at least one value")
        for position, value in enumerate(values):
            if not isinstance(value, str):
                raise ValueError(
                    f"the value of {name} at position {position} must be a string, "
                    f"not {_args.kind_of(value)}"
                )
        object.__setattr__(self, "values", values)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.values))})"


class In(_Listing):
    """Matches a node that has the label, with one of these values."""

    __slots__ = ()


class NotIn(_Listing):
    """Matches a node that lacks the label, or has another value than these."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Exists:
    """Matches a node that has the label."""


@dataclass(frozen=True, slots=True)
class DoesNotExist:
    """Matches a node that lacks the label."""


Selector: TypeAlias = Mapping[str, In | NotIn | Exists | DoesNotExist]


def _key(key: object, name: str, noun: str) -> str:
    if not isinstance(key, str):
        raise ValueError(f"{noun}s in {name} must be strings, but {key!r} is {_args.kind_of(key)}")
    if not _KEY.fullmatch(key):
        raise ValueError(
            f"{noun} {key!r} in {name} must consist of ASCII letters, digits and - _ . /"
        )
    return key


def _quoted(value: str) -> str:
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _term(key: str, operator: object, name: str) -> str:
    match operator:
        case In():
            return f"{key} in ({','.join(map(_quoted, operator.values))})"
        case NotIn():
            return f"{key} notin ({','.join(map(_quoted, operator.values))})"
        case Exists():
            return key
        case DoesNotExist():
            return f"!{key}"
    raise ValueError(
        f"the value of {key!r} in {name} must be In(...), NotIn(...), Exists() or "
        f"DoesNotExist(), not {operator!r}"
    )


def selector(terms: Selector | None, name: str) -> bytes | None:
    if terms is None:
        return None
    if not isinstance(terms, Mapping):
        raise ValueError(
            f"{name} must be a mapping of label keys to operators, not {_args.kind_of(terms)}"
        )
    spelled = (_term(_key(key, name, "label key"), terms[key], name) for key in terms)
    return _args.text(",".join(spelled), name)


def _items(given: Mapping[str, object] | None, name: str, noun: str) -> list[tuple[str, object]]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{name} must be a mapping, not {_args.kind_of(given)}")
    return [(_key(key, name, noun), value) for key, value in (given or {}).items()]


def labels(given: Mapping[str, str] | None) -> bytes:
    spelled = []
    for key, value in _items(given, "labels", "label key"):
        if not isinstance(value, str):
            raise TypeError(f"label {key!r} must be a str, not {_args.kind_of(value)}")
        spelled.append(f"{key}={_quoted(value)}")
    return _args.text(",".join(spelled), "labels")


def resources(given: Mapping[str, float] | None) -> bytes:
    spelled = []
    for name, amount in _items(given, "resources", "name"):
        if not isinstance(amount, numbers.Real):
            raise TypeError(f"resource {name!r} must be a number, not {_args.kind_of(amount)}")
        spelled.append(f"{name}={int(amount) if isinstance(amount, int) else float(amount)}")
    return ",".join(spelled).encode()
