"""The device namespace: the memory that this client lends to others. `_reads` fetches it."""

import contextlib
import functools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import tensorwire as tw
from tensorwire.compat.yuanrong import _checks, _stamp, _value
from tensorwire.compat.yuanrong._future import Future, end, ending_on_error
from tensorwire.compat.yuanrong._namespace import Namespace
from tensorwire.compat.yuanrong._value import Value

# An owner hears that a read has ended a moment after its reader does.
_READ_END_WAIT = 0.25


@dataclass(eq=False)
class Copy:
    """Memory of this client that holds a key. It owns its view, so it lives as long as the offer.

    That can be a moment longer than the key does; only an equal stamp shows that it is current.
    """

    key: str
    value: Value
    stamp: int
    sizes: _stamp.Sizes
    taken: Future | None = None

    def view(self) -> tw.View:
        return _stamp.shard(self.value, self, 0, sum(self.value.sizes) + self.stamp)


class Device(Namespace):
    prefix = "yuanrong/device/"

    def __init__(self, peer: tw.Peer) -> None:
        super().__init__(peer)
        self._copies = weakref.WeakValueDictionary[str, Copy]()
        # The copies that reads have left, by their first address.
        self._read_copies = weakref.WeakValueDictionary[int, Copy]()

    def held(self, key: str, stat: tw.Stat | None) -> Copy | None:
        """This client's copy of the value that `stat` describes."""
        copy, header = self._copies.get(key), stat and _stamp.header(stat)
        return copy if copy and header and copy.stamp == header[0] else None

    def add_read_copy(self, copy: Copy) -> None:
        self._copies[copy.key] = self._read_copies[copy.value.addresses[0]] = copy

    def vacate(self, targets: Iterable[Value]) -> None:
        """Stops serving earlier reads from destinations that are about to be filled again."""
        if not self._read_copies:
            return
        found = (self._read_copies.pop(target.addresses[0], None) for target in targets)
        if keys := [copy.key for copy in found if copy and self._copies.get(copy.key) is copy]:
            self._withdraw(keys, grace=0).result()

    def publish(self, keys: list[str], values: list[Value]) -> list[str]:
        repeated = self._repeated(keys, values)
        batch = [pair for pair in zip(keys, values, strict=True) if pair[0] not in repeated]
        ops: list[tw.Op[tw.Receipt]] = []
        with ending_on_error(ops):
            groups = self._groups(batch)
            ops += (self.peer.publish_async(views, meta=meta) for meta, _, views in groups)
            failures = self.failures(ops)
        for _, copies, _ in groups:
            self._copies.update({copy.key: copy for copy in copies if copy.key not in failures})
        return [key for key in keys if key in failures]

    def send(self, keys: list[str], values: list[Value]) -> list[Future]:
        copies = self._repeated(keys, values)
        batch = [pair for pair in zip(keys, values, strict=True) if pair[0] not in copies]
        ops: list[tw.Op[tw.Receipt]] = []
        with ending_on_error(ops):
            groups = self._groups(batch)
            ops += (self.peer.send(views, meta=meta, ttl=None) for meta, _, views in groups)
            self._catch_up()
        refused = {
            key: "another client, or other memory, holds it already"
            for op in ops
            for key, error in self.by_key(op.failures()).items()
            if isinstance(error, (tw.AlreadyExists, tw.Mismatch))
        }
        if refused:
            end(ops)
            raise _checks.failure(refused)
        for op, (_, group, _) in zip(ops, groups, strict=True):
            handoff = _Handoff(op)
            for copy in group:
                copy.taken = handoff.future(copy.key)
                copies[copy.key] = self._copies[copy.key] = copy
        # A key that `publish` offered from the same memory is not waiting for anybody.
        return [copies[key].taken or Future(lambda _: True, list, per_key=True) for key in keys]

    def withdraw(self, keys: list[str]) -> list[str]:
        op = self._withdraw(list(dict.fromkeys(keys)), grace=None)
        with contextlib.suppress(tw.Unavailable):
            self._catch_up()
        if op.wait(_READ_END_WAIT):
            return _checks.batch_rule(keys, self.failures([op]))
        busy = [key for key in keys if not op.wait(0, keys=[self.prefix + key])]
        reason = "it is being read, and is withdrawn when that ends; try again"
        return _checks.batch_rule(keys, dict.fromkeys(busy, reason))

    def _withdraw(self, keys: list[str], grace: float | None) -> tw.Op[tw.Receipt]:
        for key in keys:
            self._copies.pop(key, None)
        return self.peer.withdraw_async(self.names(keys), grace=grace)

    def _catch_up(self) -> None:
        """Returns once the node has answered every earlier request, which it does in order."""
        self.peer.exists([self.prefix])

    def _repeated(self, keys: list[str], values: list[Value]) -> dict[str, Copy]:
        """The keys that this client already offers from the same memory."""
        alike = [
            key
            for key, value in zip(keys, values, strict=True)
            if (copy := self._copies.get(key)) and copy.value.is_same_memory(value)
        ]
        stats = zip(alike, self.peer.stat(self.names(alike)) if alike else [], strict=True)
        return {key: copy for key, stat in stats if (copy := self.held(key, stat))}

    def _groups(
        self, batch: list[tuple[str, Value]]
    ) -> list[tuple[bytes, list[Copy], dict[str, tw.View]]]:
        """For each list of blob sizes in the batch: its `meta`, its copies and their views."""
        stamp, groups = _stamp.new_stamp(), []
        for digest, group in _value.by_digest(batch).items():
            sizes = _stamp.Sizes(self.peer, digest, next(iter(group.values())).sizes)
            copies = [Copy(key, value, stamp, sizes) for key, value in group.items()]
            views = {self.prefix + copy.key: copy.view() for copy in copies}
            groups.append((sizes.meta(stamp), copies, views))
        return groups


class _Handoff:
    """One `send`, as a future for each key."""

    def __init__(self, op: tw.Op[Any]) -> None:
        self._op = op
        # The library lists all failures to report one, so they are kept for the other futures.
        self._failures: dict[str, tw.Error] = {}

    def future(self, key: str) -> Future:
        wait = functools.partial(self._wait, Device.prefix + key)
        return Future(wait, functools.partial(self._result, key), per_key=True)

    def _wait(self, name: str, timeout: float) -> bool:
        try:
            return name in self._failures or self._op.wait(timeout, keys=[name])
        except tw.Error as error:
            self._failures |= {name: error, **self._op.failures()}
            return True

    def _result(self, key: str) -> list[str]:
        if error := self._failures.get(Device.prefix + key):
            raise _checks.failure({key: error})
        return []
