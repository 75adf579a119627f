"""Runs the client of an installed peer, in a network namespace with only loopback.

Usage: python3 -m bench.workers.launch PEERS_FOLDER PEER alone|server CLIENT...
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bench import machine, peers
from bench.worker import EXIT_UNAVAILABLE, UnavailableError
from bench.workers import servers

CHECKOUT = Path(__file__).resolve().parents[2]
# Names the peer whose `home_of` the driver holds for several turns.
HOME_VARIABLE = "BENCH_HOME_OF"
SERVERS = {"yuanrong": servers.yuanrong, "mooncake": servers.mooncake, "redis": servers.redis}


@contextmanager
def home_of(peer_folder: Path, pool_mib: int, *settings: str, needs_server: bool) -> Iterator[None]:
    """Runs the peer's servers and sets the environment for its clients, and then restores that."""
    peers.require_installed(peer_folder.parent, peer_folder.name)
    if not machine.is_isolated() or machine.interfaces_up() != ["lo"]:
        raise UnavailableError(peers.NOT_ISOLATED)
    installed = peer_folder.absolute()
    with ExitStack() as held:
        held.callback(os.environ.update, dict(os.environ))
        held.callback(os.environ.clear)
        home = tempfile.TemporaryDirectory(prefix=f"{installed.name}-", ignore_cleanup_errors=True)
        folder = Path(held.enter_context(home))
        os.environ.update(
            # Servers and clients write their logs and sockets below it.
            HOME=str(folder),
            PYTHONPATH=f"{CHECKOUT}:{installed}:{installed.parent / 'numpy'}",
            # Idle BLAS threads would spin beside the copy.
            OPENBLAS_NUM_THREADS="1",
        )
        if needs_server:
            held.enter_context(SERVERS[installed.name](installed, folder, pool_mib, *settings))
        os.environ[HOME_VARIABLE] = str(installed)
        yield


def run(peer_folder: Path, needs_server: bool, client: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--pool-mib", type=int, default=256)
    pool_mib = parser.parse_known_args(client[1:])[0].pool_mib
    program = os.path.abspath(shutil.which(client[0]) or client[0])
    with ExitStack() as held:
        if os.environ.get(HOME_VARIABLE) != str(peer_folder.absolute()):
            held.enter_context(home_of(peer_folder, pool_mib, needs_server=needs_server))
        command = [*servers.END_WITH_PARENT, program, *client[1:]]
        return subprocess.run(command, cwd=os.environ["HOME"]).returncode


def main() -> int:
    if len(sys.argv) < 5 or sys.argv[2] not in peers.TITLES:
        sys.exit(__doc__)
    folder, name, company, *client = sys.argv[1:]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
    try:
        if not folder:
            raise UnavailableError("only `make bench` installs it and gives --peers")
        machine.isolate()
        return run(Path(folder, name), company == "server", client)
    except UnavailableError as reason:
        print(reason, file=sys.stderr)
        return EXIT_UNAVAILABLE


if __name__ == "__main__":
    sys.exit(main())
