"""Two ranks of `torch.distributed`, whose mode is the backend. This process is rank 0."""

import importlib
import multiprocessing
import sys
from multiprocessing.connection import Connection
from typing import Any

from bench.workers.harness import Job, Workload, memory, parse_job, run_ranks
from bench.workers.torch_tensors import import_torch

SIZE = 2


class Rank:
    def __init__(self, torch: Any) -> None:
        self.torch, self.dist = torch, torch.distributed

    def prepare(self, work: Workload, target: int) -> None:
        self.values = self.torch.frombuffer(
            memory(target, work.len_bytes), dtype=self.torch.float32
        )

    def barrier(self) -> None:
        self.dist.barrier()

    def maximum(self, values: memoryview) -> None:
        tensor = self.torch.frombuffer(values, dtype=self.torch.int64)
        self.dist.all_reduce(tensor, self.dist.ReduceOp.MAX)

    def all_reduce(self) -> None:
        self.dist.all_reduce(self.values)


def run(job: Job, torch: Any, rank: int, other: Connection) -> None:
    # As `torchrun` sets it.
    torch.set_num_threads(1)
    dist, port = torch.distributed, other.recv() if rank else 0
    store = dist.TCPStore("127.0.0.1", port, is_master=rank == 0, wait_for_workers=False)
    if rank == 0:
        other.send(store.port)
    dist.init_process_group(job.mode.decode(), store=store, rank=rank, world_size=SIZE)
    run_ranks(job, rank, SIZE, Rank(torch))
    dist.destroy_process_group()


def main() -> None:
    job, torch = parse_job(["tensorwire", "gloo"]), import_torch()
    importlib.import_module("tensorwire.distributed")
    ours, theirs = multiprocessing.Pipe()
    fork = multiprocessing.get_context("fork")
    second = fork.Process(target=run, args=(job, torch, 1, theirs), daemon=True)
    second.start()
    run(job, torch, 0, ours)
    second.join()
    if second.exitcode:
        sys.exit(f"rank 1 exited with {second.exitcode}")


if __name__ == "__main__":
    main()
