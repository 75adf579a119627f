"""Starts etcd and openYuanrong's worker, runs one of its clients against them, and ends them.

The arguments are the folder where `make bench-yuanrong` installed them, and the client's command.
The servers have no authentication, so they run only in a network namespace with only loopback.
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bench import machine
from bench.worker import EXIT_UNAVAILABLE, UnavailableError

START_TIMEOUT_S = 60.0
POLL_S = 0.02
# Also when this process is killed.
END_WITH_PARENT = ["setpriv", "--pdeathsig", "KILL"]
BEST_SETTINGS = [
    "--arena_per_tenant=1",
    "--shared_memory_populate=true",
    "--enable_fallocate=false",
    "--rocksdb_write_mode=none",
    "--minloglevel=2",
    "--log_monitor=false",
]
CLIENT_SETTINGS = {"DATASYSTEM_MIN_LOG_LEVEL": "2", "DATASYSTEM_LOG_MONITOR_ENABLE": "false"}


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        listeners = [
            held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


def accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def last_words(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines()
    return next((line for line in reversed(lines) if line and not line.startswith("make")), "")


@contextmanager
def server(command: Sequence[str], folder: Path, is_ready: Callable[[], bool]) -> Iterator[int]:
    """Yields its process id once it is ready."""
    name = Path(command[0]).name
    log = folder / f"{name}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*END_WITH_PARENT, *command], cwd=folder, stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise UnavailableError(f"{name} did not start: {last_words(log)}")
            time.sleep(POLL_S)
        yield process.pid
    finally:
        process.kill()
        process.wait()


def etcd_command(installed: Path, port: int, peer_port: int) -> list[str]:
    clients, peers = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{peer_port}"
    return [
        str(installed / "etcd"),
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
        # A lone member waits this long before it elects itself.
        "--heartbeat-interval=20",
        "--election-timeout=100",
    ]


def worker_command(package: Path, folder: Path, port: int, etcd_port: int, mib: int) -> list[str]:
    return [
        str(package / "datasystem_worker"),
        f"--worker_address=127.0.0.1:{port}",
        f"--etcd_address=127.0.0.1:{etcd_port}",
        f"--shared_memory_size_mb={mib}",
        f"--unix_domain_socket_dir={folder}/uds",
        f"--ready_check_path={folder}/ready",
        *BEST_SETTINGS,
    ]


def run(installed: Path, client: Sequence[str], pool_mib: int, folder: Path) -> int:
    package = installed / "yr/datasystem"
    # The servers and the client write their logs and sockets below these.
    os.environ.update(HOME=str(folder), DATASYSTEM_CLIENT_LOG_DIR=str(folder), **CLIENT_SETTINGS)
    port, etcd_port, peer_port = free_ports(3)
    etcd = etcd_command(installed, etcd_port, peer_port)
    # Room enough that it never evicts.
    worker = worker_command(package, folder, port, etcd_port, max(4 * pool_mib, 256))
    with server(etcd, folder, lambda: accepts(etcd_port)):
        os.environ["LD_LIBRARY_PATH"] = str(package / "lib")
        with server(worker, folder, (folder / "ready").exists) as pid:
            os.environ.update(BENCH_STORE_PORT=str(port), BENCH_STORE_PID=str(pid))
            return subprocess.run([*END_WITH_PARENT, *client], cwd=folder).returncode


def require_usable(installed: Path, program: Path) -> None:
    failure = installed / "failure"
    if failure.exists():
        raise UnavailableError(f"it could not be installed: {last_words(failure)} (see {failure})")
    if not (installed / "ready").exists() or not program.exists():
        raise UnavailableError(f"it is not installed in {installed}; `make bench` installs it")
    if not machine.isolate() or machine.interfaces_up() != ["lo"]:
        raise UnavailableError("it needs a network namespace with only loopback, from `unshare`")


def main() -> int:
    installed, program = (Path(name).absolute() for name in sys.argv[1:3])
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--pool-mib", type=int, default=256)
    pool_mib = parser.parse_known_args(sys.argv[3:])[0].pool_mib
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
    try:
        if not sys.argv[1]:
            raise UnavailableError("only `make bench` installs it and gives --yuanrong")
        require_usable(installed, program)
        with tempfile.TemporaryDirectory(prefix="yuanrong-") as folder:
            return run(installed, [str(program), *sys.argv[3:]], pool_mib, Path(folder))
    except UnavailableError as reason:
        print(reason, file=sys.stderr)
        return EXIT_UNAVAILABLE


if __name__ == "__main__":
    sys.exit(main())
