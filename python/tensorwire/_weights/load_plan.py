"""How one version gets into a reader's state: in place where that is right, else through a copy.

An entry is fetched in place if it is the module's own memory, no other entry shares that memory,
and no code of the module has a say in loading it. The others are staged, and are checked before
anything changes. `load_state_dict` runs last, if the module needs it.
"""

import inspect
from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

import torch

import tensorwire as tw
from tensorwire._errors import batch_error
from tensorwire._weights.entries import Entry, compact, deserialize, split
from tensorwire._weights.target import Target, Weight, span


@dataclass(frozen=True)
class Offered:
    """One version, as the directory and its manifests describe it."""

    version: int
    stats: dict[str, tw.Stat]
    """The stats of the keys that are complete, and that the state has or may take."""
    tie_of: dict[str, str]
    """For a key that the trainer ties to others, the first of them."""
    objects: frozenset[str]


def _has_same_bits(left: Any, right: Any) -> bool:
    values = (tensor.resolve_conj().resolve_neg() for tensor in (left, right))
    # A view as bytes needs a last stride of 1, which a new axis has.
    return bool(torch.equal(*(value.unsqueeze(-1).view(torch.uint8) for value in values)))


def _stand_in(home: Any, memory: Any, start: int) -> Any:
    """What `home` would be if the bytes from the address `start` on were those of `memory`."""
    offset = (home.data_ptr() - start) // home.element_size()
    view = memory.view(home.dtype).as_strided(home.shape, home.stride(), offset)
    view = view.conj() if home.is_conj() else view
    return torch._neg_view(view) if home.is_neg() else view


def _write(target: Any, source: Any) -> None:
    target = compact(target.detach())
    target.copy_(source[tuple(slice(size) for size in target.shape)])


class LoadPlan:
    """The plan for one version. Making it raises if the listing shows that the state cannot fit."""

    def __init__(self, target: Target, offered: Offered) -> None:
        self._target, self._offered = target, offered
        self.relayable: dict[str, object] = {}
        """The batch that is fetched in place and then stays as it landed."""
        self.in_place: dict[str, object] = {}
        """The rest of what is fetched in place."""
        self.staged: dict[str, object] = {}
        # By staged key: the plain tensor that it lands in, and what is loaded from that.
        self._scratch: dict[str, Any] = {}
        self._values: dict[str, Any] = {}
        # Entries that are not fetched in place, each with the key whose bytes it takes.
        self._sources: dict[str, str] = {}
        # Staged keys that end in shared or expanded memory, with that memory.
        self._shared: list[list[tuple[str, Any]]] = []
        self.unexpected: list[str] = []
        """The names that the module was given and has not taken."""

        self._misfits = self._check_fit()
        for cluster in target.clusters():
            self._plan(cluster)
        for key in offered.stats.keys() - target.entries.keys():
            self._stage(key, None)

    def _check_fit(self) -> set[str]:
        """Gives the keys that are not offered as the state has them, but that it may yet take."""
        misfits, failures = set(), dict[str, tw.Error]()
        for key, stat in self._offered.stats.items():
            entry, is_object = self._target.entries.get(key), key in self._offered.objects
            if entry is None or entry.memory is None or is_object:
                misfits.add(key)
                if entry and not self._may_be_replaced(entry):
                    failures[key] = tw.Mismatch(f"key {key!r} is a tensor on only one side")
            elif (spec := _spec(entry)) and not stat.raw and spec != (stat.dtype, stat.shape):
                misfits.add(key)
                may_resize = spec[0] == stat.dtype and self._target.loader_of(key) and not entry.box
                if not may_resize and not self._may_be_replaced(entry):
                    theirs, ours = f"{stat.dtype}{list(stat.shape)}", f"{spec[0]}{list(spec[1])}"
                    failures[key] = tw.Mismatch(f"key {key!r} is offered as {theirs}, not {ours}")
        if failures:
            raise batch_error(failures)
        return misfits

    def _may_be_replaced(self, entry: Entry) -> bool:
        """Whether it takes whatever the trainer has in its place."""
        is_mutable = isinstance(self._target.contents.state, MutableMapping)
        return is_mutable and (entry.memory is None or entry.is_extra_state)

    def _plan(self, cluster: list[Weight]) -> None:
        shared = []
        for weight in cluster:
            # One name for each tensor of the trainer. Names that it lacks take the first.
            names, stats = dict[str, Entry](), self._offered.stats
            for entry in weight.entries:
                if entry.key in stats:
                    names.setdefault(self._offered.tie_of.get(entry.key, entry.key), entry)
            first = next(iter(names.values()))
            is_expanded = weight.home is not None and compact(weight.home) is not weight.home
            is_shared = len(cluster) > 1 or len(names) > 1 or is_expanded
            is_own = self._target.own_memory.issuperset(weight.keys)
            if is_own and not (is_shared or first.needs_copy or first.key in self._misfits):
                changes = self._target.may_change_afterwards(weight)
                (self.in_place if changes else self.relayable)[first.key] = first.view(first.memory)
                continue
            for entry in names.values():
                self._stage(entry.key, entry)
                if is_shared and entry.key not in self._misfits:
                    shared.append((entry.key, weight.home))
            for entry in weight.entries:
                tie = self._offered.tie_of.get(entry.key, entry.key)
                self._sources[entry.key] = names.get(tie, first).key
        if shared:
            self._shared.append(shared)

    def _stage(self, key: str, entry: Entry | None) -> None:
        stat = self._offered.stats[key]
        if entry and entry.is_tensor and key not in self._misfits:
            value = torch.empty_like(entry.value, memory_format=torch.contiguous_format)
            self._scratch[key] = split(value)[0]
            self.staged[key] = entry.view(self._scratch[key])
        else:
            device = entry.memory.device if entry and entry.is_tensor else "cpu"
            value = torch.empty(stat.shape, dtype=getattr(torch, stat.dtype), device=device)
            self.staged[key] = self._scratch[key] = value
        self._values[key] = value

    def check(self) -> None:
        """Raises if what was staged cannot be loaded. The state is still untouched."""
        for key in self._offered.objects & self._values.keys():
            saved = tw.raw(self._scratch[key]).tobytes()
            self._values[key] = deserialize(key, saved, self._target.entries.get(key))
        for shared in self._shared:
            self._check_agreement(shared)

    def _check_agreement(self, shared: list[tuple[str, Any]]) -> None:
        """Writes keys that share memory into a stand-in for it, and sees that each survives."""
        spans = [span(home) for _, home in shared]
        # No dtype is wider than this, so each tensor stays aligned in the stand-in.
        start = min(first for first, _ in spans) // 16 * 16
        size = -(-(max(end for _, end in spans) - start) // 16) * 16
        memory = torch.empty(size, dtype=torch.uint8, device=shared[0][1].device)
        views = {key: _stand_in(home, memory, start) for key, home in shared}

        def survives(key: str, *later: str) -> bool:
            for written in later:
                _write(views[written], self._scratch[written])
            return _has_same_bits(views[key], self._scratch[key])

        survives(shared[0][0], *views)
        for key in (key for key in views if not survives(key)):
            if not survives(key, key):
                message = f"key {key!r} is expanded here, but its entries differ at the trainer"
            else:
                other = next(other for other in views if not survives(key, key, other))
                message = f"keys {key!r} and {other!r} are tied here, but differ at the trainer"
            raise batch_error({key: tw.Mismatch(message)})

    def load(self) -> None:
        """Puts what was staged in its place, once the rest has landed."""
        target, contents = self._target, self._target.contents
        given: dict[str, Any] = {}
        for key, source in self._sources.items():
            entry = target.entries[key]
            if key in target.own_memory and source not in self._misfits:
                with torch.inference_mode(entry.memory.is_inference()):
                    _write(entry.memory, self._scratch[source])
            else:
                given[entry.own_name] = self._values[source]
        own_names = set(given)
        for key in self._values.keys() - target.entries.keys():
            if part := target.loader_of(key):
                name = part.own_path + key.removeprefix(contents.prefix + part.path)
                given[name] = self._values[key]
        if contents.module is None:
            if given:
                contents.state.update(given)
        elif given or target.has_hooks:
            self._load_module(given, own_names)

    def _load_module(self, given: dict[str, Any], own_names: set[str]) -> None:
        contents = self._target.contents
        # The entries that have landed are copied onto themselves, which PyTorch skips.
        contents.state.update(given)
        load = contents.module.load_state_dict
        try:
            inspect.signature(load).bind(contents.state, strict=False)
        except TypeError:
            options = {}
        else:
            options = {"strict": False}
        try:
            result = load(contents.state, **options)
        except RuntimeError as cause:
            raise tw.Mismatch(
                f"the module refuses version {self._offered.version}: {cause}"
            ) from cause
        self.unexpected = list(getattr(result, "unexpected_keys", ()))
        if ignored := sorted(own_names.intersection(self.unexpected)):
            raise tw.Mismatch(
                f"state_dict() gives a copy under {ignored[0]!r}, which load_state_dict ignores"
            )


def _spec(entry: Entry) -> tuple[str, tuple[int, ...]] | None:
    """The dtype and whole shape that it takes; None for raw bytes."""
    if entry.is_tensor:
        shape = entry.box.of if entry.box else tuple(entry.memory.shape)
        return str(entry.memory.dtype).removeprefix("torch."), shape
    view = entry.as_view
    return None if view.is_raw else (view.dtype, view.whole_shape)
