"""tensorwire's store and openYuanrong's. The latter leaves copying to its caller, in variants."""

import os
import sys

from bench.contender import STORE_WORKLOADS, Contender, Programs
from bench.contenders.tensorwire import CHECKOUT

# As many as tensorwire copies with.
THREADS_MAX = 8
CPP_TITLE = "openYuanrong, C++ client; the benchmark's tuned threads copy"
PYTHON_TITLE = "openYuanrong, Python client; NumPy copies on one thread"


def contenders(programs: Programs) -> list[Contender]:
    threads = min(len(os.sched_getaffinity(0)), THREADS_MAX)
    installed = str(programs.yuanrong or "")
    servers = [sys.executable, "-m", "bench.workers.yuanrong_servers", installed]
    client = [programs.worker("yuanrong"), f"--threads={threads}"]
    theirs = {
        f"{mode} x{threads}": [*servers, *client, f"--mode={mode}"]
        for mode in ("memcpy", "non-temporal")
    }
    python = [
        "env",
        f"BENCH_WORKERS={programs.workers}",
        f"PYTHONPATH={CHECKOUT}:{os.path.abspath(installed)}",
        # Idle BLAS threads would spin beside the copy.
        "OPENBLAS_NUM_THREADS=1",
        *servers,
        *(sys.executable, "-m", "bench.workers.yuanrong_python"),
    ]
    only_small = {"set+buffers": ["small"], "set+get": ["small"]}
    from_python = {mode: [*python, f"--mode={mode}"] for mode in ("mcreate+buffers", *only_small)}
    ours = {"": [programs.worker("tensorwire_store")]}
    return [
        Contender("yr-store", CPP_TITLE, "store", theirs, STORE_WORKLOADS),
        Contender("yr-store-py", PYTHON_TITLE, "store", from_python, STORE_WORKLOADS, only_small),
        Contender("tw-store", "tensorwire store", "store", ours, STORE_WORKLOADS),
        # A row of its own, for a node that has held nothing before.
        Contender("tw-store-keys", "tensorwire store", "store", ours, ["weight"]),
    ]
