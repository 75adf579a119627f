"""Mooncake's transfer engine over TCP, through its Python API. Lists are built off the clock."""

from collections.abc import Callable
from typing import Any

from bench.peers import import_peer
from bench.workers.engines import chunks, run_engine
from bench.workers.harness import parse_job

mooncake = import_peer("mooncake.engine")

# Within MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER, past which a call fails.
BLOCKS_PER_CALL = 8192


def check(status: int, what: str) -> None:
    if status != 0:
        raise RuntimeError(f"{what} gave {status}")


class Mooncake:
    def start(self, pool: int, len_bytes: int, is_owner: bool) -> Any:
        self.engine = mooncake.TransferEngine()
        check(self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""), "initialize")
        check(self.engine.register_memory(pool, len_bytes), "register_memory")
        return f"127.0.0.1:{self.engine.get_rpc_port()}"

    def connect(self, owner: Any) -> None:
        self.owner = owner

    def prepare(self, targets: list[int], sources: list[int], size: int) -> Callable[[int], object]:
        if len(targets) == 1:
            read, calls = self.engine.transfer_sync_read, [(targets[0], sources[0], size)]
        else:
            sides = (targets, sources, [size] * len(targets))
            read = self.engine.batch_transfer_sync_read
            calls = list(zip(*(chunks(side, BLOCKS_PER_CALL) for side in sides), strict=True))

        def transfer(_index: int) -> None:
            for call in calls:
                check(read(self.owner, *call), "a read")

        return transfer


if __name__ == "__main__":
    run_engine(parse_job([]), Mooncake())
