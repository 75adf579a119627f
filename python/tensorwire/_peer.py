"""A peer with its verbs, and the groups that it joins.

Each blocking verb does what its `_async` twin does, followed by `result()`.
"""

from __future__ import annotations

import builtins
import ctypes
import functools
import time
from collections.abc import Iterable, Mapping
from typing import TypeVar, overload

from tensorwire import _args, _devices, _process, _results
from tensorwire._abi import lib
from tensorwire._args import Batch
from tensorwire._errors import check
from tensorwire._group import UINT32_MAX, GroupVerbs
from tensorwire._handle import Handle
from tensorwire._insight import OpInfo, peer_ops
from tensorwire._native import native
from tensorwire._op import Op, Queue
from tensorwire._receipt import Receipt
from tensorwire._reservation import Reservation, ReserveOp, start_reserve
from tensorwire._results import NodeInfo, Stat, Stats, Tensors
from tensorwire._selectors import Selector
from tensorwire._store import IfExists, Pins, Slots, put_params
from tensorwire._view import Layers, View, register

T = TypeVar("T")


class Peer(Handle):
    """A client of a node, from `connect`. It is thread-safe, and dropping it closes it.

    Times are seconds, and None means no limit. A batch raises the class of its first failed key;
    with `partial=True` it returns, and lists the failures in its result. Device memory is read or
    written after the work that is queued on `stream`, by default the framework's current one.
    """

    __slots__ = ("_connected_ns", "contact", "id")
    _free = lib.tw_peer_free
    id: str
    contact: str
    """Text that tells another peer how to reach this one, as its `source`. It holds no secret."""

    def __init__(self) -> None:
        raise TypeError("peers come from tw.connect")

    def publish(
        self,
        batch: Batch,
        *,
        version: int = 0,
        replica: bool = False,
        meta: bytes = b"",
        listed: bool = True,
        stream: object = None,
        partial: bool = False,
    ) -> Receipt:
        """Offers memory by reference until it is withdrawn. Leave it unchanged meanwhile.

        `replica` promises that any other offer of this key and version holds equal bytes. `meta`
        is up to 1,024 bytes that `stat` returns. Unless it is `listed`, the directory does not hear
        of it: readers name this peer's `contact` as their `source`, and no leader is needed.
        """
        return native.publish(self, None, partial, batch, stream, version, replica, meta, listed)

    def publish_async(
        self,
        batch: Batch,
        *,
        version: int = 0,
        replica: bool = False,
        meta: bytes = b"",
        listed: bool = True,
        stream: object = None,
        partial: bool = False,
        queue: Queue | None = None,
    ) -> Op[Receipt]:
        """Starts `publish`."""
        op: Op[Receipt] = Op(self, partial=partial, frees=True)
        return op._begin(queue, native.publish, batch, stream, version, replica, meta, listed)

    def send(
        self,
        batch: Batch,
        *,
        ttl: float | None = 600.0,
        version: int = 0,
        replica: bool = False,
        meta: bytes = b"",
        listed: bool = True,
        stream: object = None,
        partial: bool = False,
        queue: Queue | None = None,
    ) -> Op[Receipt]:
        """Offers memory for one hand-off, and never blocks. Leave it unchanged until the op ends.

        A key succeeds once its readers have fetched or skipped it, and is a `Timeout` after `ttl`.
        The hand-off goes on if the op is dropped.
        """
        op: Op[Receipt] = Op(self, partial=partial, frees=True)
        return op._begin(queue, native.send, batch, stream, version, replica, meta, listed, ttl)

    def fetch(
        self,
        batch: Batch,
        *,
        wait: float | None = 10.0,
        version: int | None = None,
        readers: int = 1,
        relay: bool = False,
        source: str | None = None,
        stream: object = None,
        partial: bool = False,
    ) -> Receipt:
        """Fills the tensors in place, waiting up to `wait` for offers that cover them.

        Without a `version`, each key is read at its own newest complete one. `readers` is how many
        peers fetch or skip a sent key. With `relay`, each tensor is then offered as a replica,
        until it is withdrawn or the same key is fetched into it again. `source` is the `contact` of
        the one peer to ask, and to wait at, in place of the directory.
        """
        return native.fetch(
            self, None, partial, batch, stream, wait, version, readers, relay, source
        )

    def fetch_async(
        self,
        batch: Batch,
        *,
        wait: float | None = 10.0,
        version: int | None = None,
        readers: int = 1,
        relay: bool = False,
        source: str | None = None,
        stream: object = None,
        partial: bool = False,
        queue: Queue | None = None,
    ) -> Op[Receipt]:
        """Starts `fetch`. Keep the op, or give it a queue: dropping it cancels it."""
        op: Op[Receipt] = Op(self, partial=partial)
        return op._begin(queue, native.fetch, batch, stream, wait, version, readers, relay, source)

    def get(
        self,
        keys: Iterable[str],
        *,
        wait: float | None = 10.0,
        version: int | None = None,
        readers: int = 1,
        relay: bool = False,
        source: str | None = None,
        device: object = "cpu",
        partial: bool = False,
    ) -> Tensors:
        """`fetch` into new tensors on `device`, by key. Raw offers come as flat uint8."""
        return self.get_async(
            keys,
            wait=wait,
            version=version,
            readers=readers,
            relay=relay,
            source=source,
            device=device,
            partial=partial,
        ).result()

    def get_async(
        self,
        keys: Iterable[str],
        *,
        wait: float | None = 10.0,
        version: int | None = None,
        readers: int = 1,
        relay: bool = False,
        source: str | None = None,
        device: object = "cpu",
        partial: bool = False,
        queue: Queue | None = None,
    ) -> Op[Tensors]:
        """Starts `get`. Keep the op, or give it a queue: dropping it cancels it."""
        op, place = Op(self, (), _results.tensors, partial=partial), _devices.named(device).decode()
        return op._begin(queue, native.get, keys, wait, version, readers, relay, source, place)

    def skip(
        self,
        keys: Iterable[str],
        *,
        readers: int = 1,
        wait: float | None = 10.0,
        version: int | None = None,
        source: str | None = None,
        partial: bool = False,
    ) -> Receipt:
        """Counts as a reader of sent keys without reading them, also if they arrive within `wait`.

        It returns once that is recorded, not after the whole wait.
        """
        return native.skip(self, None, partial, keys, wait, version, readers, source)

    def skip_async(
        self,
        keys: Iterable[str],
        *,
        readers: int = 1,
        wait: float | None = 10.0,
        version: int | None = None,
        source: str | None = None,
        partial: bool = False,
        queue: Queue | None = None,
    ) -> Op[Receipt]:
        """Starts `skip`."""
        op: Op[Receipt] = Op(self, partial=partial)
        return op._begin(queue, native.skip, keys, wait, version, readers, source)

    def put(
        self,
        batch: Batch,
        *,
        version: int = 0,
        meta: bytes = b"",
        if_exists: IfExists = "replace",
        evictable: bool = False,
        ttl: float | None = None,
        wait: float | None = 10.0,
        require: Selector | None = None,
        prefer: Selector | None = None,
        copies: int = 1,
        stream: object = None,
        partial: bool = False,
    ) -> Receipt:
        """Copies tensors into the node's store, where they outlive this peer.

        A key that exists is replaced atomically, kept, or an `AlreadyExists`. A value stays until
        it is deleted, `ttl` runs out or, if `evictable`, its room is needed. A key that finds no
        room within `wait` is an `OutOfMemory`. With `require` or `prefer`, as in `reserve`, the
        batch goes to a node that matches, and not simply to this peer's own. With `copies`, each
        value is stored on that many nodes, and is a `Timeout` if there are fewer within `wait`.
        """
        params = put_params(version, meta, if_exists, evictable, ttl, wait, require, prefer, copies)
        return native.put(self, None, partial, batch, stream, params)

    def put_async(
        self,
        batch: Batch,
        *,
        version: int = 0,
        meta: bytes = b"",
        if_exists: IfExists = "replace",
        evictable: bool = False,
        ttl: float | None = None,
        wait: float | None = 10.0,
        require: Selector | None = None,
        prefer: Selector | None = None,
        copies: int = 1,
        stream: object = None,
        partial: bool = False,
        queue: Queue | None = None,
    ) -> Op[Receipt]:
        """Starts `put`. It goes on if the op is dropped. Leave the memory unchanged meanwhile."""
        params = put_params(version, meta, if_exists, evictable, ttl, wait, require, prefer, copies)
        op: Op[Receipt] = Op(self, partial=partial, frees=True)
        return op._begin(queue, native.put, batch, stream, params)

    def create(
        self, sizes: Mapping[str, int], *, wait: float | None = 10.0, partial: bool = False
    ) -> Slots:
        """Reserves a slot of so many bytes for each key, to fill in place and then commit."""
        return self.create_async(sizes, wait=wait, partial=partial).result()

    def create_async(
        self,
        sizes: Mapping[str, int],
        *,
        wait: float | None = 10.0,
        partial: bool = False,
        queue: Queue | None = None,
    ) -> Op[Slots]:
        """Starts `create`. Keep the op, or give it a queue: dropping it cancels it."""
        if not isinstance(sizes, Mapping):
            raise TypeError(
                f"sizes must map keys to numbers of bytes, not be {_args.kind_of(sizes)}"
            )
        lengths, wait_ns = _args.naturals(sizes.values(), "sizes"), _args.nanoseconds(wait, "wait")
        op = Op(self, tuple(sizes), lambda ended: Slots(ended, self, wait), partial=partial)
        arguments = _args.c_keys(op.keys), _args.first(lengths), len(lengths), wait_ns
        return op._start(lib.tw_peer_create_async, arguments, queue, detach=False)

    def pin(
        self,
        keys: Iterable[str],
        *,
        wait: float | None = 10.0,
        version: int | None = None,
        partial: bool = False,
    ) -> Pins:
        """As `get`, but a whole value in this machine's store comes in place, read-only.

        It stays valid and unchanged while anything refers to it, even if it is replaced or
        deleted, or this peer closes. A write through PyTorch changes only that torch tensor.
        """
        return self.pin_async(keys, wait=wait, version=version, partial=partial).result()

    def pin_async(
        self,
        keys: Iterable[str],
        *,
        wait: float | None = 10.0,
        version: int | None = None,
        partial: bool = False,
        queue: Queue | None = None,
    ) -> Op[Pins]:
        """Starts `pin`. Keep the op, or give it a queue: dropping it cancels it."""
        return Op(self, (), Pins, partial=partial)._begin(queue, native.pin, keys, wait, version)

    def withdraw(
        self, keys: Iterable[str], *, version: int | None = None, grace: float | None = 1.0
    ) -> Receipt:
        """Ends this peer's offers, of one version or all. Afterwards the memory is yours again.

        Readers in flight get `grace` to finish. A key that is not offered is no error.
        """
        return native.withdraw(self, None, False, keys, version, grace)

    def withdraw_async(
        self,
        keys: Iterable[str],
        *,
        version: int | None = None,
        grace: float | None = 1.0,
        queue: Queue | None = None,
    ) -> Op[Receipt]:
        """Starts `withdraw`. Cancelling it cuts the grace short."""
        op: Op[Receipt] = Op(self, frees=True)
        return op._begin(queue, native.withdraw, keys, version, grace)

    def delete(self, keys: Iterable[str], *, version: int | None = None) -> Receipt:
        """Removes keys from every source, of one version or all. A missing key is no error."""
        return native.delete(self, None, False, keys, version)

    def delete_async(
        self, keys: Iterable[str], *, version: int | None = None, queue: Queue | None = None
    ) -> Op[Receipt]:
        """Starts `delete`."""
        op: Op[Receipt] = Op(self, frees=True)
        return op._begin(queue, native.delete, keys, version)

    def exists(
        self, keys: Iterable[str], *, version: int | None = None, hold: float = 0.0
    ) -> builtins.list[bool]:
        """For each key, whether it is offered completely, at `version` or at any.

        Stored values that exist are not evicted for `hold`.
        """
        return native.exists(self, None, False, keys, version, hold)

    def exists_async(
        self,
        keys: Iterable[str],
        *,
        version: int | None = None,
        hold: float = 0.0,
        queue: Queue | None = None,
    ) -> Op[builtins.list[bool]]:
        """Starts `exists`."""
        return Op(self, (), _results.existence)._begin(queue, native.exists, keys, version, hold)

    def stat(
        self, keys: Iterable[str], *, version: int | None = None
    ) -> builtins.list[Stat | None]:
        """Describes each key, or gives None for one that nobody offers."""
        return self.stat_async(keys, version=version).result()

    def stat_async(
        self, keys: Iterable[str], *, version: int | None = None, queue: Queue | None = None
    ) -> Op[builtins.list[Stat | None]]:
        """Starts `stat`."""
        return Op(self, (), _results.stats_of_keys)._begin(queue, native.stat, keys, version)

    def list(self, prefix: str = "") -> builtins.list[Stat]:
        """Describes the keys that start with `prefix`, sorted."""
        return self.list_async(prefix).result()

    def list_async(
        self, prefix: str = "", *, queue: Queue | None = None
    ) -> Op[builtins.list[Stat]]:
        """Starts `list`."""
        op = Op(self, (), _results.listing)
        return op._start(lib.tw_peer_list_async, [_args.text(prefix, "prefix")], queue)

    def nodes(self) -> builtins.list[NodeInfo]:
        """Describes the live nodes, the leader first."""
        return self.nodes_async().result()

    def nodes_async(self, *, queue: Queue | None = None) -> Op[builtins.list[NodeInfo]]:
        """Starts `nodes`."""
        return Op(self, (), _results.nodes)._start(lib.tw_peer_nodes_async, (), queue)

    def reserve(
        self,
        *,
        require: Selector | None = None,
        prefer: Selector | None = None,
        resources: Mapping[str, float] | None = None,
        count: int = 1,
        wait: float | None = 10.0,
    ) -> Reservation:
        """Holds `count` slots of `resources` each, until they are released or this peer ends.

        `require` and `prefer` map label keys to `In`, `NotIn`, `Exists` or `DoesNotExist`. Of the
        nodes that match `require` and have room, those that match all of `prefer` go first. It
        waits for a release or a new node, and the `Timeout` after `wait` says why no node fits.
        """
        return start_reserve(self, require, prefer, resources, count, wait, None).result()

    def reserve_async(
        self,
        *,
        require: Selector | None = None,
        prefer: Selector | None = None,
        resources: Mapping[str, float] | None = None,
        count: int = 1,
        wait: float | None = 10.0,
        queue: Queue | None = None,
    ) -> ReserveOp:
        """Starts `reserve`. Keep the op, or give it a queue: dropping it cancels it."""
        return start_reserve(self, require, prefer, resources, count, wait, queue)

    def group(self, name: str, *, rank: int, size: int, wait: float | None = 60.0) -> Group:
        """Joins the group `name`, waiting up to `wait` for its other ranks.

        `Timeout` names the ranks that are missing. A rank that is taken is `AlreadyExists`, and
        sizes that differ are `Mismatch`. A peer may be in many groups.
        """
        return self.group_async(name, rank=rank, size=size, wait=wait).result()

    def group_async(
        self,
        name: str,
        *,
        rank: int,
        size: int,
        wait: float | None = 60.0,
        queue: Queue | None = None,
    ) -> Op[Group]:
        """Starts `group`. Keep the op, or give it a queue: dropping it cancels it."""
        group = Group.__new__(Group)
        arguments = (
            _args.text(name, "name"),
            _args.integer(rank, "rank", high=UINT32_MAX),
            _args.integer(size, "size", high=UINT32_MAX),
            _args.nanoseconds(wait, "wait"),
            group._id,
        )
        op = group._joining(self, owns_peer=False)
        return op._start(lib.tw_peer_group_async, arguments, queue, detach=False)

    @overload
    def register(self, layers: builtins.list[T] | tuple[T, ...]) -> Layers: ...
    @overload
    def register(self, layers: object) -> View: ...
    def register(self, layers: object) -> View:
        """Prepares a paged cache once: a list of layers of one dtype and shape, or one tensor.

        `kv[i]` and `blocks(kv, ids)` of the result then cost only their ids.
        """
        join = functools.partial(lib.tw_peer_register, self._id)
        if isinstance(layers, (list, tuple)):
            return register(layers, join)
        return register([layers], join)[0]

    def queue(self) -> Queue:
        """A new completion queue, for the `queue=` of any verb that gives an op."""
        self.stats()  # Raises if the peer is closed.
        return Queue()

    def stats(self) -> Stats:
        """The peer's present state, and the bytes that it has moved."""
        return _results.peer_stats(self._id)

    def ops(self) -> builtins.list[OpInfo]:
        """The ops in flight of this peer and its groups, oldest first, and whom each waits for."""
        return peer_ops(self._id)

    def close(self) -> None:
        """Ends running ops with `Closed` and revokes all offers, so no memory is in use afterwards.

        Closing again, or in a forked child, does nothing.
        """
        _process.interruptibly(lambda: lib.tw_peer_close(self._id))
        _process.release_now()

    def __enter__(self) -> Peer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorwire.Peer {self.id}>"

    def _connected(self) -> Peer:
        """Completes a peer whose handle the library has just written."""
        _process.close_at_exit(self, is_node=False)
        number, contact = ctypes.c_uint64(), ctypes.c_char_p()
        check(lib.tw_peer_id(self._id, number))
        check(lib.tw_peer_contact(self._id, contact))
        self.contact = (contact.value or b"").decode()
        self.id, self._connected_ns = _results.format_id(number.value), time.time_ns()
        return self


class Group(GroupVerbs):
    """Ranks 0 to `size - 1`, from `init` or `Peer.group`. Thread-safe; dropping it closes it.

    The two sides of an exchange must agree on the dtype and the number of elements, but not on the
    shape. All ranks post collectives in one order. Ranks that disagree all get `Mismatch`, and may
    go on. A collective that is cancelled or loses a rank fails on every rank, as do all later ones.

    Device memory is used after the work on `stream`, by default the framework's current one.
    Dropping the op of a `recv_async` cancels it. Those of the other verbs go on.
    """

    __slots__ = ("_owns_peer", "name", "peer")
    _free = lib.tw_group_free
    _owns_peer: bool
    name: str
    peer: Peer

    def __init__(self) -> None:
        raise TypeError("groups come from tw.init or peer.group")

    def close(self) -> None:
        """Leaves the group, ends its running ops with `Closed`, and closes a peer of `init`.

        Closing again, or in a forked child, does nothing.
        """
        _process.interruptibly(lambda: lib.tw_group_close(self._id))
        if self._owns_peer:
            self.peer.close()
        _process.release_now()

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorwire.Group {self.name!r}, rank {self.rank} of {self.size}>"

    def _joining(self, peer: Peer, *, owns_peer: bool) -> Op[Group]:
        """The op for the call that makes this group's handle."""
        self.peer, self._owns_peer = peer, owns_peer

        def joined(_: _results.Ended) -> Group:
            name, rank, size = ctypes.c_char_p(), ctypes.c_uint32(), ctypes.c_uint32()
            check(lib.tw_group_name(self._id, name))
            check(lib.tw_group_rank(self._id, rank))
            check(lib.tw_group_size(self._id, size))
            self.name, self.rank, self.size = (name.value or b"").decode(), rank.value, size.value
            return self

        return Op(peer, (), joined)
