"""Mooncake's transfer engine and its store, over TCP, at their best settings."""

from bench.contender import STORE_WORKLOADS, Contender, Programs, python_module

SETTINGS = [
    "env",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER=16384",
    "MC_TCP_SLICE_SIZE=1048576",
    "MC_TCP_LANES_PER_PEER=16",
    "MC_STORE_MEMCPY=1",
    "MC_LOG_LEVEL=ERROR",
]


def contenders(programs: Programs) -> list[Contender]:
    engine = [*SETTINGS, *programs.with_peer("mooncake"), *python_module("mooncake_engine")]
    master = programs.with_peer("mooncake", server=True)
    store = [*SETTINGS, *master, *python_module("mooncake_store")]
    # One transfer of `kv4` takes seconds.
    engine.append("--warm-once")
    store.append("--warm-once")
    return [
        Contender("mc-tcp", "Mooncake transfer engine, TCP", "peer", {"": engine}, repeats_max=1),
        Contender(
            "mc-store", "Mooncake store, TCP", "store", {"": store}, STORE_WORKLOADS, repeats_max=1
        ),
    ]
