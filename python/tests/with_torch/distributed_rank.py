"""One rank of a `torch.distributed` job on our backend. Its arguments name the checks to run."""

import functools
import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import tensorwire.distributed  # noqa: F401

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
RANKS = range(SIZE)
Op = dist.ReduceOp


def data(rank, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(0, 2 if dtype == torch.bool else 6, shape, generator=generator).to(dtype)


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def reductions():
    arithmetic = {Op.SUM: torch.add, Op.PRODUCT: torch.mul}
    arithmetic |= {Op.MIN: torch.minimum, Op.MAX: torch.maximum}
    bitwise = {Op.BAND: torch.bitwise_and, Op.BOR: torch.bitwise_or, Op.BXOR: torch.bitwise_xor}
    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.bool):
        for op, combine in (arithmetic | ({} if dtype.is_floating_point else bitwise)).items():
            expected = functools.reduce(combine, [data(r, SIZE, 9000, dtype=dtype) for r in RANKS])
            own, out = data(RANK, SIZE, 9000, dtype=dtype), torch.empty(1, 9000, dtype=dtype)
            dist.reduce_scatter_single(out, own, op)
            same(out[0], expected[RANK])
            dist.reduce_scatter(out.zero_()[0], list(own), op)
            same(out[0], expected[RANK])
            at_root = own.clone()
            dist.reduce(at_root, 1, op)
            same(at_root, expected if RANK == 1 else own)
            dist.all_reduce(own.t(), op)
            same(own, expected)
    mean = torch.nn.Parameter(torch.full((3,), float(RANK * SIZE)))
    same(dist.all_reduce(mean, Op.AVG, async_op=True).get_future().wait(), [mean])
    same(mean.detach(), torch.full((3,), float(sum(RANKS))))
    with pytest.raises(ValueError, match="BAND"):
        dist.all_reduce(torch.ones(1), Op.BAND)


def movements():
    everyone = [data(rank, SIZE, 9000) for rank in RANKS]
    own, parts = everyone[RANK], [torch.empty(SIZE, 9000) for _ in RANKS]
    dist.all_gather(parts, own)
    same(parts, everyone)
    dist.all_gather(parts, [part.zero_() for part in parts][RANK].copy_(own))
    same(parts, everyone)
    # In place, as FSDP does it.
    whole = torch.zeros(SIZE * SIZE, 9000)
    dist.all_gather_single(whole, whole.chunk(SIZE)[RANK].copy_(own))
    same(whole, torch.cat(everyone))
    dist.gather(own, [part.zero_() for part in parts] if RANK == 1 else None, dst=1)
    same(parts, everyone)
    if hasattr(dist, "gather_single"):
        dist.gather_single(own, whole.zero_() if RANK == 1 else None, dst=1)
        same(whole, torch.cat(everyone))
    row = torch.empty(9000)
    dist.scatter(row, list(own) if RANK == 1 else None, src=1)
    same(row, everyone[1][RANK])
    dist.broadcast(row, src=1)
    same(row, everyone[1][1])

    uneven = [torch.empty(rank) for rank in RANKS]
    dist.all_gather(uneven, own[0, :RANK])
    same(uneven, [everyone[rank][0, :rank] for rank in RANKS])
    rows, expected = torch.empty(SIZE, 9000), torch.stack([tensor[RANK] for tensor in everyone])
    dist.all_to_all_single(rows, own)
    same(rows, expected)
    dist.all_to_all(list(rows.zero_()), list(own))
    same(rows, expected)
    out = torch.empty(SIZE * RANK, 2)
    dist.all_to_all_single(out, torch.full((sum(RANKS), 2), 1.0 * RANK), [RANK] * SIZE, [*RANKS])
    same(out[:, 1], torch.arange(1.0 * SIZE).repeat_interleave(RANK))

    objects = [None] * SIZE
    dist.all_gather_object(objects, {"rank": "x" * RANK})
    assert objects == [{"rank": "x" * rank} for rank in RANKS]
    dist.barrier()


def messages():
    after, before, got = (RANK + 1) % SIZE, (RANK - 1) % SIZE, torch.empty(90_000)
    ring = [dist.P2POp(dist.isend, data(RANK, 90_000), after), dist.P2POp(dist.irecv, got, before)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
        assert work.is_completed()
    same(got, data(before, 90_000))
    if RANK == 0:
        dist.send(torch.tensor([1]), 1, tag=5)
        dist.send(torch.tensor([2]), 1, tag=6)
    elif RANK == 1:
        for tag, value in ((6, 2), (5, 1)):
            number = torch.tensor([0])
            assert (dist.recv(number, 0, tag=tag), number.item()) == (0, value)
    with pytest.raises(NotImplementedError, match="name `src`"):
        dist.recv(got)


def subgroups():
    ends, total = dist.new_group([0, SIZE - 1]), torch.tensor([RANK + 1])
    if RANK in (0, SIZE - 1):
        dist.all_reduce(total, group=ends)
        assert total.item() == SIZE + 1
        dist.destroy_process_group(ends)
    dist.barrier()


def functional():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

    mesh, whole = init_device_mesh("cpu", (SIZE,)), data(0, 2 * SIZE, 5)
    same(distribute_tensor(whole, mesh, [Shard(0)]).full_tensor(), whole)
    summands = DTensor.from_local(whole, mesh, [Partial()])
    same(summands.full_tensor(), whole * SIZE)
    same(summands.redistribute(mesh, [Shard(0)]).to_local() + 0, whole.chunk(SIZE)[RANK] * SIZE)


def again():
    """The second group finds the first one's keys in torchrun's store, unless they were removed."""
    dist.destroy_process_group()
    dist.init_process_group("tensorwire")
    subgroups()


def mismatch():
    with pytest.raises(RuntimeError, match="Mismatch"):
        dist.all_reduce(torch.ones(RANK + 1))
    with pytest.raises(RuntimeError, match="Mismatch"):
        dist.all_reduce(torch.ones(RANK + 1), async_op=True).get_future().wait()
    dist.barrier()


def timeout():
    group = dist.new_group()
    if RANK == 0:
        with pytest.raises(RuntimeError, match="Timeout"):
            dist.all_reduce(torch.ones(1), group=group, async_op=True).wait(timedelta(seconds=0.1))
    dist.barrier()
    with pytest.raises(RuntimeError):
        dist.all_reduce(torch.ones(1), group=group)


def lost_rank():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    loss = model(torch.ones(4)).sum()
    if RANK == 1:
        os._exit(0)
    with pytest.raises(RuntimeError, match=r"PeerLost.*rank 1"):
        loss.backward()
    with pytest.raises(RuntimeError, match="PeerLost"):
        dist.all_reduce(torch.ones(1))


dist.init_process_group("tensorwire", timeout=timedelta(minutes=5))
for check in sys.argv[1:]:
    globals()[check]()
sys.stdout.write(f"{RANK} passed\n")
