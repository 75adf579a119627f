"""Trains a small model with `DistributedDataParallel`, and prints a digest of its weights.

torchrun --standalone --nproc-per-node 2 examples/ddp.py tensorwire
"""

import hashlib
import sys

import torch
import torch.distributed as dist
from torch import nn

if torch.__version__ < (2, 14):  # Later ones find the backend by its name.
    import tensorwire.distributed  # noqa: F401


def main(backend: str) -> None:
    dist.init_process_group(backend)
    # Each rank has its own data, and its own first weights until DDP sends out those of rank 0.
    torch.manual_seed(dist.get_rank())
    layers = nn.Linear(32, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU()
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers, nn.Linear(512, 1)))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9), []
    for _ in range(30):
        batch = torch.randn(64, 32)
        loss = nn.functional.mse_loss(model(batch), batch.sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    digest = hashlib.sha256(weights.tobytes()).hexdigest()[:16]
    summary = f"rank {dist.get_rank()}: loss {losses[0]:.2f} to {losses[-1]:.2f}, weights {digest}"
    print(f"{summary}\n", end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
