"""One library's Python processes, which stay up between turns and sleep meanwhile.

Each runs a `sides.side.Side`, whose methods the driver calls over a socket.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from multiprocessing import connection
from typing import Any, TypeVar

from bench.sweep.contest import Times
from bench.sweep.setup import reap
from bench.sweep.shapes import Shape
from bench.sweep.sides.side import Order
from bench.worker import EXIT_UNAVAILABLE, TIMEOUT_S, UnavailableError, WorkerError
from bench.workers.servers import END_WITH_PARENT

LOG_TAIL_BYTES = 3000
C = TypeVar("C", bound="Crew")


class Crew:
    def __init__(
        self,
        module: str,
        roles: Sequence[str],
        variables: Mapping[str, str],
        settings: Mapping[str, object],
    ) -> None:
        self.module, self.roles = module, roles
        self.environment, self.settings = {**os.environ, **variables}, settings
        self.processes: dict[connection.Connection, subprocess.Popen[str]] = {}
        self.turn_count = 0

    def __enter__(self: C) -> C:
        self.log = tempfile.TemporaryFile()
        try:
            for role in self.roles:
                self._start(role)
            self._all("meet", dict(zip(self.roles, self._all("card"), strict=True)))
        except BaseException:
            self._kill()
            raise
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            if error_type is None:
                self._all("close")
                for link, process in self.processes.items():
                    link.close()
                    reap(process)
                    if process.returncode:
                        raise self._failure(process)
        finally:
            self._kill()

    def turn(self, steps: Sequence[str], shape: Shape, variant: str, *counts: int) -> Times:
        """All sides take each step at once. `counts` are the warm-ups and the timed calls."""
        self.turn_count += 1
        self._all("begin", Order(self.turn_count, shape, variant, *counts))
        times: dict[str, float] = {}
        for step in steps:
            for answer in self._all(step):
                times |= answer or {}
        return times

    def _start(self, role: str) -> None:
        ours, theirs = connection.Pipe()
        with theirs:
            module = f"bench.sweep.sides.{self.module}"
            self.processes[ours] = subprocess.Popen(
                [*END_WITH_PARENT, sys.executable, "-m", module, role, str(theirs.fileno())],
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                text=True,
            )
        ours.send(self.settings)

    def _all(self, method: str, *arguments: object) -> list[Any]:
        answers: dict[object, Any] = {}
        try:
            for link in self.processes:
                link.send((method, arguments))
            while waiting := [link for link in self.processes if link not in answers]:
                if not (ready := connection.wait(waiting, TIMEOUT_S)):
                    raise WorkerError(f"{self.module} hung in {method}: {self._log_tail()}")
                for link in ready:
                    answers[link] = link.recv()
        except (EOFError, ConnectionError):
            reap(self.processes[link])
            raise self._failure(self.processes[link]) from None
        return [answers[link] for link in self.processes]

    def _failure(self, process: subprocess.Popen[str]) -> Exception:
        if process.returncode == EXIT_UNAVAILABLE:
            return UnavailableError(self._log_tail().rpartition("\n")[2])
        return WorkerError(f"{self.module} exited with {process.returncode}: {self._log_tail()}")

    def _log_tail(self) -> str:
        self.log.seek(0)
        return self.log.read()[-LOG_TAIL_BYTES:].decode(errors="replace").strip()

    def _kill(self) -> None:
        for link, process in self.processes.items():
            process.kill()
            process.wait()
            link.close()
        self.log.close()
