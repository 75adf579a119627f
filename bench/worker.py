"""Runs one worker and reads its reports."""

import json
import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

EXIT_UNAVAILABLE = 77
TIMEOUT_S = 180.0
STOP_TIMEOUT_S = 10.0


class WorkerError(Exception):
    """Wrong bytes, a wrong path, a crash or a hang. It fails the benchmark."""


class UnavailableError(Exception):
    """This machine cannot run the worker; the message says why."""


@dataclass(frozen=True)
class Size:
    pool_mib: int
    warmups: int
    repeats: int
    idle_ms: int = 100


@dataclass(frozen=True)
class Report:
    """One worker's result on one workload."""

    workload: str
    path: str = ""
    gb_per_s: float = 0.0
    median_ns: int = 0
    min_ns: int = 0
    max_ns: int = 0
    len_bytes: int = 0
    block_count: int = 0
    # In place of the times, for `directory`, `peers`, `beside` and `idle`.
    figures: dict[str, float] = field(default_factory=dict)
    # CPU time and extra memory are measured only for a transfer of 1 MiB or more.
    cpu_s_per_gb: float | None = None
    reader_extra_bytes: int | None = None
    owner_extra_bytes: int | None = None
    # Only the workload `weight` measures the bytes per key.
    bytes_per_key: float | None = None
    # For each repeat from Python, the time of the same fetch from C over its own.
    twin_ratios: list[float] = field(default_factory=list)


def run_worker(
    command: Sequence[str],
    size: Size,
    workloads: Sequence[str],
    variables: Mapping[str, str] | None = None,
) -> list[Report]:
    command = [
        *command,
        f"--pool-mib={size.pool_mib}",
        f"--warmups={size.warmups}",
        f"--repeats={size.repeats}",
        f"--idle-ms={size.idle_ms}",
        *workloads,
    ]
    try:
        lines = _output_of(command, variables or {}).splitlines()
        reports = [Report(**json.loads(line)) for line in lines if line.startswith("{")]
        reported = [report.workload for report in reports]
        if reported != list(workloads):
            raise WorkerError(f"it reported {reported}, not {list(workloads)}")
    except (WorkerError, OSError, ValueError, TypeError, subprocess.TimeoutExpired) as cause:
        raise WorkerError(f"{shlex.join(command)}\n{cause}") from cause
    return reports


def _output_of(command: Sequence[str], variables: Mapping[str, str]) -> str:
    with subprocess.Popen(
        command,
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=TIMEOUT_S)
        finally:
            _stop(process)
    if process.returncode == EXIT_UNAVAILABLE:
        raise UnavailableError(errors.strip())
    if process.returncode != 0:
        raise WorkerError(f"it exited with {process.returncode}: {errors.strip()}")
    return output


def _stop(process: subprocess.Popen[str]) -> None:
    """Asks first, because a launcher that is killed leaves its ranks running."""
    process.terminate()
    try:
        process.wait(STOP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        process.kill()
