"""NIXL at the reads table, over UCX. Each side polls by itself, on a core of its own.

The pools are registered, and their addresses known, beforehand. So is the list of a cache's blocks
in the variant "prepared", which then describes a read by its ids alone, as vLLM does.
"""

import os
import struct
from collections import deque
from typing import Any

import numpy as np

from bench.peers import import_peer
from bench.sweep.sides.reads import Call, Reads
from bench.sweep.sides.side import serve

nixl = import_peer("nixl_cu12._api")

# An offer's address and length. The notice that it has been read is shorter.
OFFER = struct.Struct("QQ")
TAKEN = b"taken"


class Nixl(Reads):
    def __init__(self, role: str, pool_bytes: int) -> None:
        super().__init__(role, pool_bytes)
        # Two pollers that wake on one core would wait for each other's time slices.
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[-self.is_reader]])
        config = nixl.nixl_agent_config(enable_prog_thread=False, backends=["UCX"])
        self.agent = nixl.nixl_agent(role, config)
        self.other = "owner" if self.is_reader else "reader"
        for pool in (self.pools.source, self.pools.target):
            self.agent.register_memory([(pool.ctypes.data, pool.nbytes, 0, "")], "DRAM")
        self.notices = deque[bytes]()

    def card(self) -> tuple[bytes, int]:
        return self.agent.get_agent_metadata(), self.pools.source_address

    def meet(self, cards: dict[str, Any]) -> None:
        metadata, self.remote_address = cards[self.other]
        self.agent.add_remote_agent(metadata)

    def complete(self, request: Any) -> None:
        state = self.agent.transfer(request)
        while state == "PROC":
            state = self.agent.check_xfer_state(request)
        if state != "DONE":
            raise RuntimeError(f"a read ended with {state}")
        request.release()

    def read(self, local: Any, remote: Any, notice: bytes = b"") -> None:
        agent = self.agent
        described = agent.get_xfer_descs(local, "DRAM"), agent.get_xfer_descs(remote, "DRAM")
        self.complete(agent.initialize_xfer("READ", *described, self.other, notice))

    def next_notice(self) -> bytes:
        notices, poll = self.notices, self.agent.get_new_notifs
        while not notices:
            if arrived := poll():
                notices.extend(arrived[self.other])
        return notices.popleft()

    def attend(self) -> None:
        self.next_notice()

    def dismiss(self) -> None:
        self.agent.send_notif(self.other, TAKEN)
        self.agent.get_new_notifs()

    def reading(self) -> Call:
        agent, size = self.agent, self.order.shape.block_bytes
        local, remote = self.pools.target_address, self.remote_address
        local_ids, remote_ids = self.pools.target_ids, self.pools.source_ids

        def rows(addresses: np.ndarray) -> np.ndarray:
            table = np.zeros((len(addresses), 3), np.uint64)
            table[:, 0], table[:, 1] = addresses, size
            return table

        if self.order.shape.kind == "piece":
            return lambda _index: self.read([(local, size, 0)], [(remote, size, 0)])
        if self.order.shape.kind == "keys":
            targets, sources = local + local_ids * size, remote + remote_ids * size
            return lambda _index: self.read(rows(targets), rows(sources))
        if self.order.variant != "prepared":
            return lambda _index: self.read(
                rows(local + local_ids * size), rows(remote + remote_ids * size)
            )
        offsets = np.arange(self.order.shape.count) * size
        ours = agent.prep_xfer_dlist("", rows(local + offsets), "DRAM")
        theirs = agent.prep_xfer_dlist(self.other, rows(remote + offsets), "DRAM")
        our_ids, their_ids = local_ids.astype(np.int32), remote_ids.astype(np.int32)
        return lambda _index: self.complete(
            agent.make_prepped_xfer("READ", ours, our_ids, theirs, their_ids)
        )

    def handing(self) -> Call:
        source, target = self.pools.source_address, self.pools.target_address
        size, notify, other = self.order.shape.len_bytes, self.agent.send_notif, self.other

        def take(offer: bytes) -> None:
            address, len_bytes = OFFER.unpack(offer)
            self.read([(target, len_bytes, 0)], [(address, len_bytes, 0)], TAKEN)

        def expect_taken() -> None:
            if self.next_notice() != TAKEN:
                raise RuntimeError("the notices came out of order")

        def start(_index: int) -> None:
            notify(other, OFFER.pack(source, size))
            expect_taken()
            take(self.next_notice())

        def echo(_index: int) -> None:
            take(self.next_notice())
            notify(other, OFFER.pack(target, size))
            expect_taken()

        return start if self.is_reader else echo


if __name__ == "__main__":
    serve(Nixl)
    # The wheel's copy of libnl crashes in its destructor.
    os._exit(0)
