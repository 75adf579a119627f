"""Ops and completion queues: waiting, cancelling, and `await`."""

import contextlib
import ctypes
import itertools
import time
from array import array
from collections.abc import Callable, Generator, Iterable
from typing import Any, Generic, TypeVar

from tensorwire import _args, _process, _results
from tensorwire._abi import TW_FOREVER, TW_OK, TW_PENDING, lib, tw_receipt
from tensorwire._errors import Error, batch_error, check, error_of
from tensorwire._handle import Handle
from tensorwire._native import drop_released, native
from tensorwire._wrap import Wrapped
from tensorwire._writes import Destinations

T = TypeVar("T")

# Python runs signal handlers only between calls, so no call into the library waits for longer.
SLICE_NS = 100_000_000
_OPS_PER_POLL = 256


def _in_slices(wait: Callable[[int], int], timeout_ns: int) -> int:
    """Calls `wait` until it gives another status than TW_PENDING, or the time is up."""
    deadline = time.monotonic_ns() + timeout_ns
    while (status := wait(min(timeout_ns, SLICE_NS))) == TW_PENDING:
        timeout_ns = deadline - time.monotonic_ns()
        if timeout_ns <= 0:
            break
    return status


class Op(Handle, Generic[T]):
    """One batch in flight. `keys` are its keys, in order.

    Dropping a running fetch, get, pin or create cancels it and waits. Ops of the other verbs go on.
    """

    __slots__ = (
        "_decode",
        "_destinations",
        "_frees",
        "_issuer",
        "_owners",
        "_partial",
        "_positions",
        "_value",
        "keys",
    )
    _free = native.free_op

    def __init__(
        self,
        issuer: Handle,
        keys: tuple[str, ...] = (),
        decode: Callable[[_results.Ended], T] | None = None,
        *,
        partial: bool = False,
        frees: bool = False,
    ) -> None:
        """Without `decode`, its result is a `Receipt`."""
        self.keys = keys
        # The peer or group whose verb this is. The op keeps it open.
        self._issuer = issuer
        self._decode, self._partial = decode, partial
        # Whether its end lets go of offered memory.
        self._frees = frees
        # What keeps a fetch's destinations alive.
        self._owners: object = None
        self._destinations: Destinations | None = None
        self._positions: dict[str, list[int]] | None = None
        self._value: list[T] = []

    def _start(
        self,
        start: Callable[..., int],
        arguments: Iterable[object],
        queue: "Queue | None",
        *,
        detach: bool = True,
    ) -> "Op[T]":
        """Calls `start` with the issuer's handle, `arguments`, and the place for this op's."""

        def verb(*_: object) -> None:
            _process.prepare()
            check(start(self._issuer._id, *arguments, self._id))
            if detach:
                check(lib.tw_op_detach(self._id))

        return self._begin(queue, verb)

    def _begin(
        self, queue: "Queue | None", verb: Callable[..., object], *arguments: object
    ) -> "Op[T]":
        """Has a verb start this op. It is called as those of `native` are."""
        if queue is not None and not isinstance(queue, Queue):
            raise TypeError(f"queue must come from peer.queue(), not be {_args.kind_of(queue)}")
        try:
            verb(self._issuer, self, self._partial, *arguments)
            if queue is not None:
                queue._watch(self)
        except BaseException:
            # The traceback would keep alive, and running, an op that the caller never got.
            self._abort()
            raise
        return self

    def _start_on(self, views: Wrapped, start: Callable[["array[int]"], object]) -> "Op[T]":
        """`start` calls `_start` with the handles of these views, which last only for that call."""
        try:
            with views:
                self._owners, self._destinations = views.owners, views.destinations
                start(views.handles)
        except BaseException:
            # Ctrl-C may also come while the handles are freed, once the op runs.
            self._abort()
            raise
        return self

    def wait(self, timeout: float | None = None, keys: Iterable[str] | None = None) -> bool:
        """Waits for the op to end. False: it still runs, and nothing is cancelled.

        With `keys` it waits for those only. Their memory is then about to be used, so it raises
        if one of them failed, unless the op has `partial=True`.
        """
        timeout_ns = _args.nanoseconds(timeout, "timeout")
        if keys is not None:
            return self._wait_keys(_args.strings(keys), timeout_ns)
        if (
            _in_slices(lambda slice_ns: lib.tw_op_wait(self._id, slice_ns), timeout_ns)
            == TW_PENDING
        ):
            return False
        self._let_go()
        return True

    def _wait_keys(self, keys: tuple[str, ...], timeout_ns: int) -> bool:
        if self._positions is None:
            positions: dict[str, list[int]] = {}
            for position, key in enumerate(self.keys):
                positions.setdefault(key, []).append(position)
            self._positions = positions
        try:
            chosen = array("Q", [position for key in keys for position in self._positions[key]])
        except KeyError as missing:
            raise ValueError(f"key {missing} is not in this op") from None
        leading = self._id, _args.first(chosen, ctypes.c_size_t), len(chosen)
        status = _in_slices(lambda slice_ns: lib.tw_op_wait_keys(*leading, slice_ns), timeout_ns)
        if status != TW_PENDING and (destinations := self._destinations):
            destinations.mark(chosen)
        if status not in (TW_OK, TW_PENDING):
            failures = self.failures()
            if not self._partial:
                raise batch_error({key: failures[key] for key in keys if key in failures})
        return status != TW_PENDING

    def done(self) -> bool:
        """Whether it has ended, well or badly."""
        if lib.tw_op_wait(self._id, 0) == TW_PENDING:
            return False
        self._let_go()
        return True

    def failures(self) -> dict[str, Error]:
        """The keys that have failed so far, with their errors. It never waits."""
        return _results.failures(self._id, self.keys)

    def cancel(self) -> None:
        """Asks it to end, and does not wait: its memory is in use until it has ended."""
        check(lib.tw_op_cancel(self._id))

    def result(self) -> T:
        """Waits for the end, and gives the verb's result or raises its error.

        It returns or raises only once the op has ended, so Ctrl-C cancels the op.
        """
        if not self._value:
            try:
                native.wait(self._id)
            except BaseException:
                self._abort()
                raise
            self._let_go()
            if self._decode is None:
                self._value.append(native.receipt(self._id, self.keys, self._partial))
            else:
                self._collect(self._decode)
        return self._value[0]

    def _collect(self, decode: Callable[[_results.Ended], T]) -> None:
        try:
            self._value.append(decode(self._ended()))
        except Error:
            # Another thread may have got the result first, and freed the tensors under this one.
            if not self._value:
                lib.tw_op_free_tensors(self._id)
                raise
        # From here on only the result holds pins and slots, however long the op is kept.
        del self._value[1:]
        lib.tw_op_free_tensors(self._id)

    def _ended(self) -> _results.Ended:
        summary = tw_receipt()
        check(lib.tw_op_receipt(self._id, summary))
        failures = self.failures() if summary.failed_count else {}
        if failures and not self._partial:
            raise batch_error(failures)
        if summary.status != TW_OK and not failures:
            raise error_of(summary.status, summary.message)
        return _results.Ended(self._id, self.keys, summary, failures)

    def _abort(self) -> None:
        lib.tw_op_cancel(self._id)
        if lib.tw_op_wait(self._id, TW_FOREVER) != TW_OK and not self._partial:
            # No result will have them, and a traceback may keep this op.
            lib.tw_op_free_tensors(self._id)
        self._let_go()

    def _let_go(self) -> None:
        """Called once the op has ended."""
        if destinations := self._destinations:
            destinations.mark()
            self._destinations = destinations = None
        self._owners = None
        if self._frees:
            self._frees = False
            _process.release_now()
        else:
            drop_released()

    def __await__(self) -> Generator[Any, None, T]:
        """As `result`. Cancelling the task cancels the op, which has ended when that is raised."""
        import asyncio  # Slow to import, and loaded already if anything awaits.

        if not self.done():
            loop, ended = asyncio.get_running_loop(), asyncio.Event()

            def wake() -> None:
                with contextlib.suppress(RuntimeError):  # The loop has been closed.
                    loop.call_soon_threadsafe(ended.set)

            tag = _process.call_later(wake)
            try:
                check(lib.tw_op_notify(self._id, _process.queue(), tag))
                yield from ended.wait().__await__()
            except BaseException:
                _process.forget([tag])
                self._abort()
                raise
        return self.result()

    def __repr__(self) -> str:
        return f"<tensorwire.Op of {len(self.keys)} keys, {'ended' if self.done() else 'running'}>"


class Queue(Handle):
    """Collects ops as they end. Pass it as `queue=`; it keeps each op alive until it is polled."""

    __slots__ = ("_ops", "_tags")
    _free = lib.tw_queue_free

    def __init__(self) -> None:
        self._ops: dict[int, Op[Any]] = {}
        self._tags = itertools.count(1)
        check(lib.tw_queue_new(self._id))

    def _watch(self, op: Op[Any]) -> None:
        tag = next(self._tags)
        self._ops[tag] = op
        check(lib.tw_op_notify(op._id, self._id, tag))

    def fileno(self) -> int:
        """A descriptor for `select` that is readable exactly while ended ops wait."""
        fd = ctypes.c_int()
        check(lib.tw_queue_fd(self._id, fd))
        return fd.value

    def poll(self, timeout: float | None = 0.0) -> list[Op[Any]]:
        """The ops that have ended, oldest first, waiting up to `timeout` for the first."""
        timeout_ns = _args.nanoseconds(timeout, "timeout")
        tags, count = (ctypes.c_uint64 * _OPS_PER_POLL)(), ctypes.c_size_t()

        def take(wait_ns: int) -> int:
            return int(lib.tw_queue_poll(self._id, wait_ns, len(tags), tags, count))

        taken: list[int] = []
        try:
            status = _in_slices(take, timeout_ns)
            while status == TW_OK:
                taken += tags[: count.value]
                status = take(0) if count.value == len(tags) else TW_PENDING
            if status != TW_PENDING:
                check(status)
            for tag in taken:
                self._ops[tag]._let_go()
            return list(map(self._ops.pop, taken))
        except BaseException:
            # Ctrl-C during the wait is raised only once the library has handed over the tags.
            for tag in dict.fromkeys(taken + tags[: count.value]):
                if tag in self._ops:
                    lib.tw_queue_push(self._id, tag)
            raise
