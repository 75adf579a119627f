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


class _Split(NamedTuple):
    """What one dimension of the mesh does to an axis."""

    ranks: int
    position: int
    factor: int
    """Above 1 for a strided shard: the number of parts that later dimensions have made first."""


def box_of(dtensor: Any) -> Box:
    mesh, of = dtensor.device_mesh, tuple(dtensor.shape)
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise ValueError("this rank is not in the DTensor's mesh")
    replicated = False
    splits: list[list[_Split]] = [[] for _ in of]
    for mesh_dim, placement in enumerate(dtensor.placements):
        if placement.is_replicate():
            replicated |= mesh.size(mesh_dim) > 1
        elif placement.is_partial() or not hasattr(placement, "dim"):
            raise ValueError(f"the DTensor is placed as {placement}; redistribute it first")
        else:
            factor = getattr(placement, "split_factor", 1)
            splits[placement.dim].append(_Split(mesh.size(mesh_dim), coordinate[mesh_dim], factor))
    with sys.modules["torch"].no_grad():
        local = unwrap(dtensor.to_local())

    # The two layouts agree but for some uneven sizes, where the local shape tells which this is.
    layouts = [
        [layout(size, of_axis) for size, of_axis in zip(of, splits, strict=True)]
        for layout in (_as_nested, _as_placed)
    ]
    fitting = [axes for axes in layouts if _fits(axes, local)]
    if not fitting:
        raise ValueError(
            f"the DTensor's local shape is {tuple(local.shape)}, but its placements give "
            f"{_shape(layouts[1])}; pass tw.shard(local, origin, of) instead"
        )
    axes = fitting[0]
    if not local.numel():
        local = local.reshape(_shape(axes))
    elif axes != fitting[-1] or any(len(runs) != 1 for runs in axes):
        raise ValueError(f"the shard of a DTensor placed as {dtensor.placements} is not one box")
    return Box(local, tuple(runs[0].start if runs else 0 for runs in axes), of, replicated)


def _shape(axes: list[list[range]]) -> tuple[int, ...]:
    return tuple(sum(map(len, runs)) for runs in axes)


def _fits(axes: list[list[range]], local: Any) -> bool:
    return _shape(axes) == tuple(local.shape) or local.numel() == 0 == math.prod(_shape(axes))


def _chunk(runs: list[range], chunks: int, index: int) -> list[range]:
    """As `torch.chunk` splits the indices in `runs`: the last chunks are short or empty."""
    size = -(-sum(map(len, runs)) // chunks)
    start, chunk = size * index, []
    for run in runs:
        if part := run[max(start, 0) : max(start + size, 0)]:
            chunk.append(part)
        start -= len(run)
    return chunk


def _as_placed(size: int, splits: list[_Split]) -> list[range]:
    """This rank's indices on an axis as `distribute_tensor` makes them, one split after another."""
    runs = [range(size)]
    for ranks, position, factor in splits:
        parts = (_chunk(runs, factor, part) for part in range(factor))
        runs = [run for part in parts for run in _chunk(part, ranks, position)]
    joined: list[range] = []
    for run in runs:
        is_next = joined and joined[-1].stop == run.start
        joined.append(range(joined.pop().start, run.stop) if is_next else run)
    return joined


def _as_nested(size: int, splits: list[_Split]) -> list[range]:
    """The same as FSDP makes them, which splits what tensor parallelism has split before."""
    order: list[_Split] = []
    for split in reversed(splits):
        products = [math.prod(s.ranks for s in order[:depth]) for depth in range(len(order) + 1)]
        if split.factor not in products:
            return _as_placed(size, splits)
        order.insert(products.index(split.factor), split._replace(factor=1))
    return _as_placed(size, order)
