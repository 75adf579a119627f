"""NIXL through its Python API, over UCX. The mode is the number of requests in flight.

Requests are prepared before the clock starts, and posted anew for each transfer. Only the owner
has a progress thread: the reader makes progress by polling.
"""

import os
from collections import deque
from collections.abc import Callable
from typing import Any

from bench.peers import import_peer
from bench.workers.engines import chunks, run_engine
from bench.workers.harness import parse_job

np, nixl = import_peer("numpy"), import_peer("nixl_cu12._api")

BLOCKS_PER_REQUEST = 1024
OWNER = "owner"


class Nixl:
    def __init__(self, in_flight_max: int) -> None:
        self.in_flight_max = in_flight_max

    def start(self, pool: int, len_bytes: int, is_owner: bool) -> Any:
        config = nixl.nixl_agent_config(enable_prog_thread=is_owner, backends=["UCX"])
        self.agent = nixl.nixl_agent(OWNER if is_owner else "reader", config)
        self.agent.register_memory([(pool, len_bytes, 0, "")], "DRAM")
        return self.agent.get_agent_metadata()

    def connect(self, owner: Any) -> None:
        self.agent.add_remote_agent(owner)

    def prepare(self, targets: list[int], sources: list[int], size: int) -> Callable[[int], object]:
        def described(side: list[int]) -> list[Any]:
            rows = np.array([(address, size, 0) for address in side], np.uint64)
            parts = chunks(rows, BLOCKS_PER_REQUEST)
            return [self.agent.get_xfer_descs(part, "DRAM") for part in parts]

        requests = [
            self.agent.initialize_xfer("READ", local, remote, OWNER)
            for local, remote in zip(described(targets), described(sources), strict=True)
        ]
        post, state_of = self.agent.transfer, self.agent.check_xfer_state

        def read_one(_index: int, request: Any = requests[0]) -> None:
            state = post(request)
            while state == "PROC":
                state = state_of(request)
            if state != "DONE":
                raise RuntimeError(f"a read ended with {state}")

        def read_many(_index: int) -> None:
            waiting, in_flight = deque(requests), deque[Any]()
            while waiting or in_flight:
                if waiting and len(in_flight) < self.in_flight_max:
                    request = waiting.popleft()
                    state = post(request)
                else:
                    request = in_flight.popleft()
                    state = state_of(request)
                if state == "PROC":
                    in_flight.append(request)
                elif state != "DONE":
                    raise RuntimeError(f"a read ended with {state}")

        return read_one if len(requests) == 1 else read_many


if __name__ == "__main__":
    job = parse_job(["1", "4"])
    run_engine(job, Nixl(int(job.mode)))
    # The wheel's copy of libnl crashes in its destructor. The reports have been flushed.
    os._exit(0)
