"""One of the four ranks of `test_dtensors.py`."""

import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tensorwire as tw
from tensorwire.torch import fetch_state_dict, publish_state_dict

address, meeting, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=4)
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
a_partial_sum_is_refused_until_it_is_reduced()
a_group_takes_one_version_or_fails_together()
a_late_rank_delays_its_group_only_by_its_own_lateness()
dist.barrier()
dist.destroy_process_group()
print("passed")
