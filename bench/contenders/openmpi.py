"""Open MPI at its best settings. Which of them wins depends on the workload."""

from bench.contender import Contender, Programs

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2", "--mca", "pml", "ob1"]
SHM = {"btl": "self,vader", "btl_vader_eager_limit": "8192"}
SHM_LARGE = {"btl_vader_max_send_size": "262144", "btl_vader_segment_size": "16777216"}
TCP = {"btl": "self,tcp", "btl_tcp_if_include": "lo"}
TCP_LARGE = {"btl_tcp_max_send_size": "1048576"}


def contenders(programs: Programs) -> list[Contender]:
    def command(settings: dict[str, str]) -> list[str]:
        options = [word for pair in settings.items() for word in ("--mca", *pair)]
        return [*MPIRUN, *options, programs.worker("openmpi")]

    return [
        Contender(
            name,
            title,
            "peer",
            {"plain": command(settings), "large sends": command(settings | large)},
        )
        for name, title, settings, large in [
            ("mpi-shm", "Open MPI, shared memory", SHM, SHM_LARGE),
            ("mpi-tcp", "Open MPI, TCP", TCP, TCP_LARGE),
        ]
    ]
