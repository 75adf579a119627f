"""PyTorch's operations, each in terms of a tensorwire group's."""

import atexit
import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

import tensorwire as tw
from tensorwire._group import Reduction
from tensorwire.distributed import _rendezvous
from tensorwire.distributed._work import Work, join_waiters

NAME = "tensorwire"
_EXIT_PATIENCE_S = 5.0

Tensors: TypeAlias = Sequence[Any]
# An op, and what remains to be done after it.
Step: TypeAlias = tuple[tw.Op[tw.Receipt], Callable[[], object] | None]

_REDUCTIONS: dict[str, Reduction] = {
    "SUM": "sum",
    "AVG": "sum",
    "PRODUCT": "product",
    "MIN": "min",
    "MAX": "max",
}
_BOOL_REDUCTIONS: dict[str, Reduction] = {
    **dict.fromkeys(["SUM", "MAX", "BOR"], "max"),
    **dict.fromkeys(["PRODUCT", "MIN", "BAND"], "min"),
}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}

_open: "weakref.WeakSet[Backend]" = weakref.WeakSet()


class Backend(dist.ProcessGroup):  # type: ignore[misc]
    """One process group, and its own backend. `group` is the tensorwire group under it.

    PyTorch 2.13 has no other way to write one in Python. 2.14 has, but then wraps each `Work` in
    one whose `is_completed` is never true.
    """

    group: tw.Group
    supports_coalescing = False
    supports_splitting = False

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._timeout, self._names = timeout, {"name": "", "desc": ""}
        # Every member of a later group is in the default one, so all can use its peer.
        self._is_default = not dist.is_initialized()
        defaults = (backend.group.peer for backend in _open if backend._is_default)
        peer = None if self._is_default else next(defaults, None)
        with contextlib.ExitStack() as owned:
            self.group = _rendezvous.join(store, rank, size, timeout.total_seconds(), peer, owned)
            self._owned = owned.pop_all()
        _open.add(self)

    def shutdown(self) -> None:
        _open.discard(self)
        self._owned.close()

    abort = shutdown

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout

    def send(self, tensors: Tensors, dst: int, tag: int) -> Work:
        return self._work(
            tensors, *((self.group.send_async(t, dst, tag=tag), None) for t in tensors)
        )

    def recv(self, tensors: Tensors, src: int, tag: int) -> Work:
        return self._work(
            tensors, *((self.group.recv_async(t, src, tag=tag), None) for t in tensors)
        )

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        raise NotImplementedError("the tensorwire backend cannot receive from any rank; name `src`")

    def barrier(self, opts: Any = None) -> Work:
        return self._work([], (self.group.barrier_async(), None))

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        ops = [self.group.broadcast_async(tensor, opts.rootRank) for tensor in tensors]
        return self._work(tensors, *((op, None) for op in ops))

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._work(tensors, *(self._reduce(tensor, None, opts) for tensor in tensors))

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        is_root = self.group.rank == opts.rootRank
        return self.allreduce(tensors if is_root else [t.detach().clone() for t in tensors], opts)

    def reduce_scatter(self, outputs: Tensors, lists: Sequence[Tensors], opts: Any = None) -> Work:
        inputs = [torch.stack([part.detach() for part in parts]) for parts in lists]
        return self.reduce_scatter_single_coalesced(outputs, inputs, opts)

    def reduce_scatter_single(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._work(outputs, *(self._reduce(out, tensor, opts) for out, tensor in pairs))

    def allgather(self, lists: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        pairs = zip(lists, inputs, strict=True)
        steps = [self._gather_all(outputs, tensor) for outputs, tensor in pairs]
        return self._work([output for outputs in lists for output in outputs], *steps)

    def allgather_coalesced(
        self, lists: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        return self.allgather(list(zip(*lists, strict=True)), inputs)

    def all_gather_single(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor])

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._work(outputs, *((self.group.all_gather_async(*pair), None) for pair in pairs))

    def gather(self, lists: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        outputs = lists[0] if self.group.rank == opts.rootRank else self._only(None, inputs[0])
        return self._work(outputs, self._exchange(outputs, self._only(opts.rootRank, inputs[0])))

    def gather_single(self, output: Any, tensor: Any, opts: Any) -> Work:
        is_root = self.group.rank == opts.rootRank
        lists = [output.view(self.group.size, tensor.numel()).unbind()] if is_root else []
        return self.gather(lists, [tensor], opts)

    def scatter(self, outputs: Tensors, lists: Sequence[Tensors], opts: Any) -> Work:
        inputs = lists[0] if self.group.rank == opts.rootRank else self._only(None, outputs[0])
        return self._work(outputs, self._exchange(self._only(opts.rootRank, outputs[0]), inputs))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._work(outputs, self._exchange(outputs, inputs))

    def all_to_all_single(
        self,
        output: Any,
        tensor: Any,
        out_splits: Sequence[int],
        in_splits: Sequence[int],
        opts: Any = None,
    ) -> Work:
        op = self.group.all_to_all_async(
            output, tensor, out_splits=out_splits or None, in_splits=in_splits or None
        )
        return self._work([output], (op, None))

    def _get_backend(self, device: object) -> "Backend":
        return self

    def getBackendName(self) -> str:  # noqa: N802
        return NAME

    # A process group keeps these in its backends, of which one written in Python has none.

    def getGroupName(self) -> str:  # noqa: N802
        return self._names["name"]

    def setGroupName(self, name: str) -> None:  # noqa: N802
        self._names["name"] = name

    def getGroupDesc(self) -> str:  # noqa: N802
        return self._names["desc"]

    def setGroupDesc(self, desc: str) -> None:  # noqa: N802
        self._names["desc"] = desc

    def _work(self, outputs: Tensors, *steps: Step) -> Work:
        rest = [finish for _, finish in steps if finish is not None]
        return Work([op for op, _ in steps], rest, outputs, self._timeout)

    def _only(self, rank: int | None, tensor: Any) -> Tensors:
        """A part for each rank, all empty but that of `rank`."""
        nothing = tensor.new_empty(0)
        return [tensor if other == rank else nothing for other in range(self.group.size)]

    def _gather_all(self, outputs: Tensors, tensor: Any) -> Step:
        if any(output.numel() != tensor.numel() for output in outputs):
            return self._exchange(outputs, [tensor] * self.group.size)
        _check_dtypes(*outputs, tensor)
        return self.group.all_gather_async(tw.concat(outputs), tensor.contiguous()), None

    def _exchange(self, outputs: Tensors, inputs: Tensors) -> Step:
        """Sends `inputs[r]` to rank r, and fills `outputs[r]` from it."""
        _check_dtypes(*outputs, *inputs)
        # A copy, because the lists may name a tensor twice, or share one.
        sent = torch.cat([tensor.detach().reshape(-1) for tensor in inputs])
        op = self.group.all_to_all_async(
            tw.concat(outputs),
            tw.raw(sent),
            out_splits=[tensor.nbytes for tensor in outputs],
            in_splits=[tensor.nbytes for tensor in inputs],
        )
        return op, None

    def _reduce(self, out: Any, parts: Any, opts: Any) -> Step:
        """Reduces `out` in place, or each rank's share of `parts` into it."""
        name = "SUM" if opts is None else opts.reduceOp.op.name
        reductions, out = _REDUCTIONS, out.detach()
        if out.dtype == torch.bool:
            reductions, out = _BOOL_REDUCTIONS, out.view(torch.uint8)
            parts = None if parts is None else parts.view(torch.uint8)
        if name in _BITWISE and name not in reductions and not out.is_floating_point():
            return self._fold(out, parts, _BITWISE[name])
        if name not in reductions or (name == "AVG" and not out.is_floating_point()):
            raise ValueError(f"the tensorwire backend has no ReduceOp.{name} for {out.dtype}")
        if parts is None:
            op = self.group.all_reduce_async(out, op=reductions[name])
        else:
            op = self.group.reduce_scatter_async(out, parts, op=reductions[name])
        return op, functools.partial(out.div_, self.group.size) if name == "AVG" else None

    def _fold(self, out: Any, parts: Any, combine: Callable[[Any, Any], Any]) -> Step:
        """For the reductions that groups do not have."""
        shares = out.new_empty((self.group.size, *out.shape))
        if parts is None:
            op = self.group.all_gather_async(shares, out)
        else:
            op = self.group.all_to_all_async(shares, parts.reshape(shares.shape))
        return op, lambda: out.copy_(functools.reduce(combine, shares))


def _check_dtypes(*tensors: Any) -> None:
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise TypeError("the tensors of a collective must have one dtype")


@atexit.register
def _at_exit() -> None:
    for backend in sorted(_open, key=lambda backend: backend._is_default):
        backend.shutdown()
    join_waiters(_EXIT_PATIENCE_S)
