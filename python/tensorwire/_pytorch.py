"""Finds the memory of PyTorch tensors, and the box that a `DTensor` covers.

torch is never imported here: whoever passes one of its tensors has imported it already.
"""

import itertools
import math
import operator
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorwire._errors import Unsupported

# An alias of the storage. Unlike the tensor itself it is unaffected by `module.to()`, which swaps
# a parameter's storage and frees the old one.
_alias = operator.attrgetter("data")
# ACL's formats NCHW, NHWC, ND and NCDHW.
_PLAIN = (0, 1, 2, 30)


def has_private_format(tensor: Any) -> bool:
    """Whether an NPU has tiled its memory, which its strides do not show."""
    npu = sys.modules.get("torch_npu")
    return bool(npu and tensor.device.type == "npu" and npu.get_npu_format(tensor) not in _PLAIN)


def is_tensor(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_dtensor(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def is_wrapper(kind: type) -> bool:
    """Whether this tensor subclass has no memory of its own, whatever pointer it exports."""
    return any("__torch_dispatch__" in vars(base) for base in kind.__mro__ if not _is_core(base))


def _is_core(kind: type) -> bool:
    return kind in sys.modules["torch"].Tensor.__mro__


def unwrap(tensor: Any) -> Any:
    """The plain tensor inside the result of a collective. Other wrappers are refused."""
    if not is_wrapper(type(tensor)):
        return tensor
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        return tensor.wait()
    raise TypeError(f"{type(tensor).__name__} wraps other tensors; pass those instead")


def check(tensor: Any) -> None:
    """Raises the reason why a plain tensor cannot be used, if there is one."""
    if tensor.device.type not in ("cpu", "cuda", "npu"):
        raise Unsupported(f"the tensor is on device '{tensor.device}', and not on cpu, cuda or npu")
    if has_private_format(tensor):
        raise TypeError(
            "the tensor has a private NPU format; convert it with npu_format_cast(t, 2)"
        )
    if tensor.is_nested or tensor.is_quantized or str(tensor.layout) != "torch.strided":
        raise TypeError("sparse, nested and quantized tensors are not supported; pass their parts")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(
            "the tensor is lazily conjugated or negated, so its memory does not hold its values; "
            "call resolve_conj() and resolve_neg()"
        )
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError("the tensor's storage has been freed")


def capsules(tensors: Sequence[Any]) -> list[object]:
    """Unversioned capsules of plain tensors, with no Python code run for each."""
    torch = sys.modules["torch"]
    if any(map(torch.Tensor.is_conj, tensors)) or any(map(torch.Tensor.is_neg, tensors)):
        raise ValueError("a tensor is lazily conjugated or negated")
    if "torch_npu" in sys.modules and any(map(has_private_format, tensors)):
        raise ValueError("a tensor has a private format")
    # A slice of a freed storage, as FSDP leaves them, exports a small address instead of null.
    sizes = map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, tensors))
    if any(map(torch.Tensor.numel, itertools.compress(tensors, map(operator.not_, sizes)))):
        raise ValueError("a tensor's storage has been freed")
    return list(map(torch.utils.dlpack.to_dlpack, map(_alias, tensors)))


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
