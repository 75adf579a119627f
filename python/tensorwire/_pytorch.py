"""Finds the memory of PyTorch tensors.

torch is never imported here: whoever passes one of its tensors has imported it already.
"""

import functools
import itertools
import operator
import sys
from collections.abc import Sequence
from typing import Any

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


@functools.lru_cache
def is_plain(kind: type) -> bool:
    return is_tensor(kind) and not is_wrapper(kind)


def _is_core(kind: type) -> bool:
    return kind in sys.modules["torch"].Tensor.__mro__


def unwrap(tensor: Any) -> Any:
    """The plain tensor inside the result of a collective. Other wrappers are refused."""
    if not is_wrapper(type(tensor)):
        return tensor
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        return tensor.wait()
    raise TypeError(f"{type(tensor).__name__} wraps other tensors; pass those instead")


def inside(wrapper: Any) -> Any:
    """What a `DTensor` or the result of a collective wraps. None for other wrappers."""
    return getattr(wrapper, "_local_tensor" if is_dtensor(type(wrapper)) else "elem", None)


def is_unresolved(tensor: Any) -> bool:
    """Whether it is lazily conjugated or negated, so that its memory does not hold its values."""
    return bool(tensor.is_conj() or tensor.is_neg())


def check(tensor: Any) -> None:
    """Raises the reason why a plain tensor cannot be used, if there is one."""
    check_memory(tensor)
    if is_unresolved(tensor):
        raise ValueError(
            "the tensor is lazily conjugated or negated, so its memory does not hold its values; "
            "call resolve_conj() and resolve_neg()"
        )


def check_memory(tensor: Any) -> None:
    """Raises unless a plain tensor has memory that its strides describe."""
    if tensor.device.type not in ("cpu", "cuda", "npu"):
        raise Unsupported(f"the tensor is on device '{tensor.device}', and not on cpu, cuda or npu")
    if has_private_format(tensor):
        raise TypeError(
            "the tensor has a private NPU format; convert it with npu_format_cast(t, 2)"
        )
    if tensor.is_nested or tensor.is_quantized or str(tensor.layout) != "torch.strided":
        raise TypeError("sparse, nested and quantized tensors are not supported; pass their parts")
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
