"""NIXL at its best settings, on one machine and over TCP."""

from bench.contender import Contender, Programs, python_module

# Without the first, NIXL's demand for error handling rules out UCX's shared memory.
SHM = ["UCX_MM_ERROR_HANDLING=y"]
TCP = ["UCX_TLS=tcp", "UCX_TCP_TX_SEG_SIZE=256k", "UCX_TCP_RX_SEG_SIZE=256k"]
PATHS = {"shm": ("NIXL, same machine", SHM), "tcp": ("NIXL, TCP", TCP)}


def contenders(programs: Programs) -> list[Contender]:
    worker = [*programs.with_peer("nixl"), *python_module("nixl_python")]
    return [
        Contender(
            f"nixl-{path}",
            title,
            "peer",
            {f"{n} in flight": ["env", *settings, *worker, f"--mode={n}"] for n in (1, 4)},
            # The others are one request.
            only_for={"4 in flight": ["kv32", "kv4"]},
        )
        for path, (title, settings) in PATHS.items()
    ]
