"""The servers that some peers need. They end with the process that started them.

A context manager here takes the peer's installation, a scratch folder and the size of a pool. It
tells the client about the server through BENCH_STORE_PORT or BENCH_STORE_SOCKET, and
BENCH_STORE_PID.
"""

import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bench.peers import last_words
from bench.worker import UnavailableError

START_TIMEOUT_S = 60.0
POLL_S = 0.02
# Ends a server with this process, also when that is killed.
END_WITH_PARENT = ["setpriv", "--pdeathsig", "KILL"]
YUANRONG_SETTINGS = [
    "--arena_per_tenant=1",
    "--shared_memory_populate=true",
    "--enable_fallocate=false",
    "--rocksdb_write_mode=none",
    "--minloglevel=2",
    "--log_monitor=false",
]
YUANRONG_CLIENT = {"DATASYSTEM_MIN_LOG_LEVEL": "2", "DATASYSTEM_LOG_MONITOR_ENABLE": "false"}


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        listeners = [
            held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


def accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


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
        *YUANRONG_SETTINGS,
    ]


@contextmanager
def yuanrong(installed: Path, folder: Path, pool_mib: int, *settings: str) -> Iterator[None]:
    package = installed / "yr/datasystem"
    os.environ.update(DATASYSTEM_CLIENT_LOG_DIR=str(folder), **YUANRONG_CLIENT)
    port, etcd_port, peer_port = free_ports(3)
    etcd = etcd_command(installed, etcd_port, peer_port)
    # Room enough that it never evicts.
    worker = worker_command(package, folder, port, etcd_port, max(4 * pool_mib, 256))
    with server(etcd, folder, lambda: accepts(etcd_port)):
        os.environ["LD_LIBRARY_PATH"] = str(package / "lib")
        with server([*worker, *settings], folder, (folder / "ready").exists) as pid:
            os.environ.update(BENCH_STORE_PORT=str(port), BENCH_STORE_PID=str(pid))
            yield


@contextmanager
def mooncake(installed: Path, folder: Path, _pool_mib: int) -> Iterator[None]:
    port, metrics_port = free_ports(2)
    master = [
        str(installed / "mooncake/mooncake_master"),
        "--rpc_address=127.0.0.1",
        f"--rpc_port={port}",
        f"--metrics_port={metrics_port}",
        "--enable_metric_reporting=false",
        "--minloglevel=2",
    ]
    with server(master, folder, lambda: accepts(port)) as pid:
        os.environ.update(BENCH_STORE_PORT=str(port), BENCH_STORE_PID=str(pid))
        yield


@contextmanager
def redis(installed: Path, folder: Path, _pool_mib: int) -> Iterator[None]:
    path = folder / "socket"

    def is_ready() -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(path)) == 0

    command = [str(installed / "redis-server"), "--port", "0", "--unixsocket", str(path)]
    with server([*command, "--save", ""], folder, is_ready) as pid:
        os.environ.update(BENCH_STORE_SOCKET=str(path), BENCH_STORE_PID=str(pid))
        yield
