"""Futures, and the library's ops behind them."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorwire as tw
from tensorwire.compat.yuanrong import _checks

PER_KEY_TIMEOUT_MS_MAX = 1_800_000


class FutureTimeoutException(TimeoutError, RuntimeError):
    """`Future.get` has waited long enough. The operation goes on."""


class Future:
    """The outcome of a batch, or of one key. The operation goes on if the future is dropped."""

    def __init__(
        self,
        wait: Callable[[float], bool],
        result: Callable[[], list[str]],
        *,
        per_key: bool = False,
    ) -> None:
        self._wait, self._result, self._per_key = wait, result, per_key

    def get(self, timeout_ms: int = 60000) -> list[str]:
        """The failed keys, or `RuntimeError` if the operation failed.

        `FutureTimeoutException` cancels nothing, so `get` may be called again; `get(0)` polls.
        """
        timeout = _checks.seconds("timeout_ms", timeout_ms)
        if self._per_key and timeout_ms > PER_KEY_TIMEOUT_MS_MAX:
            raise RuntimeError(f"timeout_ms is {timeout_ms}; the limit is {PER_KEY_TIMEOUT_MS_MAX}")
        with _checks.runtime_errors():
            if not self._wait(timeout):
                raise FutureTimeoutException(f"the operation still runs after {timeout_ms} ms")
            return self._result()


class Pending:
    """Running ops, and how to make the call's result once all have ended."""

    def __init__(self, ops: Sequence[tw.Op[Any]], conclude: Callable[[], list[str]]) -> None:
        self._ops, self._conclude = ops, conclude

    def wait(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        return all(op.wait(max(0.0, deadline - time.monotonic())) for op in self._ops)

    def result(self) -> list[str]:
        with ending_on_error(self._ops):
            for op in self._ops:
                op.wait()
        return self._conclude()


def deferred(start: Callable[[], Pending]) -> Future:
    """Starts an operation now, and leaves its `RuntimeError` for `get`."""
    try:
        with _checks.runtime_errors():
            pending = start()
    except RuntimeError as cause:
        message = str(cause)

        def fail() -> list[str]:
            raise RuntimeError(message)

        pending = Pending([], fail)
    return Future(pending.wait, pending.result)


@contextlib.contextmanager
def ending_on_error(ops: Sequence[tw.Op[Any]]) -> Iterator[None]:
    """No op uses the caller's memory once an exception, such as Ctrl-C, has left the block."""
    try:
        yield
    except BaseException:
        end(ops)
        raise


def end(ops: Sequence[tw.Op[Any]]) -> None:
    for op in ops:
        op.cancel()
    for op in ops:
        op.wait()
