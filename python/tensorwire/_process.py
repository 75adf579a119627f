"""What the package keeps once a process: held memory, one thread, and the hooks for fork and exit.

The library never calls back. It reports released memory and ended ops as tags in a queue, which
the thread drains, along with the log. The thread sleeps in `poll` while there is nothing to do.
"""

import atexit
import ctypes
import itertools
import os
import select
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

from tensorwire import _logs
from tensorwire._abi import TW_OK, lib
from tensorwire._errors import check

_TAGS_PER_POLL = 1024
# How long a caller waits for the thread, which runs finalizers and log handlers that may block.
_PATIENCE_S = 0.5


class _Closable(Protocol):
    def close(self) -> None: ...


# By tag: the objects whose memory the library may still use, and what to call when an op ends.
_held: dict[int, object] = {}
_callbacks: dict[int, Callable[[], object]] = {}
_tag_blocks = itertools.count(1)
# The interpreter's teardown must not free memory that a peer made after `_at_exit` still offers.
ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))(_held)


class _Process:
    def __init__(self) -> None:
        self.queue = ctypes.c_uint64()
        self.peers: weakref.WeakSet[_Closable] = weakref.WeakSet()
        self.nodes: weakref.WeakSet[_Closable] = weakref.WeakSet()
        self.log_level = -1
        self.thread: threading.Thread | None = None
        self.exiting = False
        # Both are re-entrant because finalizers and signal handlers may use the package.
        self.lock = threading.RLock()
        self.draining = threading.RLock()

    def start(self) -> None:
        with self.lock:
            if self.thread is not None or self.exiting:
                return
            if not self.queue:
                check(lib.tw_queue_new(self.queue))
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
                    self.drain() if fd == queue_fd else _logs.forward()
                except Exception:  # A broken log filter must not stop memory from being released.
                    sys.excepthook(*sys.exc_info())

    def drain(self) -> None:
        # The lock makes "the queue is empty" mean "its objects are released".
        if not self.queue or not self.draining.acquire(timeout=_PATIENCE_S):
            return
        try:
            tags, count = (ctypes.c_uint64 * _TAGS_PER_POLL)(), ctypes.c_size_t()
            while lib.tw_queue_poll(self.queue, 0, len(tags), tags, count) == TW_OK:
                for tag in tags[: count.value]:
                    _held.pop(tag, None)
                    if callback := _callbacks.pop(tag, None):
                        callback()
        finally:
            self.draining.release()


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


def _new_tags(count: int) -> range:
    start = next(_tag_blocks) << 24
    return range(start, start + count)


def hold(owners: Sequence[object]) -> range:
    """Keeps each owner alive until its tag arrives in `queue`. At most 2**24 in a call."""
    tags = _new_tags(len(owners))
    _held.update(zip(tags, owners, strict=True))
    return tags


def call_later(callback: Callable[[], object]) -> int:
    """Calls it, on any thread, when the returned tag arrives in `queue`."""
    (tag,) = _new_tags(1)
    _callbacks[tag] = callback
    return tag


def forget(tags: Sequence[int]) -> None:
    """Undoes `hold` or `call_later`."""
    for tag in tags:
        _held.pop(tag, None)
        _callbacks.pop(tag, None)


def release_now() -> None:
    """Drops what the library has let go of, without waiting for the thread to get to it."""
    if _held:
        _process.drain()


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
