"""The peers that `make bench` installs, and the conditions under which one may run.

They have no authentication, and some listen on every interface. So they run only in a network
namespace with nothing but loopback.
"""

import importlib
import sys
from pathlib import Path
from typing import Any

from bench import machine
from bench.worker import EXIT_UNAVAILABLE, UnavailableError

TITLES = {"nixl": "NIXL", "mooncake": "Mooncake", "yuanrong": "openYuanrong", "redis": "Redis"}
NOT_ISOLATED = "it needs a network namespace with only loopback, from `unshare`"


def version(peers: Path, name: str) -> str | None:
    """None unless it is installed."""
    return next((stamp.read_text().strip() for stamp in peers.glob(f"{name}/*.ready")), None)


def require_installed(peers: Path, name: str) -> None:
    failure = peers / f"{name}.failure"
    if failure.exists():
        raise UnavailableError(f"it could not be installed: {last_words(failure)} (see {failure})")
    if version(peers, name) is None:
        raise UnavailableError(f"it is not installed in {peers}; `make bench` installs it")


def last_words(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines()
    return next((line for line in reversed(lines) if line and not line.startswith("make")), "")


def import_peer(module: str) -> Any:
    """For a worker, which ends as unavailable if it cannot or may not have the module."""
    reason = NOT_ISOLATED
    if machine.interfaces_up() == ["lo"]:
        try:
            return importlib.import_module(module)
        except ImportError as cause:
            reason = f"{sys.executable} cannot import {module}: {cause}"
    print(reason, file=sys.stderr)
    sys.exit(EXIT_UNAVAILABLE)
