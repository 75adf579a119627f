"""A reader's state: which entries are its own memory, which share it, and what code loads them."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

import tensorwire as tw
from tensorwire._weights.entries import Contents, Entry, Part, identity_of, split


def _is_foreign(function: Any) -> bool:
    """PyTorch's own loaders only copy each entry to its place, but for those of quantization."""
    home = getattr(function, "__module__", None) or ""
    return not home.startswith("torch.") or home.startswith("torch.ao.")


def _has_loader(module: Any) -> bool:
    hooks = module._load_state_dict_pre_hooks.values()
    return any(map(_is_foreign, [type(module)._load_from_state_dict, *hooks]))


def span(tensor: Any) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _storage(tensor: Any) -> Hashable:
    return tensor.device, tensor.untyped_storage().data_ptr()


@dataclass
class Weight:
    """One piece of the reader's memory, with all the entries that end up in it."""

    entries: list[Entry]
    home: Any
    """That memory, if it is a torch tensor."""

    @property
    def keys(self) -> list[str]:
        return [entry.key for entry in self.entries]


class Target:
    """A reader's state, and what loading it involves."""

    def __init__(self, contents: Contents) -> None:
        self.contents, self.entries = contents, contents.entries()
        if not self.entries:
            raise ValueError("the state dict is empty")
        self.loaders = [part for part in contents.parts if _has_loader(part.module)]
        if contents.module is not None and _is_foreign(type(contents.module).load_state_dict):
            self.loaders.append(contents.parts[0])
        hooked = [
            part
            for part in contents.parts
            if any(map(_is_foreign, part.module._load_state_dict_post_hooks.values()))
        ]
        self.has_hooks = bool(self.loaders or hooked)
        self._loaded = tuple(contents.prefix + part.path for part in self.loaders)
        self._hooked = tuple(contents.prefix + part.path for part in hooked)

        registered = dict(self._registered())
        self._storages = {_storage(local) for local, _ in registered.values()}
        weights: dict[Hashable, Weight] = {}
        for key, entry in self.entries.items():
            home, identity = None, key if entry.memory is None else entry.identity
            if entry.is_tensor:
                # A copy that `state_dict()` has made is loaded into the tensor of its name.
                local, box = registered.get(key, (entry.memory, entry.box))
                if (local.shape, local.dtype) != (entry.memory.shape, entry.memory.dtype):
                    local, box = entry.memory, entry.box
                home, identity = local, identity_of(local, box)
            weights.setdefault(identity, Weight([], home)).entries.append(entry)
        self.weights = list(weights.values())

    def _registered(self) -> Iterator[tuple[str, Any]]:
        for module, _, path in self.contents.parts:
            for name, tensor in (module._parameters | module._buffers).items():
                if tensor is not None and not torch.nn.parameter.is_lazy(tensor):
                    try:
                        yield self.contents.prefix + path + name, split(tensor)
                    except (TypeError, ValueError, tw.Unsupported):
                        continue

    def loader_of(self, key: str) -> Part | None:
        """The innermost module whose own code loads this key."""
        if not key.startswith(self._loaded):
            return None
        around = [p for p in self.loaders if key.startswith(self.contents.prefix + p.path)]
        return max(around, key=lambda part: len(part.path))

    def is_own_memory(self, entry: Entry) -> bool:
        """Whether writing the entry is all that loading it would do."""
        if self.contents.module is None or entry.memory is None:
            return entry.memory is not None
        is_registered = entry.is_tensor and _storage(entry.memory) in self._storages
        return is_registered and not entry.is_extra_state and not entry.key.startswith(self._loaded)

    def memory_id(self) -> Hashable:
        """Tells this copy of the model from another on the same peer."""
        tensors = (e for e in self.entries.values() if e.is_tensor and e.memory.numel())
        return next((entry.identity for entry in tensors if self.is_own_memory(entry)), None)

    def may_change_afterwards(self, weight: Weight) -> bool:
        return any(key.startswith(self._hooked) for key in weight.keys)

    def clusters(self) -> Iterator[list[Weight]]:
        """The weights, grouped so that those of different groups share no byte."""
        spans = defaultdict[Any, list[tuple[int, int, int]]](list)
        for index, weight in enumerate(self.weights):
            if weight.home is not None and weight.home.numel():
                spans[weight.home.device].append((*span(weight.home), index))
            else:
                yield [weight]
        for of_device in spans.values():
            cluster: list[Weight] = []
            reach = 0
            for start, end, index in sorted(of_device):
                if cluster and start >= reach:
                    yield cluster
                    cluster = []
                cluster.append(self.weights[index])
                reach = max(reach, end)
            yield cluster
