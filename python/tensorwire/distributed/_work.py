"""A running operation, as PyTorch waits for it."""

import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import tensorwire as tw

_WAITER = "tensorwire-future"


class Work(dist.Work):  # type: ignore[misc]
    """Ops that fill `outputs`. `rest` is what remains to be done once all have succeeded."""

    def __init__(
        self,
        ops: Sequence[tw.Op[tw.Receipt]],
        rest: list[Callable[[], object]],
        outputs: Sequence[Any],
        timeout: timedelta,
    ) -> None:
        super().__init__()
        self._ops, self._outputs, self._timeout = ops, list(outputs), timeout
        self._rest = rest
        self._future: Any = None
        self._lock = threading.Lock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Returns only with the outputs complete. A wait that runs out cancels the operation."""
        seconds = (timeout or self._timeout).total_seconds()
        deadline = time.monotonic() + seconds
        try:
            for op in self._ops:
                if not op.wait(max(deadline - time.monotonic(), 0)):
                    raise tw.Timeout(f"the operation did not end within {seconds:g} s")
                op.result()
        except BaseException as error:
            self._abandon()
            if isinstance(error, tw.Error):
                message = f"tensorwire: {type(error).__name__}: {error}"
                raise dist.DistBackendError(message) from error
            raise
        with self._lock:
            while self._rest:
                self._rest[-1]()
                self._rest.pop()
        return True

    def _abandon(self) -> None:
        for op in self._ops:
            op.cancel()
        for op in self._ops:
            op.wait()

    def is_completed(self) -> bool:
        """Raises if it has failed: a caller that only polls would go on with the outputs."""
        return all(op.done() for op in self._ops) and self.wait()

    def result(self) -> list[Any]:
        self.wait()
        return self._outputs

    def get_future(self) -> Any:
        with self._lock:
            if self._future is None:
                self._future = self._start_future()
            return self._future

    def _start_future(self) -> Any:
        # C++ takes an exception that Python has set for a value, but not one from a callback.
        ended = torch.futures.Future()
        future = ended.then(lambda ended: ended.wait())

        def complete() -> None:
            try:
                outputs = self.result()
            except Exception as error:
                ended.set_exception(error)
            else:
                ended.set_result(outputs)

        # Each has its own thread, because a callback may wait for a later operation's future.
        threading.Thread(target=complete, name=_WAITER, daemon=True).start()
        return future


def join_waiters(patience: float) -> None:
    """A thread that is inside PyTorch while the interpreter ends would abort the process."""
    deadline = time.monotonic() + patience
    for thread in threading.enumerate():
        if thread.name == _WAITER:
            thread.join(max(deadline - time.monotonic(), 0))
