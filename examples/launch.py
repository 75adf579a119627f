"""Starts the processes of an example, as `torchrun` or a cluster's scheduler would."""

import multiprocessing
import multiprocessing.connection
import os
from collections.abc import Callable, Mapping

context = multiprocessing.get_context("spawn")


def run(jobs: Mapping[str, Callable[[], None]]) -> None:
    """Runs each job in a process of its own. The first that fails ends all of them."""
    # Many ranks share this machine's cores, and talk over its loopback interface.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    running = {}
    try:
        for name, job in jobs.items():
            process = context.Process(target=job, name=name)
            process.start()
            running[process.sentinel] = process
        while running:
            for sentinel in multiprocessing.connection.wait(list(running)):
                process = running.pop(sentinel)
                process.join()
                if process.exitcode != 0:
                    raise SystemExit(f"{process.name} ended with status {process.exitcode}")
    finally:
        for process in running.values():
            process.kill()
            process.join()
