"""A reader's state: which entries are its own memory, which share it, and what code loads them."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

import tensorwire as tw
from tensorwire._weights.entries import PLAIN, Contents, Entry, Part, identity_of, split


def _is_foreign(function: Any) -> bool:
    """PyTorch's own loaders only copy each entry to its place, but for those of quantization."""
    home = getattr(function, "__module__", None) or ""
    return not home.startswith("torch.") or home.startswith("torch.ao.")


def _has_loader(module: Any) -> bool:
    hooks = module._load_state_dict_pre_hooks.values()
    return _is_foreign(module._load_from_state_dict) or any(map(_is_foreign, hooks))


def span(tensor: Any) -> tuple[int, int]:
    """The addresses at which its elements start and end."""
    if tensor.is_contiguous():
        return tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _storage(tensor: Any) -> Hashable:
    """None for a tensor whose memory we cannot fill."""
    try:
        local = tensor if type(tensor) in PLAIN else split(tensor)[0]
        return local.device, local.untyped_storage().data_ptr()
    except (NotImplementedError, TypeError, ValueError, tw.Unsupported):
        return None


@dataclass
class Weight:
    """One piece of the reader's memory, with all the entries that end up in it."""

    entries: list[Entry]
    home: Any
    """The memory that the entries share, if it is a torch tensor."""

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
        if contents.module is not None and _is_foreign(contents.module.load_state_dict):
            self.loaders.append(contents.parts[0])
        hooked = [
            part
            for part in contents.parts
            if any(map(_is_foreign, part.module._load_state_dict_post_hooks.values()))
        ]
        self.has_hooks = bool(self.loaders or hooked)
        self._loaded = tuple(contents.prefix + part.path for part in self.loaders)
        self._hooked = tuple(contents.prefix + part.path for part in hooked)

        self._registered = {
            contents.prefix + path + name: tensor
            for module, _, path in contents.parts
            for name, tensor in (*module._parameters.items(), *module._buffers.items())
            if tensor is not None and not torch.nn.parameter.is_lazy(tensor)
        }
        self._storages = set(map(_storage, self._registered.values())) - {None}
        self.own_memory = {key for key, entry in self.entries.items() if self._is_own_memory(entry)}
        """The keys for which writing the entry is all that loading it would do."""

        weights: dict[Hashable, Weight] = {}
        for entry in self.entries.values():
            home, identity = self._home(entry)
            if identity not in weights:
                weights[identity] = Weight([], home)
            weights[identity].entries.append(entry)
        self.weights = list(weights.values())

    def _is_own_memory(self, entry: Entry) -> bool:
        if self.contents.module is None or entry.memory is None:
            return entry.memory is not None
        is_registered = entry.is_tensor and _storage(entry.memory) in self._storages
        return is_registered and not entry.is_extra_state and not entry.key.startswith(self._loaded)

    def _home(self, entry: Entry) -> tuple[Any, Hashable]:
        """The tensor in which an entry ends up, if that is known, and what tied entries share."""
        if entry.memory is None or (entry.is_extra_state and entry.key not in self.own_memory):
            return None, entry.key
        if not entry.is_tensor:
            return None, entry.identity
        # A copy that `state_dict()` has made is loaded into the tensor of its name.
        named = None if entry.key in self.own_memory else self._registered.get(entry.key)
        if named is not None and _storage(named):
            local, box = split(named)
            if (local.shape, local.dtype) == (entry.memory.shape, entry.memory.dtype):
                return local, identity_of(local, box)
        return entry.memory, entry.identity

    def loader_of(self, key: str) -> Part | None:
        """The innermost module whose own code loads this key."""
        if not key.startswith(self._loaded):
            return None
        around = [p for p in self.loaders if key.startswith(self.contents.prefix + p.path)]
        return max(around, key=lambda part: len(part.path))

    def storage(self) -> Any:
        """One that stands for this copy of the model, and lives as long; None if it has none."""
        tensors = (e for e in self.entries.values() if e.is_tensor and e.memory.numel())
        own = (entry.memory for entry in tensors if entry.key in self.own_memory)
        return next((memory.untyped_storage() for memory in own), None)

    def memory(self) -> set[Hashable]:
        """Names all that loading may write."""
        entries = (entry for entry in self.entries.values() if entry.memory is not None)
        named = {_storage(e.memory) if e.is_tensor else e.identity for e in entries}
        return named | self._storages

    def may_change_afterwards(self, weight: Weight) -> bool:
        return bool(self._hooked) and any(key.startswith(self._hooked) for key in weight.keys)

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
