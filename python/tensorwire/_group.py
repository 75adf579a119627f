"""The verbs of a group: messages by rank and tag, and collectives."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, TypeAlias

from tensorwire import _abi, _args
from tensorwire._abi import lib
from tensorwire._handle import Handle
from tensorwire._op import Op, Queue
from tensorwire._receipt import Receipt
from tensorwire._wrap import Wrapped

Reduction: TypeAlias = Literal["sum", "product", "min", "max"]
Splits: TypeAlias = Iterable[int] | None

_REDUCTIONS = {
    "sum": _abi.TW_REDUCE_SUM,
    "product": _abi.TW_REDUCE_PRODUCT,
    "min": _abi.TW_REDUCE_MIN,
    "max": _abi.TW_REDUCE_MAX,
}
UINT32_MAX = 2**32 - 1


class GroupVerbs(Handle):
    """The part of `Group` that needs no `Peer`. Joining and leaving are in `_peer`."""

    __slots__ = ("rank", "size")
    rank: int
    size: int

    def send(self, tensor: object, dst: int, *, tag: int = 0, stream: object = None) -> Receipt:
        """Sends to rank `dst`, which may be this one. Messages with one tag arrive in order.

        Up to 16 KiB of host memory usually leave at once; a larger send waits for its `recv`.
        """
        params = self._to(dst, "dst", tag)
        return self._post(lib.tw_group_send_async, [tensor], params, stream, fills=False).result()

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
        params = self._to(dst, "dst", tag)
        return self._post(
            lib.tw_group_send_async, [tensor], params, stream, queue, fills=False, detach=True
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
        start, params = lib.tw_group_broadcast_async, [self._rank(root, "root")]
        return self._post(start, [tensor], params, stream, fills=params != [self.rank]).result()

    def broadcast_async(
        self, tensor: object, root: int, *, stream: object = None, queue: Queue | None = None
    ) -> Op[Receipt]:
        """Starts `broadcast`."""
        start, params = lib.tw_group_broadcast_async, [self._rank(root, "root")]
        fills = params != [self.rank]
        return self._post(start, [tensor], params, stream, queue, fills=fills, detach=True)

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
        params = [_reduction(op)]
        return self._post(
            lib.tw_group_all_reduce_async, [tensor], params, stream, queue, detach=True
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
        params = [_reduction(op)]
        return self._post(lib.tw_group_reduce_scatter_async, [out, tensor], params, stream).result()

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
        start, params = lib.tw_group_reduce_scatter_async, [_reduction(op)]
        return self._post(start, [out, tensor], params, stream, queue, detach=True)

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
        params = [self._splits(out_splits, "out_splits"), self._splits(in_splits, "in_splits")]
        return self._post(lib.tw_group_all_to_all_async, [out, tensor], params, stream).result()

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
        params = [self._splits(out_splits, "out_splits"), self._splits(in_splits, "in_splits")]
        return self._post(
            lib.tw_group_all_to_all_async, [out, tensor], params, stream, queue, detach=True
        )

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
        params: Sequence[object],
        stream: object,
        queue: Queue | None = None,
        *,
        fills: bool = True,
        detach: bool = False,
    ) -> Op[Receipt]:
        """It `fills` the first tensor. An op that is not detached keeps them all alive itself."""
        op: Op[Receipt] = Op(self, frees=detach)
        names = ("out", "tensor")[-len(tensors) :]
        views = Wrapped(
            tensors, names.__getitem__, lasting=detach, ordered=True, stream=stream, written=fills
        )
        return op._start_on(
            views,
            lambda handles: op._start(start, [*handles, *params], queue, detach=detach),
        )


def _reduction(op: str) -> int:
    if not isinstance(op, str):
        raise TypeError(f"op must be a str, not {_args.kind_of(op)}")
    if op not in _REDUCTIONS:
        raise ValueError(f"op must be one of {', '.join(_REDUCTIONS)}, not {op!r}")
    return _REDUCTIONS[op]
