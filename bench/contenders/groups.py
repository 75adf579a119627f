"""The ranks of a group, with tensorwire and with Open MPI, each under its own launcher."""

import secrets
from collections.abc import Callable
from dataclasses import replace

from bench.contender import GROUP_WORKLOADS, Contender, Programs
from bench.contenders.openmpi import SETTINGS, mpirun

# The number of ranks, and the workloads that it runs.
SIZES = {2: ["trip", "allreduce"], 8: ["a2a"]}


def contenders(programs: Programs) -> list[Contender]:
    def row(name: str, title: str, commands: dict[str, Callable[[int], list[str]]]) -> Contender:
        variants, only_for = {}, {}
        for variant, command in commands.items():
            for size, workloads in SIZES.items():
                label = f"{variant}, {size} ranks".removeprefix(", ")
                variants[label], only_for[label] = command(size), workloads
        return Contender(name, title, "group", variants, GROUP_WORKLOADS, only_for)

    def ours(mode: str) -> Callable[[int], list[str]]:
        run = [str(programs.workers.parent / "tensorwire"), "run"]
        worker = [programs.worker("tensorwire_ranks"), f"--mode={mode}"]
        token = f"TENSORWIRE_TOKEN={secrets.token_hex(16)}"
        return lambda size: ["env", token, *run, "-n", str(size), "--", *worker]

    def theirs(settings: dict[str, str]) -> Callable[[int], list[str]]:
        return lambda size: [*mpirun(size, settings), programs.worker("openmpi_ranks")]

    rows = []
    for path, (title, variants) in SETTINGS.items():
        commands = {variant: theirs(settings) for variant, settings in variants.items()}
        rows += [
            row(f"mpi-group-{path}", title, commands),
            row(f"tw-group-{path}", f"tensorwire, `{path}`", {"": ours(path)}),
        ]
    mapped = row("tw-group-mapped", "tensorwire, `shm`, mapped memory", {"": ours("mapped")})
    return [*rows[:2], replace(mapped, workloads=["a2a", "allreduce"]), *rows[2:]]
