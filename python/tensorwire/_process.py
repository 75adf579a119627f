"""What the package keeps once a process: held memory, one thread, and the hooks for fork and exit.

The library's threads never call back. They report released memory and ended ops as tags in a
queue, which the thread drains, along with the log. It sleeps in `poll` while it has nothing to do.
"""

import atexit
import ctypes
import itertools
import os
import select
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

from tensorwire import _logs
from tensorwire._abi import lib, poll_now
from tensorwire._errors import check
from tensorwire._native import drop_released, native

_TAGS_PER_POLL = 1024
# How long a caller waits for the thread, which runs finalizers and log handlers that may block.
_PATIENCE_S = 0.5
_NAP_S = 20e-6


class _Closable(Protocol):
    def close(self) -> None: ...


# By tag: the objects whose memory the library may still use, and what to call when an op ends.
_held: dict[int, object] = {}
_callbacks: dict[int, Callable[[], object]] = {}
_tag_blocks = itertools.count(1)
# The interpreter's teardown must not free memory that a peer made after `_at_exit` still offers.
ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))(_held)


class _Taken:
    """The tags of one poll."""

    __slots__ = ("count", "tags", "thread")

    def __init__(self) -> None:
        self.tags, self.count = (ctypes.c_uint64 * _TAGS_PER_POLL)(), ctypes.c_size_t()
        self.thread = threading.get_ident()


class _Process:
    def __init__(self) -> None:
        self.queue = ctypes.c_uint64()
        self.peers: weakref.WeakSet[_Closable] = weakref.WeakSet()
        self.nodes: weakref.WeakSet[_Closable] = weakref.WeakSet()
        self.log_level = -1
        self.thread: threading.Thread | None = None
        self.exiting = False
        # Re-entrant because finalizers and signal handlers may use the package.
        self.lock = threading.RLock()
        # The polls whose tags have not all been acted on.
        self.taken: set[_Taken] = set()

    def start(self) -> None:
        with self.lock:
            if self.thread is not None or self.exiting:
                return
            if not self.queue:
                check(lib.tw_queue_new(self.queue))
                native.set_queue(self.queue)
            queue_fd = ctypes.c_int()
            check(lib.tw_queue_fd(self.queue, queue_fd))
            log_fd = _logs.collect(_logs.logger.getEffectiveLevel())
            thread = threading.Thread(
                target=self.serve, args=(queue_fd.value, log_fd), name="tensorwire", daemon=True
            )
            thread.start()
            self.thread = thread

    def serve(self, queue_fd: int, log_fd: int) -> None:
        poller = select.poll()
        poller.register(queue_fd, select.POLLIN)
        poller.register(log_fd, select.POLLIN)
        while not self.exiting:
            for fd, events in poller.poll():
                if events & select.POLLNVAL:
                    return  # The program closed every descriptor.
                try:
                    self.drain_all() if fd == queue_fd else _logs.forward()
                except Exception:  # A broken log filter must not stop memory from being released.
                    sys.excepthook(*sys.exc_info())

    def drain(self) -> None:
        """Acts on the tags in the queue. Ctrl-C may end it anywhere, and loses nothing.

        It takes no lock, and the library writes the tags straight into `taken`. They stay there
        until all have been acted on, which does no harm if it happens twice.
        """
        is_full = bool(self.queue)
        try:
            while is_full:
                self.taken.add(taken := _Taken())
                poll_now(self.queue, 0, _TAGS_PER_POLL, taken.tags, taken.count)
                is_full = taken.count.value == _TAGS_PER_POLL
                self.act_on(taken)
        except BaseException:
            lib.tw_queue_push(self.queue, 0)  # It wakes the thread, which Ctrl-C never reaches.
            raise

    def drain_all(self) -> None:
        """Also finishes the drains that were interrupted."""
        self.drain()
        for taken in self.taken.copy():
            if taken.count.value:
                self.act_on(taken)

    def act_on(self, taken: _Taken) -> None:
        # One tag stands for all that the library itself has held, and no other comes until this.
        drop_released()
        for tag in taken.tags[: taken.count.value]:
            _held.pop(tag, None)
            if callback := _callbacks.get(tag):
                callback()
                _callbacks.pop(tag, None)
        self.taken.discard(taken)

    def wait_for_others(self) -> None:
        """Waits for other threads' drains, so that an empty queue means released objects."""
        if self.taken:
            thread, deadline = threading.get_ident(), time.monotonic() + _PATIENCE_S
            others = [t for t in self.taken.copy() if t.count.value and t.thread != thread]
            while not self.taken.isdisjoint(others) and time.monotonic() < deadline:
                time.sleep(_NAP_S)


_process = _Process()


def prepare() -> None:
    """Starts the thread if need be, and follows the logger's level."""
    if _process.thread is None:
        _process.start()
    level = _logs.logger.getEffectiveLevel()
    if level != _process.log_level:
        _logs.collect(level)
        _process.log_level = level


def queue() -> int:
    """The queue for the tags of `hold` and `call_later`."""
    if _process.thread is None:
        _process.start()
    return _process.queue.value


def new_tags(count: int) -> range:
    """Gives `count` unused release tags, at most 2**24."""
    start = next(_tag_blocks) << 24
    return range(start, start + count)


def hold(tags: Sequence[int], owners: Sequence[object]) -> None:
    """Keeps each owner alive until its tag arrives in `queue`."""
    _held.update(zip(tags, owners, strict=True))


def call_later(callback: Callable[[], object]) -> int:
    """Calls it, on any thread and at least once, when the returned tag arrives in `queue`."""
    (tag,) = new_tags(1)
    _callbacks[tag] = callback
    return tag


def forget(tags: Sequence[int]) -> None:
    """Undoes `hold` or `call_later`."""
    for tag in tags:
        _held.pop(tag, None)
        _callbacks.pop(tag, None)


def release_now() -> None:
    """Drops what the library has let go of, without waiting for the thread to get to it."""
    if native.has_tags() and _held:
        _process.drain()
    _process.wait_for_others()


def close_at_exit(closable: _Closable, *, is_node: bool) -> None:
    with _process.lock:
        (_process.nodes if is_node else _process.peers).add(closable)


def interruptibly(call: Callable[[], object]) -> None:
    """Makes a blocking call that cannot be cancelled, so that Ctrl-C still ends the wait for it.

    The call then finishes on its own thread, and whatever only it refers to is collected.
    """
    if threading.current_thread() is not threading.main_thread() or _process.exiting:
        call()
        return
    errors: list[Exception] = []

    def run() -> None:
        try:
            call()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="tensorwire-call", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # No thread can start in an exit handler.
        call()
        return
    # A signal that another thread takes does not interrupt this one's wait.
    while thread.is_alive():
        thread.join(0.1)
    if errors:
        raise errors.pop()


def _at_exit() -> None:
    """Stops all use of Python's memory before the interpreter frees it."""
    with _process.lock:
        _process.exiting = True
        still_open = [*_process.peers, *_process.nodes]
    for closable in still_open:
        closable.close()
    if _process.thread is not None:
        lib.tw_queue_push(_process.queue, 0)
        _process.thread.join(_PATIENCE_S)
        _logs.forward()


def _in_forked_child() -> None:
    # What the parent held stays held: dropping it would run the parent's finalizers here.
    global _process
    _process = _Process()


atexit.register(_at_exit)
os.register_at_fork(after_in_child=_in_forked_child)
