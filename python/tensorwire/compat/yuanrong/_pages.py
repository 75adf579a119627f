"""The two page-attention mappings, from layers and block ids to values."""

from typing import Any

from tensorwire._writes import Tracked
from tensorwire.compat.yuanrong import _checks, _tensors
from tensorwire.compat.yuanrong._tensors import Memory
from tensorwire.compat.yuanrong._value import Value

_RANKS = range(2, 5)
_DIMENSION_MAX = 10_240


def layerwise(layer_tensors: list[Any], block_ids: list[int], *, writable: bool) -> list[Value]:
    """One value for each layer, of its named blocks."""
    layers, sizes = _layers(layer_tensors, block_ids, writable)
    return [
        Value(
            [layer.address + i * size for i in block_ids],
            [size] * len(block_ids),
            layer.owner,
            device=layer.device,
            tracked=layer.tracked,
        )
        for layer, size in zip(layers, sizes, strict=True)
    ]


def blockwise(layer_tensors: list[Any], block_ids: list[int], *, writable: bool) -> list[Value]:
    """One value for each block id, of that block in every layer."""
    layers, sizes = _layers(layer_tensors, block_ids, writable)
    pages = [(layer.address, size) for layer, size in zip(layers, sizes, strict=True)]
    device, tracked = layers[0].device, Tracked.of(layer_tensors) if writable else None
    return [
        Value([base + i * size for base, size in pages], sizes, layers, 0, device, tracked)
        for i in block_ids
    ]


def _layers(
    layer_tensors: list[Any], block_ids: list[int], writable: bool
) -> tuple[list[Memory], list[int]]:
    """The checked layers, and the bytes in a block of each."""
    _checks.list_of(int, "block_ids", block_ids)
    layers = _tensors.memories("layer_tensors", layer_tensors, writable=writable)
    if not layers or not block_ids:
        raise ValueError(f"{'block_ids' if layers else 'layer_tensors'} is empty")
    if len(devices := {layer.device for layer in layers}) > 1:
        raise ValueError(f"the layers are on different devices: {', '.join(sorted(devices))}")
    extremes = min(block_ids), max(block_ids)
    for index, layer in enumerate(layers):
        shape = tuple(layer.shape)
        if len(shape) not in _RANKS or max(shape[1:]) > _DIMENSION_MAX or not layer.nbytes:
            raise RuntimeError(
                f"layer {index} has the shape {shape}; it must be [num_blocks, ...] with 1 to 3 "
                f"more dimensions of 1 to {_DIMENSION_MAX}"
            )
        for block_id in extremes:
            if not 0 <= block_id < shape[0]:
                raise RuntimeError(
                    f"block id {block_id} is outside the {shape[0]} blocks of layer {index}"
                )
    return layers, [layer.nbytes // layer.shape[0] for layer in layers]
