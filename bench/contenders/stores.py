"""tensorwire's store and openYuanrong's. The latter leaves copying to its caller, in variants."""

import os
import sys

from bench.contender import STORE_WORKLOADS, Contender, Programs

# As many as tensorwire copies with.
THREADS_MAX = 8


def contenders(programs: Programs) -> list[Contender]:
    threads = min(len(os.sched_getaffinity(0)), THREADS_MAX)
    installed = str(programs.yuanrong or "")
    servers = [sys.executable, "-m", "bench.workers.yuanrong_servers", installed]
    client = [programs.worker("yuanrong"), f"--threads={threads}"]
    theirs = {
        f"{mode} x{threads}": [*servers, *client, f"--mode={mode}"]
        for mode in ("memcpy", "non-temporal")
    }
    ours = {"": [programs.worker("tensorwire_store")]}
    return [
        Contender("yr-store", "openYuanrong store", "store", theirs, STORE_WORKLOADS),
        Contender("tw-store", "tensorwire store", "store", ours, STORE_WORKLOADS),
        # A row of its own, for a node that has held nothing before.
        Contender("tw-store-keys", "tensorwire store", "store", ours, ["weight"]),
    ]
