"""What verbs return, and how it is read from an ended op."""

import ctypes
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorwire import _abi, _args
from tensorwire._abi import TW_OK, TW_PENDING, lib
from tensorwire._errors import Error, check, error_of
from tensorwire._native import native
from tensorwire._receipt import Receipt
from tensorwire._tensor import Allocation, Tensor, tensor_of

TRANSPORTS: list[str] = [
    name.decode()
    for name in itertools.takewhile(bool, map(lib.tw_transport_name, itertools.count()))
]


class Tensors(dict[str, Tensor]):
    """The result of `Peer.get`: a dict of the keys that succeeded, with the batch's `receipt`."""

    receipt: Receipt

    @property
    def failures(self) -> dict[str, Error]:
        """The error of each key that failed; empty unless the call had `partial=True`."""
        return self.receipt.failures


@dataclass(frozen=True, slots=True)
class Stat:
    """One version of a key: the named one, else the newest complete one, else the newest."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    version: int
    complete: bool
    """Whether the offers cover the whole tensor."""
    sources: int
    """Offers of this version: shards and replicas."""
    raw: bool
    sent: bool
    """Whether it was offered by `send`."""
    stored: bool
    """Whether it lies in a store."""
    meta: bytes
    versions: tuple[int, ...]
    """The newest 64 complete versions, ascending."""


@dataclass(frozen=True, slots=True)
class NodeInfo:
    """One node, with the peers that have connected to it, and the use of its store."""

    id: str
    address: str
    host: str
    leader: bool
    peers: int
    keys: int
    """Keys in the whole cluster; 0 unless it leads."""
    store_bytes: int
    store_used_bytes: int
    spill_bytes: int
    spill_used_bytes: int
    values: int
    """Values in its store, spilled ones included."""
    labels: dict[str, str] = field(hash=False)
    resources: dict[str, float] = field(hash=False)
    """The totals."""
    free: dict[str, float] = field(hash=False)
    """What reservations leave of them."""


@dataclass(frozen=True, slots=True)
class TransportStats:
    """What a peer has moved over one transport. The last four add up to `received_bytes`."""

    sent_bytes: int
    received_bytes: int
    inline_bytes: int
    mapped_bytes: int
    readv_bytes: int
    streamed_bytes: int


@dataclass(frozen=True, slots=True)
class NicStats:
    """What a peer has done on one RDMA port. `packed_bytes` are part of `read_bytes`."""

    read_bytes: int
    packed_bytes: int
    requests: int
    doorbells: int
    registrations: int
    failures: int


@dataclass(frozen=True, slots=True)
class Stats:
    """A peer's standing offers, running ops and links, and its bytes by transport and in all."""

    offers: int
    ops: int
    links: int
    transports: dict[str, TransportStats]
    sent_bytes: int
    received_bytes: int
    nics: dict[str, NicStats]


class Ended(NamedTuple):
    """An op that has ended."""

    op: ctypes.c_uint64
    keys: Sequence[str]
    summary: _abi.tw_receipt
    failures: dict[str, Error]


def format_id(number: int) -> str:
    """A peer's or node's id, as logs and error messages spell it."""
    return f"{number:016x}"


def failures(op: ctypes.c_uint64, keys: Sequence[str]) -> dict[str, Error]:
    """The keys that have failed so far. A repeated key has its first error."""
    statuses = _args.zeros(len(keys), "i")
    check(lib.tw_op_statuses(op, len(keys), _args.first(statuses, ctypes.c_int32)))
    found: dict[str, Error] = {}
    entry = _abi.tw_key_receipt()
    for index, status in enumerate(statuses):
        if status not in (TW_OK, TW_PENDING) and keys[index] not in found:
            check(lib.tw_op_key(op, index, entry))
            found[keys[index]] = error_of(status, entry.message)
    return found


def tensors(ended: Ended) -> Tensors:
    found = Tensors()
    found.receipt = native.receipt(ended.op, ended.keys, True)
    for index, key in enumerate(ended.keys):
        if key not in ended.failures:
            allocation = Allocation()
            check(lib.tw_op_tensor(ended.op, index, allocation._id))
            found[key] = tensor_of(allocation)
    return found


def existence(ended: Ended) -> list[bool]:
    found: list[bool] = native.existence(ended.op, ended.keys, True)
    return found


def _stat(op: ctypes.c_uint64, index: int) -> Stat | None:
    stat = _abi.tw_stat()
    check(lib.tw_op_stat(op, index, stat))
    if not stat.found:
        return None
    return Stat(
        key=stat.key.decode(),
        dtype=_args.dtype_name(stat.dtype),
        shape=tuple(stat.shape[: stat.ndim]),
        nbytes=stat.len_bytes,
        version=stat.version,
        complete=bool(stat.complete),
        sources=stat.sources,
        raw=bool(stat.raw),
        sent=bool(stat.sent),
        stored=bool(stat.stored),
        meta=ctypes.string_at(stat.meta, stat.meta_len_bytes) if stat.meta_len_bytes else b"",
        versions=tuple(stat.versions[: stat.version_count]),
    )


def stats_of_keys(ended: Ended) -> list[Stat | None]:
    return [_stat(ended.op, index) for index in range(len(ended.keys))]


def listing(ended: Ended) -> list[Stat]:
    return [stat for i in range(ended.summary.listed_count) if (stat := _stat(ended.op, i))]


def _node(op: ctypes.c_uint64, index: int, node: _abi.tw_node_info) -> NodeInfo:
    labels, resources, free = {}, {}, {}
    key, value = ctypes.c_char_p(), ctypes.c_char_p()
    total, left = ctypes.c_double(), ctypes.c_double()
    for position in range(node.label_count):
        check(lib.tw_op_node_label(op, index, position, key, value))
        labels[(key.value or b"").decode()] = (value.value or b"").decode()
    for position in range(node.resource_count):
        check(lib.tw_op_node_resource(op, index, position, key, total, left))
        name = (key.value or b"").decode()
        resources[name], free[name] = total.value, left.value
    names = format_id(node.id), node.address.decode(), node.host.decode()
    role = bool(node.leader), node.peers, node.keys
    store = node.store_bytes, node.store_used_bytes, node.spill_bytes, node.spill_used_bytes
    return NodeInfo(*names, *role, *store, node.values, labels, resources, free)


def nodes(ended: Ended) -> list[NodeInfo]:
    found: list[NodeInfo] = []
    node = _abi.tw_node_info()
    for index in range(ended.summary.node_count):
        check(lib.tw_op_node(ended.op, index, node))
        # The slots of a reservation name their node many times over.
        repeats = found and found[-1].id == format_id(node.id)
        found.append(found[-1] if repeats else _node(ended.op, index, node))
    return found


def peer_stats(peer: ctypes.c_uint64) -> Stats:
    state, moved = _abi.tw_stats(), _abi.tw_transport_stats()
    check(lib.tw_peer_stats(peer, state))
    transports = {}
    for number, name in enumerate(TRANSPORTS):
        if state.transports >> number & 1:
            check(lib.tw_peer_transport_stats(peer, number, moved))
            counters = (getattr(moved, counter) for counter in TransportStats.__dataclass_fields__)
            transports[name] = TransportStats(*counters)
    sent = sum(transport.sent_bytes for transport in transports.values())
    received = sum(transport.received_bytes for transport in transports.values())
    nics, nic = {}, _abi.tw_nic_stats()
    for index in range(state.nics):
        check(lib.tw_peer_nic_stats(peer, index, nic))
        counters = (getattr(nic, field) for field in NicStats.__dataclass_fields__)
        nics[nic.name.decode()] = NicStats(*counters)
    return Stats(state.offers, state.ops, state.links, transports, sent, received, nics)
