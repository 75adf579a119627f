"""`harness/harness.h` for workers in Python, so that they share its data, checks and figures.

BENCH_WORKERS names the folder that holds libharness.so.
"""

import ctypes as c
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter_ns

WORKLOADS_MAX = 8


class Workload(c.Structure):
    _fields_ = (
        ("name", c.c_char_p),
        ("block_bytes", c.c_size_t),
        ("block_count", c.c_size_t),
        ("len_bytes", c.c_size_t),
        ("key_count", c.c_size_t),
        ("source_ids", c.c_void_p),
        ("target_ids", c.c_void_p),
        ("warmup_count", c.c_size_t),
        ("transfer_count", c.c_size_t),
        ("weighs_keys", c.c_bool),
    )

    def ids(self, address: int) -> memoryview:
        """`source_ids` or `target_ids` as an array of int64."""
        return memory(address, 8 * self.block_count).cast("q")


class Job(c.Structure):
    _fields_ = (
        ("mode", c.c_char_p),
        ("threads", c.c_size_t),
        ("pool_bytes", c.c_size_t),
        ("workload_count", c.c_size_t),
        ("_workloads", Workload * WORKLOADS_MAX),
    )

    @property
    def workloads(self) -> list[Workload]:
        return list(self._workloads[: self.workload_count])


_WORK = c.POINTER(Workload)
_SIGNATURES = {
    "job_parse": (c.POINTER(Job), [c.c_int, c.POINTER(c.c_char_p), c.c_char_p]),
    "pool_new": (c.c_void_p, [c.c_size_t]),
    "pool_fill": (c.c_void_p, [c.c_void_p, c.c_size_t]),
    "trials_init": (None, [c.c_int, c.c_void_p, c.c_size_t]),
    "trial_begin": (None, [_WORK]),
    "trial_arm": (None, []),
    "trial_record": (None, [c.c_int64]),
    "trial_report": (None, [c.c_char_p]),
    "path_check": (c.c_char_p, [_WORK, c.c_char_p, *[c.c_uint64] * 4]),
}

lib = c.CDLL(str(Path(os.environ.get("BENCH_WORKERS", "target/release/bench"), "libharness.so")))
for _name, (_result, _arguments) in _SIGNATURES.items():
    getattr(lib, _name).restype = _result
    getattr(lib, _name).argtypes = _arguments

# The job points into these.
_command_line: list[bytes] = []


def parse_job(modes: Sequence[str]) -> Job:
    _command_line.extend(map(os.fsencode, sys.argv))
    argv = (c.c_char_p * (len(sys.argv) + 1))(*_command_line)
    job: Job = lib.job_parse(len(sys.argv), argv, "|".join(modes).encode()).contents
    return job


def memory(address: int, len_bytes: int) -> memoryview:
    return memoryview((c.c_uint8 * len_bytes).from_address(address)).cast("B")


def run_trial(work: Workload, transfer: Callable[[int], object]) -> None:
    """`trial_run`, with no call into the harness while the clock runs."""
    lib.trial_begin(work)
    for index in range(work.transfer_count):
        lib.trial_arm()
        start_ns = perf_counter_ns()
        transfer(index)
        lib.trial_record(perf_counter_ns() - start_ns)
