"""What a module or a state dict holds, under the names that no wrapper changes."""

import io
import pickle
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

import tensorwire as tw
from tensorwire import _args, _dtensor, _pytorch, _view

State: TypeAlias = torch.nn.Module | Mapping[str, Any]

PLAIN = (torch.Tensor, torch.nn.Parameter)

_COMPILED = "_orig_mod"
# These wrappers take their own names out of a state dict.
_UNNAMED = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_DATA_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
# What a state dict's names show to be no parameter: the statistics of norms, and extra state.
_BUFFER_NAMES = ("running_mean", "running_var", "num_batches_tracked", "_extra_state")


class Part(NamedTuple):
    """A module, and what the names of its entries start with in the state dict and on offer."""

    module: Any
    own_path: str
    path: str


def parts(module: Any, own_path: str = "", path: str = "") -> Iterator[Part]:
    """The module and all inside it, the outer ones first."""
    yield Part(module, own_path, path)
    for name, child in module._modules.items():
        if child is not None:
            own_step = "" if name in _UNNAMED else f"{name}."
            step = "" if name == _wrapped_name(module) else own_step
            yield from parts(child, own_path + own_step, path + step)


def _wrapped_name(module: Any) -> str:
    """That of the child, if data parallelism or `torch.compile` has made this module around it."""
    return "module" if isinstance(module, _DATA_PARALLEL) else _COMPILED


def _only_wraps(module: Any) -> bool:
    """Whether it is a wrapper that adds nothing to the state, or to loading it."""
    if _wrapped_name(module) not in module._modules or len(module._modules) > 1:
        return False
    hooks = [hooks for name, hooks in vars(module).items() if "state_dict" in name]
    return type(module).__module__.startswith("torch.") and not any(
        [module._parameters, module._buffers, *hooks]
    )


@dataclass
class Entry:
    key: str
    own_name: str
    value: Any
    memory: Any
    """A plain torch tensor, other memory that a peer takes, or None if it has none to offer."""
    box: _dtensor.Box | None
    is_buffer: bool

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.memory, torch.Tensor)

    @property
    def needs_copy(self) -> bool:
        """Whether it has no memory that holds its values as they are."""
        return self.memory is None or (self.is_tensor and _pytorch.is_unresolved(self.memory))

    @property
    def is_extra_state(self) -> bool:
        return self.key.endswith("_extra_state")

    @property
    def identity(self) -> Hashable:
        """Equal for entries that are tied."""
        return identity_of(self.memory, self.box) if self.is_tensor else id(self.value)

    @property
    def as_view(self) -> tw.View:
        """For memory that is no torch tensor."""
        return _view._view_of(self.memory, f"key {self.key!r}")

    def view(self, memory: object) -> object:
        """Memory of this entry's local shape, in its place."""
        return memory if self.box is None else tw.shard(memory, self.box.origin, self.box.of)


def identity_of(local: Any, box: _dtensor.Box | None) -> Hashable:
    # Tensors without elements all have the same address.
    address = local.data_ptr() if local.numel() else id(local)
    place = box and (box.origin, box.of)
    signs = local.is_conj(), local.is_neg()
    return local.device, address, local.dtype, local.shape, local.stride(), signs, place


def split(tensor: Any) -> tuple[Any, _dtensor.Box | None]:
    """The plain tensor that holds this rank's elements, and their box if it is a `DTensor`."""
    local, box = tensor, None
    if type(tensor) not in PLAIN:
        box = _dtensor.box_of(tensor) if _pytorch.is_dtensor(type(tensor)) else None
        local = _pytorch.unwrap(tensor if box is None else box.local)
    _pytorch.check_memory(local)
    return local, box


def compact(tensor: Any) -> Any:
    """Each element once: the first entry of every dimension that was expanded."""
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.size(axis) > 1:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


class Contents:
    """One call of `state_dict()`, or a given state dict."""

    def __init__(self, state: State, prefix: str) -> None:
        _args.text(prefix, "prefix")
        self.prefix = prefix
        self.module: Any = None
        self.state: Any = state
        self.parts: list[Part] = []
        if isinstance(state, torch.nn.Module):
            while _only_wraps(state):
                state = state._modules[_wrapped_name(state)]
            self.module, self.state = state, state.state_dict()
            self.parts = list(parts(state))
        if not isinstance(self.state, Mapping):
            raise TypeError(f"state must be a module or a state dict, not {_args.kind_of(state)}")

        paths = {part.own_path: part.path for part in self.parts}
        self.own_names: dict[str, str] = {}
        for own_name in self.state:
            _args.text(own_name, f"name {own_name!r}")
            key = prefix + _name_on_offer(own_name, paths)
            if (other := self.own_names.setdefault(key, own_name)) != own_name:
                raise ValueError(f"{other!r} and {own_name!r} would both be the key {key!r}")

    def entries(self) -> dict[str, Entry]:
        buffers = {
            self.prefix + p.path + name for p in self.parts for name, _ in p.module._buffers.items()
        }
        # `state_dict()` leaves this mark. In a mapping made by hand, an object is a mistake.
        has_objects = self.module is not None or hasattr(self.state, "_metadata")
        found = {}
        for key, own_name in self.own_names.items():
            value = self.state[own_name]
            try:
                memory, box = _memory(value, has_objects or key.endswith("_extra_state"))
            except (TypeError, ValueError, tw.Unsupported) as cause:
                raise type(cause)(f"key {key!r}: {cause}") from None
            is_buffer = memory is None or key in buffers or key.endswith(_BUFFER_NAMES)
            found[key] = Entry(key, own_name, value, memory, box, is_buffer)
        return found


def _name_on_offer(own_name: str, paths: dict[str, str]) -> str:
    if not paths:
        return ".".join(step for step in own_name.split(".") if step != _COMPILED)
    end = len(own_name)
    while own_name[: (end := own_name.rfind(".", 0, end)) + 1] not in paths:
        pass
    return paths[own_name[: end + 1]] + own_name[end + 1 :]


def _memory(value: Any, may_be_object: bool) -> tuple[Any, _dtensor.Box | None]:
    if not isinstance(value, torch.Tensor):
        return (None if may_be_object and not isinstance(value, tw.View) else value), None
    if torch.nn.parameter.is_lazy(value):
        return None, None
    try:
        return split(value)
    except TypeError:
        # Sparse and quantized tensors travel as objects. One rank's part of a tensor cannot.
        if may_be_object and not type(value).__module__.startswith("torch.distributed"):
            return None, None
        raise


def serialize(entry: Entry) -> bytes:
    if torch.nn.parameter.is_lazy(entry.value):
        raise ValueError(f"key {entry.key!r} is not initialized yet; run the module once")
    file = io.BytesIO()
    try:
        torch.save(entry.value, file)
    except (pickle.PicklingError, AttributeError, TypeError) as cause:
        raise TypeError(f"key {entry.key!r} cannot be saved: {cause}") from cause
    return file.getvalue()


def deserialize(key: str, saved: bytes, own: Entry | None) -> Any:
    """Loads only the classes that PyTorch counts as safe, or that our `own` entry has too."""

    def classes(saved: bytes) -> set[str]:
        return set(torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(saved)))

    try:
        unknown = classes(saved)
        if unknown and own is not None and own.memory is None:
            unknown -= classes(serialize(own))
        if unknown:
            raise tw.Unsupported(
                f"key {key!r} holds {', '.join(sorted(unknown))}, which this state does not; "
                "allow that with torch.serialization.add_safe_globals"
            )
        return torch.load(io.BytesIO(saved), map_location="cpu", weights_only=False)
    except pickle.UnpicklingError as cause:
        raise tw.Unsupported(f"key {key!r} cannot be loaded: {cause}") from cause
