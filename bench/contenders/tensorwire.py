"""tensorwire on each of its paths."""

from bench.contender import Contender, Programs

MODES = {
    "mapped": "`shm`, mapped memory",
    "ordinary": "`shm`, ordinary memory",
    "ring": "`shm`, ring only",
    "tcp": "`tcp`",
}


def contenders(programs: Programs) -> list[Contender]:
    worker = [programs.worker("tensorwire"), "--mode"]
    return [
        Contender(f"tw-{mode}", f"tensorwire, {title}", "tensorwire", {"": [*worker, mode]})
        for mode, title in MODES.items()
    ]
