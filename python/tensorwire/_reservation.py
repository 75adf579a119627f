"""Slots on nodes, from `Peer.reserve`, and the op that waits for them."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping

from tensorwire import _args, _process, _results, _selectors
from tensorwire._abi import TW_OK, lib, tw_reserve_options
from tensorwire._errors import check
from tensorwire._handle import Handle
from tensorwire._op import Op, Queue
from tensorwire._results import NodeInfo
from tensorwire._selectors import Selector

_REASON_BYTES_MAX = 1 << 17


class Reservation(Handle):
    """Slots on nodes. Leaving a `with` block releases them, and so does dropping the object.

    `nodes` has the node of each slot, best first, as it was at the grant.
    """

    __slots__ = ("_peer", "nodes")
    _free = lib.tw_reservation_free
    _peer: Handle
    nodes: list[NodeInfo]

    def __init__(self) -> None:
        raise TypeError("reservations come from peer.reserve")

    @property
    def node_id(self) -> str:
        """The id of the first slot's node."""
        return self.nodes[0].id

    @property
    def held(self) -> bool:
        """False once it is released, or its peer has closed or has heard that it lost its lease."""
        held = ctypes.c_uint8()
        return lib.tw_reservation_is_held(self._id, held) == TW_OK and bool(held.value)

    def release(self) -> None:
        """Gives the slots back. Releasing again, or in a forked child, does nothing."""
        _process.interruptibly(lambda: lib.tw_reservation_release(self._id))

    def __enter__(self) -> Reservation:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __repr__(self) -> str:
        state = "held" if self.held else "ended"
        return f"<tensorwire.Reservation of {len(self.nodes)} slots, {state}>"


class ReserveOp(Op[Reservation]):
    """The op of `Peer.reserve_async`. Dropping it cancels the request, or releases a grant that
    `result` has not handed out."""

    __slots__ = ("_reservation",)

    def __init__(self, peer: Handle) -> None:
        self._reservation = Reservation.__new__(Reservation)
        self._reservation._peer, self._reservation.nodes = peer, []
        super().__init__(peer, (), functools.partial(_granted, self._reservation))

    def why_pending(self) -> str | None:
        """Asks the leader why no node fits. None if the request no longer waits."""
        text, handle = ctypes.create_string_buffer(_REASON_BYTES_MAX), self._reservation._id
        if not self.done():
            _process.interruptibly(
                lambda: check(lib.tw_reservation_why_pending(handle, len(text), text))
            )
        return text.value.decode() or None

    def _abort(self) -> None:
        super()._abort()
        # The grant may have come first, and a traceback may keep this op.
        if not self._value:
            self._reservation._free_now()


def _granted(reservation: Reservation, ended: _results.Ended) -> Reservation:
    reservation.nodes = _results.nodes(ended)
    return reservation


def start_reserve(
    peer: Handle,
    require: Selector | None,
    prefer: Selector | None,
    resources: Mapping[str, float] | None,
    count: int,
    wait: float | None,
    queue: Queue | None,
) -> ReserveOp:
    options = tw_reserve_options(
        require=_selectors.selector(require, "require"),
        prefer=_selectors.selector(prefer, "prefer"),
        resources=_selectors.resources(resources),
        count=_args.integer(count, "count", low=1),
    )
    op = ReserveOp(peer)
    arguments = _args.nanoseconds(wait, "wait"), options, op._reservation._id
    op._start(lib.tw_peer_reserve_async, arguments, queue, detach=False)
    return op
