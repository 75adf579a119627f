"""Memory inside the store: the slots of `Peer.create` and the values of `Peer.pin`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, TypeAlias

from tensorwire import _abi, _args, _results, _selectors
from tensorwire._abi import tw_put_options
from tensorwire._errors import Error
from tensorwire._handle import Handle
from tensorwire._native import native
from tensorwire._op import Op, Queue
from tensorwire._receipt import Receipt
from tensorwire._selectors import Selector
from tensorwire._tensor import Tensor
from tensorwire._view import raw

IfExists: TypeAlias = Literal["replace", "keep", "error"]

_IF_EXISTS = {
    "replace": _abi.TW_IF_EXISTS_REPLACE,
    "keep": _abi.TW_IF_EXISTS_KEEP,
    "error": _abi.TW_IF_EXISTS_ERROR,
}


def put_params(
    version: int,
    meta: bytes,
    if_exists: IfExists,
    evictable: bool,
    ttl: float | None,
    wait: float | None,
    require: Selector | None,
    prefer: Selector | None,
    copies: int,
) -> tuple[int, int, tw_put_options]:
    if not isinstance(if_exists, str) or if_exists not in _IF_EXISTS:
        raise ValueError(f"if_exists must be 'replace', 'keep' or 'error', not {if_exists!r}")
    meta = _args.meta(meta)
    options = tw_put_options(
        if_exists=_IF_EXISTS[if_exists],
        evictable=bool(evictable),
        ttl_ns=_args.option_nanoseconds(ttl, "ttl"),
        meta=meta,
        meta_len_bytes=len(meta),
        copies=_args.integer(copies, "copies", 1),
    )
    if require is not None or prefer is not None:
        options.require = _selectors.selector(require, "require")
        options.prefer = _selectors.selector(prefer, "prefer")
    return _args.integer(version, "version"), _args.nanoseconds(wait, "wait"), options


class _Held(Mapping[str, Tensor]):
    __slots__ = ("__weakref__", "_tensors")

    def __init__(self, ended: _results.Ended) -> None:
        self._tensors = _results.tensors(ended)

    @property
    def failures(self) -> dict[str, Error]:
        """The error of each key that failed; empty unless the call had `partial=True`."""
        return self._tensors.failures

    def __getitem__(self, key: str) -> Tensor:
        return self._tensors[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<tensorwire.{type(self).__name__} of {len(self)} keys>"


class Pins(_Held):
    """The result of `Peer.pin`: a mapping of the keys that succeeded to their values.

    Leaving a `with` block releases them, and so does dropping the mapping.
    """

    __slots__ = ()

    @property
    def receipt(self) -> Receipt:
        """The versions that were pinned."""
        return self._tensors.receipt

    def release(self) -> None:
        """Empties the mapping. A tensor, array or memoryview that lives on keeps its own pin."""
        self._tensors.clear()

    def __enter__(self) -> Pins:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Slots(_Held):
    """The result of `Peer.create`: a mapping of uncommitted keys to flat uint8 tensors to fill.

    Leaving a `with` block aborts them, and so does dropping the mapping.
    """

    __slots__ = ("_peer", "_wait")

    def __init__(self, ended: _results.Ended, peer: Handle, wait: float | None) -> None:
        super().__init__(ended)
        self._peer, self._wait = peer, wait

    def commit(
        self,
        keys: Iterable[str] | None = None,
        *,
        version: int = 0,
        meta: bytes = b"",
        if_exists: IfExists = "replace",
        evictable: bool = False,
        ttl: float | None = None,
        require: Selector | None = None,
        prefer: Selector | None = None,
        copies: int = 1,
        partial: bool = False,
    ) -> Receipt:
        """Stores the slots of `keys`, or all, as raw values. The options are those of `Peer.put`.

        The keys leave the mapping, whether they succeed or not. A tensor, array or memoryview of a
        slot that lives on keeps the value pinned, and a later write to it is not stored.
        """
        return self.commit_async(
            keys,
            version=version,
            meta=meta,
            if_exists=if_exists,
            evictable=evictable,
            ttl=ttl,
            require=require,
            prefer=prefer,
            copies=copies,
            partial=partial,
        ).result()

    def commit_async(
        self,
        keys: Iterable[str] | None = None,
        *,
        version: int = 0,
        meta: bytes = b"",
        if_exists: IfExists = "replace",
        evictable: bool = False,
        ttl: float | None = None,
        require: Selector | None = None,
        prefer: Selector | None = None,
        copies: int = 1,
        partial: bool = False,
        queue: Queue | None = None,
    ) -> Op[Receipt]:
        """Starts `commit`."""
        params = put_params(
            version, meta, if_exists, evictable, ttl, self._wait, require, prefer, copies
        )
        chosen = tuple(dict.fromkeys(self._tensors if keys is None else _args.strings(keys)))
        for key in chosen:
            if key not in self._tensors:
                raise ValueError(f"key {key!r} has no uncommitted slot here")
        op: Op[Receipt] = Op(self._peer, partial=partial)
        views = {key: raw(self._tensors[key]) for key in chosen}
        try:
            op._begin(queue, native.commit, views, params)
        finally:
            views.clear()  # A traceback must not keep the slots.
        for key in chosen:
            self._tensors.pop(key, None)
        return op

    def abort(self) -> None:
        """Empties the mapping. Each slot goes back once no tensor, array or memoryview uses it."""
        self._tensors.clear()

    def __enter__(self) -> Slots:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()
