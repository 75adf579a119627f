"""Reads of the device namespace: look each key up, check its sizes, then fetch that very value.

Each key goes its own way, so that one which is absent or mismatched holds up no other.
"""

import ctypes
import functools
import itertools
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

import tensorwire as tw
from tensorwire import _devices
from tensorwire.compat.yuanrong import _checks, _stamp
from tensorwire.compat.yuanrong._device import Copy, Device
from tensorwire.compat.yuanrong._future import Future, end
from tensorwire.compat.yuanrong._value import Value

RECEIVE_WAIT = 20.0
# Looks at a key, once its wait has run out, that each find it written anew.
_LATE_ATTEMPTS_MAX = 8
# Each view costs a request, which the owner answers by walking all of the key's blobs. So up to
# this many unwanted bytes between two ranges are read too, into spare memory.
_BRIDGED_BYTES_MAX = 64 << 10


@dataclass(eq=False)
class _Want:
    """One key, and every destination that the call has for it."""

    key: str
    targets: list[Value] = field(default_factory=list)
    views: list[tw.View] = field(default_factory=list)
    copy: Copy | None = None
    """Set if the destination will serve other readers."""
    late_attempts: int = 0


def get(
    device: Device, keys: list[str], values: list[Value], wait: float, *, relay: bool
) -> list[str]:
    read = _Read(device, keys, values, wait, leaves_copies=relay)
    read.run()
    return _checks.batch_rule(keys, read.failures)


def receive(device: Device, keys: list[str], values: list[Value]) -> list[Future]:
    read = _Read(device, keys, values, RECEIVE_WAIT, leaves_copies=False)
    threading.Thread(target=read.run, name="tensorwire-dev-recv", daemon=True).start()
    return [read.future(key) for key in keys]


def _refuse_overlap(keys: list[str], values: list[Value]) -> None:
    """Keys that arrive late are fetched in ops of their own, which the library cannot compare."""
    blobs = sorted(
        (value.device, address, size, key)
        for key, value in zip(keys, values, strict=True)
        for address, size in zip(value.addresses, value.sizes, strict=True)
    )
    for (device, start, size, key), (on, later, _, other) in itertools.pairwise(blobs):
        if on == device and later < start + size:
            raise RuntimeError(f"the destinations of the keys {key!r} and {other!r} overlap")


class _Read:
    def __init__(
        self,
        device: Device,
        keys: list[str],
        values: list[Value],
        wait: float,
        *,
        leaves_copies: bool,
    ) -> None:
        _refuse_overlap(keys, values)
        self._device, self._peer, self._queue = device, device.peer, device.peer.queue()
        self._deadline = time.monotonic() + wait
        self._open = {key: _Want(key) for key in keys}
        for key, value in zip(keys, values, strict=True):
            self._open[key].targets.append(value)
        self._leaves_copies = leaves_copies
        # The read may run on a thread of its own, whose current stream is not the caller's.
        first, *others = {value.device for value in values}
        self._stream = None if others or first == "cpu" else _devices.current_stream(first)
        self._sizes: dict[bytes, _stamp.Sizes] = {}
        self._running: dict[tw.Op[tw.Receipt], list[_Want]] = {}
        self._changed = threading.Condition()
        self.failures: dict[str, object] = {}

    def run(self) -> None:
        """Returns once every key has ended."""
        reason: object = "the read was interrupted"
        try:
            self._look_up(list(self._open.values()))
            while self._running:
                self._look_up([want for op in self._queue.poll(None) for want in self._ended(op)])
        except tw.Error as error:
            reason = error.with_traceback(None)
        finally:
            end(list(self._running))
            self._running.clear()
            self._sizes.clear()
            for want in list(self._open.values()):
                self._end(want, reason)

    def future(self, key: str) -> Future:
        wait, result = functools.partial(self._wait, key), functools.partial(self._result, key)
        return Future(wait, result, per_key=True)

    def _wait(self, key: str, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: key not in self._open, timeout)

    def _result(self, key: str) -> list[str]:
        if key in self.failures:
            raise _checks.failure({key: self.failures[key]})
        return []

    def _end(self, want: _Want, failure: object = None) -> None:
        if failure is not None:
            self.failures[want.key] = failure
        elif want.copy:
            self._device.add_read_copy(want.copy)
        with self._changed:
            del self._open[want.key]
            self._changed.notify_all()

    def _time_left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def _look_up(self, wants: list[_Want]) -> None:
        if not wants:
            return
        ready, absent = [], []
        stats = self._peer.stat(self._device.names(want.key for want in wants))
        for want, stat in zip(wants, stats, strict=True):
            want.views, want.copy = [], None
            if stat is None:
                absent.append(want)
            elif (refusal := self._plan(want, stat)) or not want.views:
                self._end(want, refusal)
            else:
                ready.append(want)
        self._device.vacate(target for want in ready for target in want.targets)
        self._fetch([want for want in ready if want.copy], wait=0)
        self._fetch([want for want in ready if not want.copy], wait=0)
        probe = [_stamp.matching_nothing()] if absent else []
        for want in absent:
            want.views = probe
            self._wait_for(want, "nobody offers it")

    def _plan(self, want: _Want, stat: tw.Stat) -> object:
        """Sets the views to fetch, or gives the reason why the key fails."""
        header = _stamp.header(stat)
        if header is None:
            return "its blob sizes are unknown; delete it and set it again"
        stamp, digest = header
        try:
            sizes = _stamp.source_sizes(self._peer, stat, want.targets[0])
        except (tw.NotFound, tw.Withdrawn, tw.PeerLost) as error:
            return f"its holders have gone: {error}"
        held = self._device.held(want.key, stat)
        for target in want.targets:
            is_part = target.src_offset or target.sizes != sizes
            if is_part and (misfit := _misfit(target, sizes)):
                return misfit
            if held and held.value.addresses == target.addresses and not target.src_offset:
                continue  # The destination is this client's copy, perhaps the last there is.
            if is_part:
                want.views += _parts(target, sizes, stat.nbytes)
            elif not held and not stat.sent and self._leaves_copies and len(want.targets) == 1:
                if digest not in self._sizes:
                    self._sizes[digest] = _stamp.Sizes(self._peer, digest, sizes)
                want.copy = Copy(want.key, target, stamp, self._sizes[digest])
                want.views.append(want.copy.view())
            else:
                whole = _stamp.shard(target, target.owner, 0, stat.nbytes)
                want.views.append(whole)
        return None

    def _fetch(self, wants: list[_Want], wait: float) -> None:
        if not wants:
            return
        batch = [(Device.prefix + want.key, view) for want in wants for view in want.views]
        relay = wants[0].copy is not None
        op = self._peer.fetch_async(
            batch, wait=wait, relay=relay, stream=self._stream, partial=True, queue=self._queue
        )
        self._running[op] = wants

    def _wait_for(self, want: _Want, absence: object) -> None:
        """Waits in an op of its own, whose end tells that this key is there."""
        if wait := self._time_left():
            self._fetch([want], wait)
        else:
            self._end(want, absence)

    def _ended(self, op: tw.Op[tw.Receipt]) -> list[_Want]:
        """Gives the keys to look up again."""
        failures, again = self._device.failures([op]), []
        for want in self._running.pop(op):
            error = failures.get(want.key)
            if isinstance(error, tw.NotFound):
                self._wait_for(want, error)
            elif not isinstance(error, tw.Mismatch):
                self._end(want, error)
            elif want.late_attempts < _LATE_ATTEMPTS_MAX:
                want.late_attempts += not self._time_left()
                again.append(want)
            else:
                self._end(want, "it was deleted and set again each time that it was looked up")
        return again


def _misfit(target: Value, sizes: list[int]) -> str | None:
    if len(target.sizes) != len(sizes):
        return f"it has {len(sizes)} blobs, but its destination has {len(target.sizes)}"
    for index, (wanted, size) in enumerate(zip(target.sizes, sizes, strict=True)):
        if target.src_offset + wanted > size:
            return (
                f"{wanted} bytes at offset {target.src_offset} lie outside its blob {index} "
                f"of {size} bytes"
            )
    return None


def _parts(target: Value, sizes: list[int], of: int) -> Iterable[tw.View]:
    """Views of the range that the destination wants of each blob."""
    starts = list(itertools.accumulate(sizes[:-1], initial=target.src_offset))
    gaps = [size - wanted for size, wanted in zip(sizes, target.sizes, strict=True)]
    breaks = [index + 1 for index, gap in enumerate(gaps[:-1]) if gap > _BRIDGED_BYTES_MAX]
    for first, stop in itertools.pairwise([0, *breaks, len(sizes)]):
        addresses, lengths, spare = [target.addresses[first]], [target.sizes[first]], None
        if stop > first + 1:
            position, spare = _spare(sum(gaps[first : stop - 1]), target.device)
            for index, gap in enumerate(gaps[first : stop - 1], first + 1):
                addresses += position, target.addresses[index]
                lengths += gap, target.sizes[index]
                position += gap
        part = Value(addresses, lengths, device=target.device, tracked=target.tracked)
        yield _stamp.shard(part, (target.owner, spare), starts[first], of)


def _spare(nbytes: int, device: str) -> tuple[int, object]:
    """An address, and what keeps it alive."""
    if device == "cpu":
        buffer = ctypes.create_string_buffer(nbytes)
        return ctypes.addressof(buffer), buffer
    tensor = tw.empty(nbytes, "uint8", device)
    return tensor.address, tensor
