"""Names of devices, and the streams behind which their memory is used."""

import ctypes
import sys
from array import array
from typing import Any

from tensorwire import _args
from tensorwire._abi import (
    TW_DEVICE_CPU,
    TW_DEVICE_CUDA,
    TW_DEVICE_NPU,
    TW_NO_STREAM,
    lib,
    tw_device,
)
from tensorwire._errors import Unsupported, check

_KINDS = {TW_DEVICE_CUDA: "cuda", TW_DEVICE_NPU: "npu"}
# The attributes under which PyTorch, torch_npu and CuPy keep a stream's handle.
_HANDLES = ("npu_stream", "cuda_stream", "ptr")


def name_of(device: tw_device) -> str:
    if device.device_type == TW_DEVICE_CPU:
        return "cpu"
    return f"{_KINDS[device.device_type]}:{device.device_id}"


def named(value: object) -> bytes:
    """From a name or a `torch.device`. Without an ordinal it is PyTorch's current device, or 0."""
    name = str(value)
    kind = name.partition(":")[0]
    if name in ("cpu", "cpu:0"):
        return b"cpu"
    if kind not in _KINDS.values() and not isinstance(value, str):
        raise Unsupported(f"device {name!r} is not supported; only cpu, cuda and npu are")
    if name in _KINDS.values() and (framework := _framework(name)):
        name = f"{name}:{framework.current_device()}"
    return _args.text(name, "device")


def device_count(kind: str) -> int:
    """How many "cuda" or "npu" devices there are. `Unsupported` says why their runtime is not."""
    count = ctypes.c_uint32()
    check(lib.tw_device_count(_args.text(kind, "kind"), count))
    return count.value


def device_of(address: int) -> str:
    """The device that an address belongs to, such as "cuda:1"; "cpu" if it belongs to none."""
    found = tw_device()
    check(lib.tw_device_of(_args.integer(address, "address", high=2**64 - 1), found))
    return name_of(found)


def _framework(kind: str) -> Any:
    """`torch.cuda` or `torch.npu` once it is in use, and so may have a current stream."""
    module = getattr(sys.modules.get("torch"), kind, None)
    return module if module is not None and module.is_initialized() else None


def has_framework() -> bool:
    return "torch" in sys.modules and bool(_framework("cuda") or _framework("npu"))


def current_stream(device: str) -> int:
    """PyTorch's current stream of a device, or else the default stream."""
    kind, _, ordinal = device.partition(":")
    framework = _framework(kind) if ordinal else None
    return handle_of(framework.current_stream(int(ordinal))) if framework else 0


def handle_of(stream: Any) -> int:
    """From a framework's stream, or its handle. As in DLPack, -1 waits for nothing."""
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        stream = (protocol() if callable(protocol) else protocol)[1]
    handle: Any = next(
        (getattr(stream, name) for name in _HANDLES if hasattr(stream, name)), stream
    )
    if isinstance(handle, bool) or not hasattr(handle, "__index__"):
        raise TypeError(f"stream must be a stream or its handle, not {_args.kind_of(stream)}")
    return _args.integer(handle, "stream", low=-1) % (TW_NO_STREAM + 1)


def by_device(views: "array[int]") -> dict[str, list[int]]:
    """The positions of the views on each accelerator."""
    devices = (tw_device * len(views))()
    check(lib.tw_view_devices(_args.first(views), len(views), devices))
    packed = array("Q", bytes(devices))
    names = {word: name_of(devices[packed.index(word)]) for word in set(packed)}
    return {
        name: [position for position, other in enumerate(packed) if other == word]
        for word, name in names.items()
        if name != "cpu"
    }
