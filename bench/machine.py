"""The machine under test: what it is, and a network of its own to run in."""

import fcntl
import os
import platform
import socket
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

UNSHARE = ["unshare", "--map-root-user", "--net"]
ISOLATED_VARIABLE = "BENCH_ISOLATED"
SIOCGIFFLAGS = 0x8913
SIOCSIFFLAGS = 0x8914
INTERFACE_FLAGS = struct.Struct("16sH22x")
IFF_UP = 1
CONGESTION_CONTROL = Path("/proc/sys/net/ipv4/tcp_congestion_control")


def isolate() -> bool:
    """Starts this program again in a network namespace with only loopback, if one can be made.

    Some peers listen on every interface. Returns whether this process is in such a namespace.
    """
    if not is_isolated():
        enter = [*UNSHARE, sys.executable, "-m", __name__]
        with suppress(OSError, subprocess.CalledProcessError):
            subprocess.run(enter, check=True, capture_output=True)
            environment = os.environ | {ISOLATED_VARIABLE: "1"}
            os.execvpe(enter[0], [*enter, *sys.orig_argv[1:]], environment)
    return is_isolated()


def is_isolated() -> bool:
    return ISOLATED_VARIABLE in os.environ


def interfaces_up() -> list[str]:
    def is_up(name: str) -> bool:
        with socket.socket() as handle:
            answer = fcntl.ioctl(handle, SIOCGIFFLAGS, INTERFACE_FLAGS.pack(name.encode(), 0))
        return bool(INTERFACE_FLAGS.unpack(answer)[1] & IFF_UP)

    return [name for _, name in socket.if_nameindex() if is_up(name)]


def describe() -> str:
    model = _proc_field("cpuinfo", "model name") or platform.machine()
    return f"{model}, {len(os.sched_getaffinity(0))} cores, Linux {platform.release()}"


def congestion_control() -> str:
    with socket.socket() as handle:
        name = handle.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16)
    return name.rstrip(b"\0").decode()


def available_mib() -> int:
    return int(_proc_field("meminfo", "MemAvailable").split()[0]) // 1024


def _proc_field(file: str, name: str) -> str:
    for line in Path("/proc", file).read_text().splitlines():
        if line.startswith(name):
            return line.partition(":")[2].strip()
    return ""


if __name__ == "__main__":
    # In a new namespace, whose loopback starts down. Any arguments are Python's next ones.
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, INTERFACE_FLAGS.pack(b"lo", IFF_UP))
    # BBR would pace the peers' connections. tensorwire chooses this for loopback by itself.
    with suppress(OSError):
        CONGESTION_CONTROL.write_text("reno")
    if sys.argv[1:]:
        os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
