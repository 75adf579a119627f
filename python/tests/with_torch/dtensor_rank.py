"""One of the four ranks of `test_dtensors.py`."""

import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import tensorwire as tw
from tensorwire.torch import fetch_state_dict, publish_state_dict

address, rendezvous, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=4)
line = init_device_mesh("cpu", (4,))
grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
peer = tw.connect(address)
torch.manual_seed(0)


def any_placement_counts_as_its_shard():
    placings = [
        (line, [Shard(0)]),
        (line, [Shard(1)]),
        (line, [Replicate()]),
        (grid, [Shard(0), Shard(1)]),
        (grid, [Shard(0), Shard(0)]),
        (grid, [Replicate(), Shard(1)]),
    ]
    # Even, uneven, and with empty shards.
    wholes = [torch.rand(shape) for shape in [(8, 8), (7, 9), (5, 1), (1, 2)]]
    cases = {f"{i}/{j}": (w, *p) for i, w in enumerate(wholes) for j, p in enumerate(placings)}
    state = {key: distribute_tensor(*case, src_data_rank=None) for key, case in cases.items()}
    publish_state_dict(peer, state | {"plain": wholes[0]}, prefix="placed/")
    assert torch.equal(torch.from_dlpack(peer.get(["placed/plain"])["placed/plain"]), wholes[0])
    for key, (whole, *_) in cases.items():
        for placing in placings:
            expected = distribute_tensor(whole, *placing, src_data_rank=None)
            out = distribute_tensor(torch.zeros_like(whole), *placing, src_data_rank=None)
            receipt = peer.fetch({f"placed/{key}": out})
            assert receipt.bytes == out.to_local().nbytes
            assert torch.equal(out.to_local(), expected.to_local()), (key, placing)


def fsdp_over_tensor_parallelism_gives_the_whole_model():
    def model():
        return torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Linear(8, 5))

    trained, served = model(), model()
    expected = {name: tensor.clone() for name, tensor in trained.state_dict().items()}
    parallelize_module(trained, grid["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(trained, mesh=grid["dp"])
    publish_state_dict(peer, trained, prefix="fsdp/")
    fetch_state_dict(peer, served, prefix="fsdp/")
    assert all(torch.equal(served.state_dict()[name], expected[name]) for name in expected)
    dist.barrier()


def uneven_fsdp_over_tensor_parallelism_moves_both_ways():
    for rows in (50_257, 9, 5, 3):
        trained, served = (torch.nn.Linear(2, rows, bias=False) for _ in range(2))
        expected = trained.weight.detach().clone()
        parallelize_module(trained, grid["tp"], ColwiseParallel())
        fully_shard(trained, mesh=grid["dp"])
        publish_state_dict(peer, trained, prefix=f"uneven{rows}/")
        fetch_state_dict(peer, served, prefix=f"uneven{rows}/")
        assert torch.equal(served.weight, expected), rows
        local = trained.weight.detach().to_local()
        own = local.clone()
        local.zero_()
        fetch_state_dict(peer, trained, prefix=f"uneven{rows}/")
        assert torch.equal(local, own), rows
    dist.barrier()


def every_reader_gets_the_statistics_of_one_rank():
    def model():
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))

    sharded, replicated = model(), model()
    fully_shard(sharded, mesh=line)
    wrapped = DistributedDataParallel(replicated)
    for prefix, trained, replica in [("bn/", sharded, None), ("ddp/", wrapped, True)]:
        for buffer in trained.buffers():
            buffer.fill_(rank)
        publish_state_dict(peer, trained, prefix=prefix, replica=replica)
        dist.barrier()
        seen, everyones = set(), [None] * 4
        for _ in range(5):
            served = model()
            fetch_state_dict(peer, served, prefix=prefix, strict=True)
            seen.update(float(value) for buffer in served.buffers() for value in buffer.view(-1))
        dist.all_gather_object(everyones, seen)
        assert len(set().union(*everyones)) == 1, everyones


def fsdp1_is_loaded_through_its_copies():
    trained, served = (torch.nn.Linear(5, 3) for _ in range(2))
    served = FullyShardedDataParallel(served, device_id=torch.device("cpu"))
    publish_state_dict(peer, trained, prefix="fsdp1/", replica=True)
    fetch_state_dict(peer, served, prefix="fsdp1/", group=dist.group.WORLD)
    assert torch.equal(served.state_dict()["weight"], trained.weight)
    dist.barrier()


def the_job_steps_back_as_one_run():
    whole, step = torch.zeros(8), -1
    for version in (5, 6, 3, 3, 4):
        expected = torch.rand(8)
        state = {"w": distribute_tensor(expected, line, [Shard(0)], src_data_rank=None)}
        publish_state_dict(peer, state, prefix="back/", version=version)
        options = {"prefix": "back/", "newer_than": step, "group": dist.group.WORLD}
        step = fetch_state_dict(peer, {"w": whole}, **options).version
        assert step == version
        assert torch.equal(whole, expected)


def a_partial_sum_is_refused_until_it_is_reduced():
    partial = DTensor.from_local(torch.ones(4), line, [Partial()])
    with pytest.raises(ValueError, match=r"key 'sum'.*redistribute"):
        peer.publish({"sum": partial})
    reduced = partial.redistribute(placements=[Replicate()], async_op=True)
    assert tw.raw(reduced.to_local()).tobytes() == torch.full([4], 4.0).numpy().tobytes()


def a_group_takes_one_version_or_fails_together():
    # Each rank reads a key of its own, as pipeline stages do. Only rank 3's lacks version 2.
    for version in (1, 2)[: 1 if rank == 3 else 2]:
        publish_state_dict(peer, {f"stage{rank}": torch.tensor(version)}, version=version)
    out = {f"stage{rank}": torch.tensor(0)}
    assert fetch_state_dict(peer, out, group=dist.group.WORLD).version == 1
    assert out[f"stage{rank}"] == 1
    with pytest.raises(tw.NotFound):
        fetch_state_dict(peer, out, newer_than=1, wait=0.1 * rank, group=dist.group.WORLD)
    with pytest.raises(tw.Mismatch, match="stage2"):
        fetch_state_dict(
            peer, {"stage2": torch.zeros(3)} if rank == 2 else out, group=dist.group.WORLD
        )


def a_late_rank_delays_its_group_only_by_its_own_lateness():
    if rank == 0:
        time.sleep(2)
        threading.Timer(0.2, peer.publish, [{"late": torch.tensor(5)}]).start()
    started, out = time.monotonic(), torch.tensor(0)
    fetch_state_dict(peer, {"late": out}, wait=60, group=dist.group.WORLD)
    assert out == 5
    assert time.monotonic() - started < 7


any_placement_counts_as_its_shard()
fsdp_over_tensor_parallelism_gives_the_whole_model()
uneven_fsdp_over_tensor_parallelism_moves_both_ways()
every_reader_gets_the_statistics_of_one_rank()
fsdp1_is_loaded_through_its_copies()
the_job_steps_back_as_one_run()
a_partial_sum_is_refused_until_it_is_reduced()
a_group_takes_one_version_or_fails_together()
a_late_rank_delays_its_group_only_by_its_own_lateness()
dist.barrier()
dist.destroy_process_group()
print("passed")
