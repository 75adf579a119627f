"""Every verb of a group, on any number of ranks, under any launcher.

tensorwire run -n 8 -- python examples/ranks.py
mpirun -n 8 python examples/ranks.py
torchrun --nproc-per-node 8 examples/ranks.py
"""

import numpy as np

import tensorwire as tw

COUNT = 100_000


def main(group: tw.Group) -> None:
    rank, size = group.rank, group.size
    ranks, ramp = np.arange(size), np.arange(COUNT, dtype=np.float32)

    # Around a ring. Posting the send first keeps every rank from waiting for its neighbour.
    received = np.empty_like(ramp)
    sending = group.send_async(ramp + rank, (rank + 1) % size)
    ring = group.recv(received, (rank - 1) % size)
    sending.result()
    assert np.array_equal(received, ramp + (rank - 1) % size)

    weights = ramp.copy() if rank == 0 else np.empty_like(ramp)
    group.broadcast(weights, 0)
    assert np.array_equal(weights, ramp)

    gradient = np.full(COUNT, rank, np.float32)
    group.all_reduce(gradient)
    assert (gradient == ranks.sum()).all()

    everyone = np.empty(size, np.int64)
    group.all_gather(everyone, np.array([rank]))
    assert np.array_equal(everyone, ranks)

    largest = np.empty(1, np.int64)
    group.reduce_scatter(largest, ranks + rank, op="max")
    assert largest[0] == rank + size - 1

    # Each rank sends r + 1 copies of its own number to rank r.
    outgoing, incoming = np.full((ranks + 1).sum(), rank), np.empty(size * (rank + 1), np.int64)
    group.all_to_all(incoming, outgoing, in_splits=ranks + 1)
    assert np.array_equal(incoming, ranks.repeat(rank + 1))

    # The even ranks and the odd ones. Other jobs may use the node, so the name starts with ours.
    members = ranks[rank % 2 :: 2]
    with group.peer.group(f"{group.name}/{rank % 2}", rank=rank // 2, size=len(members)) as half:
        total = np.array([rank])
        half.all_reduce(total)
        assert total[0] == members.sum()

    group.barrier()
    print(f"rank {rank} of {size} passed, over {'+'.join(ring.transports)}\n", end="", flush=True)


if __name__ == "__main__":
    with tw.init() as world:
        main(world)
