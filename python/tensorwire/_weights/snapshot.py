"""Copies of a state dict's entries, in memory that readers on this machine map."""

from typing import Any

import torch

import tensorwire as tw
from tensorwire._weights.entries import Entry, compact, serialize


def snapshot(entry: Entry, dtype: Any) -> object:
    """The view to offer. As `Module.to` does, it casts only floating-point weights."""
    if entry.memory is None:
        return tw.raw(serialize(entry))
    cast = None if entry.is_extra_state else dtype
    if entry.is_tensor:
        return entry.view(_of_tensor(entry.memory.detach(), cast))
    view = entry.as_view
    copy = tw.raw(_of_view(view, None)) if view.is_raw else _of_view(view, cast)
    return copy if view.shape == view.whole_shape else tw.shard(copy, view.origin, view.whole_shape)


def _of_tensor(tensor: Any, cast: Any) -> object:
    source = compact(tensor)
    copy = tw.empty(source.shape, cast if cast and source.is_floating_point() else source.dtype)
    filled = torch.from_dlpack(copy).copy_(source)
    return copy if source is tensor else filled.expand(tensor.shape)


def _of_view(view: tw.View, cast: Any) -> object:
    copy = tw.empty(view.shape, view.dtype)
    view._copy_to(copy.address, copy.nbytes)
    own = getattr(torch, view.dtype, None)
    if cast and own not in (None, cast) and own.is_floating_point:
        return _of_tensor(torch.from_dlpack(copy), cast)
    return copy
