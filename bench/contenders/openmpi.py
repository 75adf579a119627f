"""Open MPI at its best settings. Which of them wins depends on the workload."""

import re
import shutil
import subprocess

from bench.contender import Contender, Programs

SHM = {"btl": "self,vader", "btl_vader_eager_limit": "8192"}
SHM_LARGE = {"btl_vader_max_send_size": "262144", "btl_vader_segment_size": "16777216"}
TCP = {"btl": "self,tcp", "btl_tcp_if_include": "lo"}
TCP_LARGE = {"btl_tcp_max_send_size": "1048576"}
# For each path, a title and the variants.
SETTINGS = {
    "shm": ("Open MPI, shared memory", {"plain": SHM, "large sends": SHM | SHM_LARGE}),
    "tcp": ("Open MPI, TCP", {"plain": TCP, "large sends": TCP | TCP_LARGE}),
}


# Beside MPICH, Debian's plain `mpirun` may be either.
MPIRUN = shutil.which("mpirun.openmpi") or "mpirun"


def version() -> str | None:
    if not shutil.which(MPIRUN):
        return None
    banner = subprocess.run([MPIRUN, "--version"], capture_output=True, text=True).stdout
    return found[0] if (found := re.search(r"\d[\d.]+", banner)) else None


def mpirun(size: int, settings: dict[str, str]) -> list[str]:
    options = [word for pair in {"pml": "ob1", **settings}.items() for word in ("--mca", *pair)]
    return [MPIRUN, "--allow-run-as-root", "--oversubscribe", "-n", str(size), *options]


def contenders(programs: Programs) -> list[Contender]:
    worker = programs.worker("openmpi")
    return [
        Contender(
            f"mpi-{path}",
            title,
            "peer",
            {variant: [*mpirun(2, settings), worker] for variant, settings in variants.items()},
            keeps_variants=True,
        )
        for path, (title, variants) in SETTINGS.items()
    ]
