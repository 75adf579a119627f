"""Finds the box of the whole tensor that this rank's part of a `DTensor` covers."""

import math
import sys
from typing import Any, NamedTuple

from tensorwire._pytorch import unwrap


class Box(NamedTuple):
    """This rank's part of a `DTensor`."""

    local: Any
    origin: tuple[int, ...]
    of: tuple[int, ...]
    replicated: bool


def box_of(dtensor: Any) -> Box:
    mesh, of = dtensor.device_mesh, tuple(dtensor.shape)
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise ValueError("this rank is not in the DTensor's mesh")
    origin, shape = [0] * len(of), list(of)
    replicated = False
    # For each axis, the mesh dimensions that split it, outermost first.
    splits: list[list[int]] = [[] for _ in of]
    for mesh_dim, placement in reversed(list(enumerate(dtensor.placements))):
        if placement.is_replicate():
            replicated |= mesh.size(mesh_dim) > 1
        elif placement.is_partial() or not hasattr(placement, "dim"):
            raise ValueError(f"the DTensor is placed as {placement}; redistribute it first")
        else:
            splits[placement.dim].insert(_depth(dtensor, mesh_dim, splits[placement.dim]), mesh_dim)
    for axis, mesh_dims in enumerate(splits):
        for mesh_dim in mesh_dims:
            # As `torch.chunk` splits: the last chunks are short or empty.
            chunk = -(-shape[axis] // mesh.size(mesh_dim))
            start = min(chunk * coordinate[mesh_dim], shape[axis])
            origin[axis] += start
            shape[axis] = min(chunk, shape[axis] - start)
    with sys.modules["torch"].no_grad():
        local = unwrap(dtensor.to_local())
    if local.numel() == 0 == math.prod(shape):
        local = local.reshape(shape)
    if list(local.shape) != shape:
        raise ValueError(
            f"the DTensor's local shape is {tuple(local.shape)}, but its placements give "
            f"{tuple(shape)}; pass tw.shard(local, origin, of) instead"
        )
    return Box(local, tuple(origin), of, replicated)


def _depth(dtensor: Any, mesh_dim: int, later: list[int]) -> int:
    """How many of the later mesh dimensions split this one's axis before it does.

    FSDP over tensor parallelism says so with a strided shard, whose factor is their product.
    """
    mesh, placement = dtensor.device_mesh, dtensor.placements[mesh_dim]
    factor = getattr(placement, "split_factor", 1)
    sizes = [mesh.size(other) for other in later]
    even = dtensor.shape[placement.dim] % (math.prod(sizes) * mesh.size(mesh_dim)) == 0
    for depth in range(len(later) + 1):
        if math.prod(sizes[:depth]) == factor and (even or depth == 0):
            return depth
    raise ValueError(f"the shard of a DTensor placed as {dtensor.placements} is not one box")
