"""Groups: ranks that exchange tensors by rank and tag, and run collectives."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias

from tensorwire import _abi, _args, _process, _results
from tensorwire._abi import lib
from tensorwire._errors import check
from tensorwire._handle import Handle
from tensorwire._op import Op, Queue
from tensorwire._results import Receipt
from tensorwire._wrap import Wrapped

if TYPE_CHECKING:
    from tensorwire._peer import Peer

Reduction: TypeAlias = Literal["sum", "product", "min", "max"]
Splits: TypeAlias = Iterable[int] | None

_REDUCTIONS = {
    "sum": _abi.TW_REDUCE_SUM,
    "product": _abi.TW_REDUCE_PRODUCT,
    "min": _abi.TW_REDUCE_MIN,
    "max": _abi.TW_REDUCE_MAX,
}
UINT32_MAX = 2**32 - 1


class Group(Handle):
    """Ranks 0 to `size - 1`, from `init` or `Peer.group`. Thread-safe; dropping it closes it.

    The two sides of an exchange must agree on the dtype and the number of elements, but not on the
    shape. All ranks post collectives in one order. Ranks that disagree all get `Mismatch`, and may
    go on. A collective that is cancelled or loses a rank fails on every rank, as do all later ones.

    Device memory is used after the work on `stream`, by default the framework's current one.
    Dropping the op of a `recv_async` cancels it. Those of the other verbs go on.
    """

    __slots__ = ("_owns_peer", "name", "peer", "rank", "size")
    _free = lib.tw_group_free
    _owns_peer: bool
    name: str
    peer: Peer
    rank: int
    size: int

    def __init__(self) -> None:
        raise TypeError("groups come from tw.init or peer.group")

    def send(self, tensor: object, dst: int, *, tag: int = 0, stream: object = None) -> Receipt:
        """Sends to rank `dst`, which may be this one. Messages with one tag arrive in order.

        Up to 16 KiB of host memory usually leave at once; a larger send waits for its `recv`.
        """
        terms = self._to(dst, "dst", tag)
        return self._post(lib.tw_group_send_async, [tensor], terms, stream, fills=False).result()

    def send_async(
        self,
        tensor: object,
        dst: int,
        *,
        tag: int = 0,
        stream: object = None,
        queue: Queue | None = None,
    ) -> Op[Receipt]:
        """Starts `send`. Leave the tensor unchanged until the op has ended."""
        terms = self._to(dst, "dst", tag)
        return self._post(
            lib.tw_group_send_async, [tensor], terms, stream, queue, fills=False, detach=True
        )

    def recv(self, tensor: object, src: int, *, tag: int = 0, stream: object = None) -> Receipt:
        """Fills the tensor with the next message from rank `src` with this tag."""
        return self.recv_async(tensor, src, tag=tag, stream=stream).result()

    def recv_async(
        self,
        tensor: object,
        src: int,
        *,
        tag: int = 0,
        stream: object = None,
        queue: Queue | None = None,
    ) -> Op[Receipt]:
        """Starts `recv`. Keep the op, or give it a queue: dropping it cancels it."""
        return self._post(
            lib.tw_group_recv_async, [tensor], self._to(src, "src", tag), stream, queue
        )

    def barrier(self) -> Receipt:
        """Waits until every rank has called it."""
        return self.barrier_async().result()

    def barrier_async(self, *, queue: Queue | None = None) -> Op[Receipt]:
        """Starts `barrier`."""
        return self._post(lib.tw_group_barrier_async, [], [], None, queue, detach=True)

    def broadcast(self, tensor: object, root: int, *, stream: object = None) -> Receipt:
        """Copies the tensor of rank `root` into those of all others."""
        start, terms = lib.tw_group_broadcast_async, [self._rank(root, "root")]
        return self._post(start, [tensor], terms, stream, fills=terms != [self.rank]).result()

    def broadcast_async(
        self, tensor: object, root: int, *, stream: object = None, queue: Queue | None = None
    ) -> Op[Receipt]:
        """Starts `broadcast`."""
        start, terms = lib.tw_group_broadcast_async, [self._rank(root, "root")]
        fills = terms != [self.rank]
        return self._post(start, [tensor], terms, stream, queue, fills=fills, detach=True)

    def all_reduce(
        self, tensor: object, *, op: Reduction = "sum", stream: object = None
    ) -> Receipt:
        """Replaces each element by its sum, product, min or max over all ranks.

        It takes integers, float16, bfloat16, float32 and float64. Every rank gets the same bits,
        in every run.
        """
        return self._post(
            lib.tw_group_all_reduce_async, [tensor], [_reduction(op)], stream
        ).result()

    def all_reduce_async(
        self,
        tensor: object,
        *,
        op: Reduction = "sum",
        stream: object = None,
        queue: Queue | None = None,
    ) -> Op[Receipt]:
        """Starts `all_reduce`."""
        terms = [_reduction(op)]
        return self._post(
            lib.tw_group_all_reduce_async, [tensor], terms, stream, queue, detach=True
        )

    def all_gather(self, out: object, tensor: object, *, stream: object = None) -> Receipt:
        """Fills `out` with the tensor of rank 0, of rank 1, and so on."""
        return self._post(lib.tw_group_all_gather_async, [out, tensor], [], stream).result()

    def all_gather_async(
        self, out: object, tensor: object, *, stream: object = None, queue: Queue | None = None
    ) -> Op[Receipt]:
        """Starts `all_gather`."""
        return self._post(
            lib.tw_group_all_gather_async, [out, tensor], [], stream, queue, detach=True
        )

    def reduce_scatter(
        self, out: object, tensor: object, *, op: Reduction = "sum", stream: object = None
    ) -> Receipt:
        """Reduces the tensor over all ranks, and gives rank r the r-th equal part."""
        terms = [_reduction(op)]
        return self._post(lib.tw_group_reduce_scatter_async, [out, tensor], terms, stream).result()

    def reduce_scatter_async(
        self,
        out: object,
        tensor: object,
        *,
        op: Reduction = "sum",
        stream: object = None,
        queue: Queue | None = None,
    ) -> Op[Receipt]:
        """Starts `reduce_scatter`."""
        start, terms = lib.tw_group_reduce_scatter_async, [_reduction(op)]
        return self._post(start, [out, tensor], terms, stream, queue, detach=True)

    def all_to_all(
        self,
        out: object,
        tensor: object,
        *,
        out_splits: Splits = None,
        in_splits: Splits = None,
        stream: object = None,
    ) -> Receipt:
        """Sends part r of the tensor to rank r, and fills part r of `out` from rank r.

        Splits have an entry for each rank, and count entries of dimension 0. None is equal parts.
        """
        terms = [self._splits(out_splits, "out_splits"), self._splits(in_splits, "in_splits")]
        return self._post(lib.tw_group_all_to_all_async, [out, tensor], terms, stream).result()

    def all_to_all_async(
        self,
        out: object,
        tensor: object,
        *,
        out_splits: Splits = None,
        in_splits: Splits = None,
        stream: object = None,
        queue: Queue | None = None,
    ) -> Op[Receipt]:
        """Starts `all_to_all`."""
        terms = [self._splits(out_splits, "out_splits"), self._splits(in_splits, "in_splits")]
        return self._post(
            lib.tw_group_all_to_all_async, [out, tensor], terms, stream, queue, detach=True
        )

    def close(self) -> None:
        """Leaves the group, ends its running ops with `Closed`, and closes a peer of `init`.

        Closing again, or in a forked child, does nothing.
        """
        _process.interruptibly(lambda: lib.tw_group_close(self._id))
        if self._owns_peer:
            self.peer.close()
        _process.release_now()

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorwire.Group {self.name!r}, rank {self.rank} of {self.size}>"

    def _rank(self, rank: int, name: str) -> int:
        return _args.integer(rank, name, high=self.size - 1)

    def _to(self, rank: int, name: str, tag: int) -> tuple[int, int]:
        return self._rank(rank, name), _args.integer(tag, "tag", high=UINT32_MAX)

    def _splits(self, splits: Splits, name: str) -> object:
        if splits is None:
            return None
        counts = _args.naturals(splits, name)
        if len(counts) != self.size:
            raise ValueError(f"{name} has {len(counts)} entries for {self.size} ranks")
        return _args.first(counts)

    def _post(
        self,
        start: Callable[..., int],
        tensors: Sequence[object],
        terms: Sequence[object],
        stream: object,
        queue: Queue | None = None,
        *,
        fills: bool = True,
        detach: bool = False,
    ) -> Op[Receipt]:
        """It `fills` the first tensor. An op that is not detached keeps them all alive itself."""
        op = Op(self, (), _results.receipt, frees=detach)
        names = ("out", "tensor")[-len(tensors) :]
        views = Wrapped(
            tensors, names.__getitem__, lasting=detach, ordered=True, stream=stream, written=fills
        )
        return op._start_on(
            views,
            lambda handles: op._start(start, [self._id, *handles, *terms], queue, detach=detach),
        )

    def _joining(self, peer: Peer, *, owns_peer: bool) -> Op[Group]:
        """The op for the call that makes this group's handle."""
        self.peer, self._owns_peer = peer, owns_peer

        def joined(_: _results.Ended) -> Group:
            name, rank, size = ctypes.c_char_p(), ctypes.c_uint32(), ctypes.c_uint32()
            check(lib.tw_group_name(self._id, name))
            check(lib.tw_group_rank(self._id, rank))
            check(lib.tw_group_size(self._id, size))
            self.name, self.rank, self.size = (name.value or b"").decode(), rank.value, size.value
            return self

        return Op(peer, (), joined)


def _reduction(op: str) -> int:
    if not isinstance(op, str):
        raise TypeError(f"op must be a str, not {_args.kind_of(op)}")
    if op not in _REDUCTIONS:
        raise ValueError(f"op must be one of {', '.join(_REDUCTIONS)}, not {op!r}")
    return _REDUCTIONS[op]
