"""A copy with a chosen fault, by which the tests see that the harness catches each."""

from functools import partial

from bench.workers.harness import Workload, lib, memory, parse_job, run_trial

FAULTS = (
    "none",
    "last-byte",
    "ignored-ids",
    "only-warmup",
    "wrong-path",
    "short-count",
    "staging",
    "slow-twin",
    "idle-twin",
)


def copy(fault: str, work: Workload, source: memoryview, target: memoryview, index: int) -> None:
    if fault == "only-warmup" and index > 0:
        return
    if fault == "staging":
        source = memoryview(bytes(source))
    size = work.block_bytes
    source_ids = work.ids(work.target_ids if fault == "ignored-ids" else work.source_ids)
    for old, new in zip(source_ids, work.ids(work.target_ids), strict=True):
        target[new * size : (new + 1) * size] = source[old * size : (old + 1) * size]
    if fault == "last-byte":
        target[work.len_bytes - 1] ^= 1


def twin(fault: str, work: Workload, source: memoryview, target: memoryview, index: int) -> None:
    if fault != "idle-twin":
        copy(fault, work, source, target, index)
    lib.trial_record_twin(10**13)


def main() -> None:
    job = parse_job(FAULTS)
    fault, len_bytes = job.mode.decode(), job.pool_bytes
    source, target = lib.pool_fill(lib.pool_new(len_bytes), len_bytes), lib.pool_new(len_bytes)
    lib.trials_init(0, target, 0)
    pools = memory(source, len_bytes), memory(target, len_bytes)
    for work in job.workloads:
        again = partial(twin, fault, work, *pools) if fault.endswith("twin") else None
        run_trial(work, partial(copy, fault, work, *pools), again)
        moved = work.len_bytes * work.transfer_count - (fault == "short-count")
        readv, streamed = (moved, 0) if fault == "wrong-path" else (0, moved)
        lib.trial_report(lib.path_check(work, b"ring", 0, 0, readv, streamed))


if __name__ == "__main__":
    main()
