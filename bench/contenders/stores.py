"""tensorwire's store and openYuanrong's. The latter leaves copying to its caller, in variants."""

import os
from functools import partial

from bench.contender import LARGE_WORKLOADS, STORE_WORKLOADS, Contender, Programs, python_module

# As many as tensorwire copies with.
THREADS_MAX = 8
CPP_TITLE = "openYuanrong, C++ client; the benchmark's tuned threads copy"
PYTHON_TITLE = "openYuanrong, Python client; NumPy copies on one thread"


def contenders(programs: Programs) -> list[Contender]:
    threads = min(len(os.sched_getaffinity(0)), THREADS_MAX)
    servers = programs.with_peer("yuanrong", server=True)
    client = [programs.worker("yuanrong"), f"--threads={threads}"]
    theirs = {
        f"{mode} x{threads}": [*servers, *client, f"--mode={mode}"]
        for mode in ("memcpy", "non-temporal", "prefetching")
    }
    # `small` is too short to stream.
    not_small = {name: [*LARGE_WORKLOADS, "keys32"] for name in theirs if "memcpy" not in name}
    python = [*servers, *python_module("yuanrong_python")]
    only_small = {"set+buffers": ["small"], "set+get": ["small"]}
    from_python = {mode: [*python, f"--mode={mode}"] for mode in ("mcreate+buffers", *only_small)}
    ours = {"": [programs.worker("tensorwire_store")]}
    yuanrong = partial(Contender, shared_servers=programs.peers and programs.peers / "yuanrong")
    return [
        yuanrong("yr-store", CPP_TITLE, "store", theirs, STORE_WORKLOADS, not_small),
        yuanrong("yr-store-py", PYTHON_TITLE, "store", from_python, STORE_WORKLOADS, only_small),
        Contender("tw-store", "tensorwire store", "store", ours, STORE_WORKLOADS),
        # A row of its own, for a node that has held nothing before.
        Contender("tw-store-keys", "tensorwire store", "store", ours, ["weight"], rounds_max=1),
    ]
