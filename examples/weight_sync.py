"""Four trainer ranks update three replicas of two ranks each, which are split on another axis.

The trainer's ranks are staggered: while the replicas read one step, three ranks have already
published the next. Each replica checks every step against its own replay of the training.
Needs torch, safetensors and huggingface_hub.
"""

import argparse
import tempfile
from functools import partial

import torch
import torch.distributed as dist
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import launch
import tensorwire as tw
from tensorwire.torch import fetch_state_dict, publish_state_dict

TRAINER_RANKS, REPLICAS, REPLICA_RANKS = 4, 3, 2
WAIT = 300.0


def load_shards(path: str, rendezvous: str, rank: int, size: int, axis: int) -> dict[str, DTensor]:
    """Joins a process group, and gives this rank's part of the checkpoint."""
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=size)
    mesh = init_device_mesh("cpu", (size,))
    return {
        name: distribute_tensor(whole, mesh, [Shard(axis)], src_data_rank=None)
        for name, whole in load_file(path).items()
    }


def train(weights: dict[str, DTensor], step: int) -> None:
    """Stands in for an optimizer: it changes every element in place, and can be replayed."""
    for weight in weights.values():
        weight.to_local().add_(step / 1024)


def trainer(address: str, path: str, rendezvous: str, steps: int, rank: int) -> None:
    weights = load_shards(path, rendezvous, rank, TRAINER_RANKS, axis=0)
    replicas = [f"served/{replica}" for replica in range(REPLICAS)]
    with tw.connect(address) as peer:
        for step in range(1, steps + 1):
            train(weights, step)
            if step > 1 and rank == step % TRAINER_RANKS:
                # This rank lags until all replicas have read the step before.
                peer.get(replicas, version=step - 1, wait=WAIT)
            # Snapshots let training go on at once. The newest two stay on offer.
            publish_state_dict(peer, weights, prefix="model/", version=step)
            dist.barrier()
        if rank == 0:
            peer.get(replicas, version=steps, wait=WAIT)
        dist.barrier()
    dist.destroy_process_group()


def replica(address: str, path: str, rendezvous: str, steps: int, number: int, rank: int) -> None:
    replayed = load_shards(path, rendezvous, rank, REPLICA_RANKS, axis=-1)
    weights = {name: torch.zeros_like(weight) for name, weight in replayed.items()}
    own_bytes = sum(weight.to_local().nbytes for weight in weights.values())
    with tw.connect(address) as peer:
        reports = []
        for step in range(1, steps + 1):
            receipt = fetch_state_dict(
                peer,
                weights,
                prefix="model/",
                newer_than=step - 1,
                wait=WAIT,
                group=dist.group.WORLD,
            )
            train(replayed, step)
            equal = all(torch.equal(weights[n].to_local(), replayed[n].to_local()) for n in weights)
            if not equal or (receipt.version, receipt.bytes) != (step, own_bytes):
                raise SystemExit(f"step {step} went wrong: version {receipt.version}, {equal=}")
            if rank == 0:
                reports.append(peer.send({f"served/{number}": b""}, version=step))
        for op in reports:
            op.result()
    print(f"replica {number} rank {rank}: equal at all {steps} steps, {own_bytes} bytes a step")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    path, steps = hf_hub_download(options.model, "model.safetensors"), options.steps

    with tw.Node() as node, tempfile.TemporaryDirectory() as folder:
        jobs = {}
        for rank in range(TRAINER_RANKS):
            job = partial(trainer, node.address, path, f"{folder}/trainer", steps, rank)
            jobs[f"trainer rank {rank}"] = job
        for number in range(REPLICAS):
            for rank in range(REPLICA_RANKS):
                job = partial(
                    replica, node.address, path, f"{folder}/{number}", steps, number, rank
                )
                jobs[f"replica {number} rank {rank}"] = job
        launch.run(jobs)


if __name__ == "__main__":
    main()
