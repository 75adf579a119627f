"""`harness/harness.h` for workers in Python, so that they share its data, checks and figures.

BENCH_WORKERS names the folder that holds libharness.so.
"""

import ctypes as c
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter_ns
from typing import Any, Protocol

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
        ("rank_count", c.c_size_t),
    )

    def ids(self, address: int) -> memoryview:
        """`source_ids` or `target_ids` as an array of int64."""
        return memory(address, 8 * self.block_count).cast("q")


class Job(c.Structure):
    _fields_ = (
        ("mode", c.c_char_p),
        ("threads", c.c_size_t),
        ("pool_bytes", c.c_size_t),
        ("idle_ms", c.c_size_t),
        ("workload_count", c.c_size_t),
        ("_workloads", Workload * WORKLOADS_MAX),
    )

    @property
    def workloads(self) -> list[Workload]:
        return list(self._workloads[: self.workload_count])


class StoreClient(Protocol):
    """`store_client`. Only `prepare` is told of the transfer, to keep conversions off the clock."""

    def connect(self) -> None: ...
    def prepare(self, work: Workload, pool: int, keys: list[str]) -> None: ...
    def put(self) -> None: ...
    def get(self) -> None: ...
    def release(self) -> None: ...
    def forget(self) -> None: ...
    def disconnect(self) -> None: ...


class RankClient(Protocol):
    """`rank_client`, as far as `allreduce` needs it."""

    def prepare(self, work: Workload, target: int) -> None: ...
    def barrier(self) -> None: ...
    def maximum(self, values: memoryview) -> None: ...
    def all_reduce(self) -> None: ...


_WORK = c.POINTER(Workload)
_SIGNATURES = {
    "job_parse": (c.POINTER(Job), [c.c_int, c.POINTER(c.c_char_p), c.c_char_p]),
    "pool_new": (c.c_void_p, [c.c_size_t]),
    "pool_fill": (c.c_void_p, [c.c_void_p, c.c_size_t]),
    "trials_init": (None, [c.c_int, c.c_void_p, c.c_size_t]),
    "trial_begin": (None, [_WORK]),
    "trial_arm": (None, []),
    "trial_record": (None, [c.c_int64]),
    "trial_record_twin": (None, [c.c_int64]),
    "trial_report": (None, [c.c_char_p]),
    "store_run": (None, [c.POINTER(Job), c.c_void_p, c.c_int]),
    "ranks_run": (None, [c.POINTER(Job), c.c_void_p]),
    "path_check": (c.c_char_p, [_WORK, c.c_char_p, *[c.c_uint64] * 4]),
}


def load(name: str) -> c.CDLL:
    return c.CDLL(str(Path(os.environ.get("BENCH_WORKERS", "target/release/bench"), name)))


lib = load("libharness.so")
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


def run_trial(
    work: Workload, transfer: Callable[[int], object], twin: Callable[[int], object] | None = None
) -> None:
    """`trial_run`, with no call into the harness while the clock runs. A twin records itself."""
    lib.trial_begin(work)
    for index in range(work.transfer_count):
        lib.trial_arm()
        start_ns = perf_counter_ns()
        transfer(index)
        lib.trial_record(perf_counter_ns() - start_ns)
        if twin:
            lib.trial_arm()
            twin(index)


def run_store(job: Job, client: StoreClient, store_pid: int) -> None:
    """`store_run`. It forks the writer, so start no thread before `connect`."""

    def prepare(work: Any, pool: int, keys: Any) -> None:
        client.prepare(work[0], pool, [key.decode() for key in keys[: work[0].key_count]])

    callbacks = [
        _callback(client.connect),
        _callback(prepare, _WORK, c.c_void_p, c.POINTER(c.c_char_p)),
        *map(_callback, (client.put, client.get, client.release, client.forget)),
        None,  # `path`
        _callback(client.disconnect),
    ]
    lib.store_run(job, _struct(callbacks), store_pid)


def run_ranks(job: Job, rank: int, size: int, client: RankClient) -> None:
    """`ranks_run`."""

    def prepare(work: Any, _source: int, target: int) -> None:
        client.prepare(work[0], target)

    def maximum(values: int, count: int) -> None:
        client.maximum(memory(values, 8 * count))

    callbacks = [
        _callback(prepare, _WORK, c.c_void_p, c.c_void_p),
        _callback(client.barrier),
        _callback(maximum, c.c_void_p, c.c_size_t),
        *(None, None, None),  # `send`, `recv` and `all_to_all`
        _callback(client.all_reduce),
        None,  # `pool`
    ]
    lib.ranks_run(job, _struct([rank, size, *callbacks]))


def _struct(members: Sequence[Any]) -> Any:
    """Of sizes and functions, which the caller keeps alive."""
    return (c.c_void_p * len(members))(*(c.cast(member or 0, c.c_void_p) for member in members))


def _callback(function: Callable[..., None], *argument_types: Any) -> Any:
    """An exception ends the process, where ctypes would print it and go on."""

    def guarded(*arguments: object) -> None:
        try:
            function(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    return c.CFUNCTYPE(None, *argument_types)(guarded)
