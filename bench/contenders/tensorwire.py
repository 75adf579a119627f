"""tensorwire on each of its paths, from C and from Python, with the same build of the library."""

from functools import partial
from pathlib import Path

from bench.contender import Contender, Programs

CHECKOUT = Path(__file__).resolve().parents[2]
MODES = {
    "mapped": "`shm`, mapped memory",
    "ordinary": "`shm`, ordinary memory",
    "ring": "`shm`, ring only",
    "tcp": "`tcp`",
}


def python_worker(programs: Programs, interpreter: str, worker: str) -> list[str]:
    return [
        "env",
        f"BENCH_WORKERS={programs.workers}",
        f"TENSORWIRE_LIBRARY={programs.workers.parent / 'libtensorwire.so'}",
        f"PYTHONPATH={CHECKOUT / 'python'}",
        *(interpreter, "-m", f"bench.workers.{worker}"),
    ]


def contenders(programs: Programs) -> list[Contender]:
    python = partial(python_worker, programs)
    from_c = [programs.worker("tensorwire"), "--mode"]
    from_python = [*python(programs.torch, "tensorwire_python"), "--mode"]
    dlpack = python(programs.torch, "torch_tensors")
    rows = []
    for mode, title in MODES.items():
        rows += [
            Contender(f"tw-{mode}", f"tensorwire, {title}", "tensorwire", {"": [*from_c, mode]}),
            Contender(f"py-{mode}", f"Python, {title}", "python", {"": [*from_python, mode]}),
        ]
    for path in ("shm", "tcp"):
        idle = {"": [programs.worker("tensorwire_idle"), "--mode", path]}
        rows.append(Contender(f"tw-idle-{path}", f"`{path}`", "idle", idle, ["idle"], rounds_max=1))
    batch = partial(Contender, workloads=["batch"], rounds_max=1)
    return [
        *rows,
        batch("tw-batch", "Fetch from C", "tensorwire", {"": [*from_c, "ordinary"]}),
        batch("py-batch", "Fetch into torch", "python", {"": [*from_python, "ordinary"]}),
        batch("dlpack", "`__dlpack__` on each", "python", {"": dlpack}),
    ]
