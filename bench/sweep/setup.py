"""The build under test and its peers: where they lie, and how their servers start."""

import os
import secrets
import select
import shlex
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from bench.worker import STOP_TIMEOUT_S, TIMEOUT_S, UnavailableError, WorkerError
from bench.workers.launch import CHECKOUT
from bench.workers.servers import END_WITH_PARENT

PATHS = ("shm", "tcp")
FORMS = ("direct", "listed")


@dataclass(frozen=True)
class Setup:
    # Holds libtensorwire.so and the command.
    build: Path
    # Holds the Python package.
    package: Path
    workers: Path
    peers: Path
    model: Path
    forms: Sequence[str] = FORMS
    has_peers: bool = True
    is_smoke: bool = False
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def command(self) -> str:
        return str(self.build / "tensorwire")

    @contextmanager
    def optional(self, title: str) -> Iterator[None]:
        """Notes why the body cannot run on this machine, and goes on."""
        try:
            yield
        except UnavailableError as reason:
            self.skipped[title] = str(reason)

    @contextmanager
    def node(self, path: str, store_mib: int = 0) -> Iterator[dict[str, str]]:
        """Runs a node. Yields the variables that take a client of this build to it over `path`."""
        token = {"TENSORWIRE_TOKEN": secrets.token_hex(16)}
        serve = [self.command, "serve", "--listen=127.0.0.1:0", f"--store={store_mib << 20}"]
        with running(serve, token, "listening on ") as address:
            yield token | {
                "TENSORWIRE_ADDRESS": address,
                "TENSORWIRE_TRANSPORTS": path,
                "TENSORWIRE_LIBRARY": str(self.build / "libtensorwire.so"),
                "LD_LIBRARY_PATH": str(self.build),
                "PYTHONPATH": f"{CHECKOUT}:{self.package}:{self.peers / 'numpy'}",
                # Idle BLAS threads would spin beside the copy.
                "OPENBLAS_NUM_THREADS": "1",
            }


@contextmanager
def running(command: Sequence[str], variables: Mapping[str, str], greeting: str) -> Iterator[str]:
    """Runs a server of ours. Yields what follows `greeting` in its first line."""
    with subprocess.Popen(
        [*END_WITH_PARENT, *command],
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        assert process.stdout
        try:
            has_spoken = select.select([process.stdout], [], [], TIMEOUT_S)[0]
            line = process.stdout.readline() if has_spoken else ""
            if not line.startswith(greeting):
                raise WorkerError(f"{shlex.join(command)} did not start")
            yield line.removeprefix(greeting).strip()
        finally:
            process.terminate()
            reap(process)
    if process.returncode:
        raise WorkerError(f"{shlex.join(command)} exited with {process.returncode}")


def reap(process: subprocess.Popen[str]) -> None:
    """Waits for a process that was asked to end, and kills one that does not."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(STOP_TIMEOUT_S)
    process.kill()
    process.wait()
