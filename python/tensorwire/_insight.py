"""A peer's ops in flight, and whom each waits for."""

import ctypes
from dataclasses import dataclass

from tensorwire import _abi
from tensorwire._abi import lib
from tensorwire._errors import check
from tensorwire._results import format_id


@dataclass(frozen=True, slots=True)
class OpInfo:
    """An op in flight."""

    verb: str
    """Such as "fetch", "recv" or "all_reduce"."""
    age: float
    """Seconds since it started, to a few milliseconds."""
    key: str | None
    """The first of its keys that has not ended."""
    keys_left: int
    group: str | None
    tag: int | None
    waits_for: str
    """One of node, offer, owner, reader, store, placement, rank, turn and device."""
    peers: tuple[str, ...]
    """The ids of the peers that it waits for, where they are known."""
    ranks: tuple[int, ...]
    """In a group, the rank of each of those peers."""


def _op_info(listed: ctypes.c_uint64, index: int) -> OpInfo:
    op = _abi.tw_op_info()
    check(lib.tw_op_list_get(listed, index, op))
    return OpInfo(
        verb=op.verb.decode(),
        age=op.age_ns / 1e9,
        key=op.key and op.key.decode(),
        keys_left=op.keys_left,
        group=op.group and op.group.decode(),
        tag=None if op.tag < 0 else op.tag,
        waits_for=op.waits_for.decode(),
        peers=tuple(map(format_id, op.peers[: op.peer_count])),
        ranks=tuple(op.ranks[: op.peer_count]) if op.ranks else (),
    )


def peer_ops(peer: ctypes.c_uint64) -> list[OpInfo]:
    listed, count = ctypes.c_uint64(), ctypes.c_size_t()
    try:
        check(lib.tw_peer_ops(peer, listed, count))
        return [_op_info(listed, index) for index in range(count.value)]
    finally:
        lib.tw_op_list_free(listed)
