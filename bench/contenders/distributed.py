"""`all_reduce` through `torch.distributed`, with our backend and with gloo."""

import secrets

from bench.contender import Contender, Programs
from bench.contenders.tensorwire import python_worker

BACKENDS = {"torch-tw": "tensorwire", "torch-gloo": "gloo"}


def contenders(programs: Programs) -> list[Contender]:
    settings = ["env", f"TENSORWIRE_TOKEN={secrets.token_hex(16)}", "GLOO_SOCKET_IFNAME=lo"]
    worker = [*settings, *python_worker(programs, programs.torch, "torch_ranks"), "--mode"]
    return [
        Contender(
            name,
            f"PyTorch, {backend}",
            "group",
            {"": [*worker, backend]},
            ["allreduce"],
            rounds_max=3,
        )
        for name, backend in BACKENDS.items()
    ]
