"""The torch tensors of `batch`. As a worker, it times calling `__dlpack__` on each of them."""

import importlib
import json
import sys
from dataclasses import asdict
from statistics import median
from time import perf_counter_ns
from typing import Any

from bench.worker import EXIT_UNAVAILABLE, Report
from bench.workers.harness import parse_job


def import_torch() -> Any:
    try:
        return importlib.import_module("torch")
    except ModuleNotFoundError:
        print(f"{sys.executable} has no torch; name one that has with --torch", file=sys.stderr)
        sys.exit(EXIT_UNAVAILABLE)


def torch_blocks(pool: memoryview, block_bytes: int, ids: memoryview) -> list[Any]:
    torch = import_torch()
    blocks = torch.frombuffer(pool, dtype=torch.uint8).view(-1, block_bytes).unbind()
    return [blocks[block] for block in ids]


def time_export_ns(tensors: list[Any]) -> int:
    """Freeing the capsules is off the clock."""
    start_ns = perf_counter_ns()
    _capsules = [tensor.__dlpack__() for tensor in tensors]
    return perf_counter_ns() - start_ns


def main() -> None:
    for work in parse_job([]).workloads:
        pool = memoryview(bytearray(work.len_bytes))
        tensors = torch_blocks(pool, work.block_bytes, work.ids(work.target_ids))
        times = [time_export_ns(tensors) for _ in range(work.transfer_count)][work.warmup_count :]
        report = Report(work.name.decode(), "", 0.0, int(median(times)), min(times), max(times), 0)
        print(json.dumps(asdict(report)))


if __name__ == "__main__":
    main()
