"""tensorwire on one GPU, beside PyTorch's own copies. Run it with `make bench-gpu`.

Host figures go through the store, and device figures come from another process. Every figure is
the median of wall-clock times that end with the device idle, and its bytes are checked.
"""

import argparse
import multiprocessing
import os
import secrets
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch

import tensorwire as tw
from bench import machine
from bench.tables import target_table
from bench.targets import Verdict

BLOCK_BYTES = 32 << 10
LEAST_RATIOS = {"whole": 0.9, "blocks": 3.0}
PATIENCE_S = 120.0


@dataclass(frozen=True)
class Pool:
    """A paged tensor, of which the `blocks` workload moves a random half."""

    device: str
    blocks: int

    def values(self) -> torch.Tensor:
        count = self.blocks * BLOCK_BYTES // 4
        return torch.arange(count, dtype=torch.int32, device=self.device).view(self.blocks, -1)

    def ids(self, seed: int) -> list[int]:
        order = torch.randperm(self.blocks, generator=torch.Generator().manual_seed(seed))
        return order[: self.blocks // 2].tolist()

    def views(self, tensor: torch.Tensor, seed: int) -> dict[str, object]:
        return {"whole": tensor, "blocks": tw.blocks(tensor, self.ids(seed), axis=0)}

    def pinned(self) -> torch.Tensor:
        host = self.values().cpu()
        return host if self.device == "cpu" else host.pin_memory()

    def wait(self) -> None:
        if self.device != "cpu":
            torch.cuda.synchronize()


def own(address: str, pool: Pool, parent: Connection) -> None:
    with tw.connect(address, device=pool.device) as peer:
        views = pool.views(pool.values(), seed=1)
        peer.publish({f"owned/{workload}": view for workload, view in views.items()})
        pool.wait()
        parent.send("published")
        parent.recv()


def median_seconds(pool: Pool, repeats: int, action: Callable[[], object]) -> float:
    """The first run, which maps and pins, does not count."""
    times = []
    for _ in range(1 + repeats):
        pool.wait()
        start = time.perf_counter()
        action()
        pool.wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def measure(peer: tw.Peer, pool: Pool, workload: str, repeats: int) -> Iterator[Verdict]:
    source, target, pinned = pool.values(), pool.values(), pool.pinned()
    theirs, ours = (pool.ids(1), pool.ids(2)) if workload == "blocks" else (..., ...)
    len_bytes = source[theirs].nbytes
    offered, wanted = pool.views(source, seed=1)[workload], pool.views(target, seed=2)[workload]
    stored = f"stored/{workload}"

    def copy(to: torch.Tensor, of: torch.Tensor) -> None:
        if workload == "whole":
            to.copy_(of, non_blocking=True)
        else:
            for there, here in zip(ours, theirs, strict=True):
                to[there].copy_(of[here], non_blocking=True)

    # The fetch from the store also checks the bytes of the put before it.
    for name, operands, action in [
        ("device to host", (pinned, source), lambda: peer.put({stored: offered})),
        ("host to device", (target, pinned), lambda: peer.fetch({stored: wanted})),
        ("device to device", (target, source), lambda: peer.fetch({f"owned/{workload}": wanted})),
    ]:
        baseline = median_seconds(pool, repeats, lambda operands=operands: copy(*operands))
        target.zero_()
        seconds = median_seconds(pool, repeats, action)
        if operands[0] is target and not torch.equal(target[ours], source[theirs]):
            raise SystemExit(f"wrong bytes: {name}, {workload}")
        speeds = f"{len_bytes / seconds / 1e9:.1f} GB/s, PyTorch {len_bytes / baseline / 1e9:.1f}"
        subject = f"{name}, {workload} ({', '.join(action().transports)}): {speeds}"
        ratio, least = baseline / seconds, LEAST_RATIOS[workload]
        yield Verdict(subject, f"at least {least}", ratio, ratio >= least)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024, help="the size of a whole tensor")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--device", default="cuda:0", help="cpu only tests this program")
    options = parser.parse_args()
    pool = Pool(options.device, (options.mib << 20) // BLOCK_BYTES)
    os.environ["TENSORWIRE_TOKEN"] = secrets.token_hex(16)

    with tw.Node(store=f"{4 * options.mib + 64}MiB") as node:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        owner = context.Process(target=own, args=(node.address, pool, theirs), daemon=True)
        owner.start()
        theirs.close()
        if not ours.poll(PATIENCE_S) or ours.recv() != "published":
            raise SystemExit("the owner did not start")
        with tw.connect(node.address, device=pool.device) as peer:
            verdicts = [v for w in LEAST_RATIOS for v in measure(peer, pool, w, options.repeats)]
        ours.send("finish")
        owner.join(PATIENCE_S)
        if owner.exitcode != 0:
            raise SystemExit(f"the owner ended with status {owner.exitcode}")

    name = "no GPU" if pool.device == "cpu" else torch.cuda.get_device_name(pool.device)
    print(f"{name}, PyTorch {torch.__version__}; {machine.describe()}")
    print(f"A whole tensor is {options.mib} MiB; blocks are 32 KiB, and a random half of it.")
    print(target_table(verdicts))


if __name__ == "__main__":
    main()
