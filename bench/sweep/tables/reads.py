"""Reads and hand-offs from Python, against NIXL."""

from contextlib import ExitStack
from functools import partial

from bench.contenders import nixl
from bench.sweep.contest import Entrant, Table, Times, drawing, repeats
from bench.sweep.crew import Crew
from bench.sweep.setup import Setup
from bench.sweep.shapes import KIB, MIB, Family, Shape
from bench.workers.launch import home_of

READS = (
    Family("piece", 10, (64, 64 * MIB)),
    Family("blocks", 4, (KIB, 64 * KIB), (4, 1000)),
    Family("keys", 3, (256, 64 * KIB), (100, 1000)),
)
FAMILIES = (*READS, Family("handoff", 3, (64, 4 * MIB)))
ROLES = ("owner", "reader")
TURN_NS = 10e6


def counts(setup: Setup, shape: Shape) -> tuple[int, int]:
    guess_ns = 50e3 + 1e3 * shape.count + shape.len_bytes / 5
    return repeats(setup, TURN_NS, guess_ns * (2 if shape.kind == "handoff" else 1))


def headline(path: str, shape: Shape) -> str:
    """NIXL has no directory, so the listed form counts only where it costs no message."""
    return "listed" if path == "shm" and shape.kind != "handoff" else "direct"


def entrants(setup: Setup, path: str, pool_bytes: int, held: ExitStack) -> list[Entrant]:
    def turn(crew: Crew, variant: str, shape: Shape) -> Times:
        return crew.turn(("prepare", "run", "finish"), shape, variant, *counts(setup, shape))

    settings = {"pool_bytes": pool_bytes, "path": path, "forms": setup.forms}
    variables = held.enter_context(setup.node(path))
    ours = held.enter_context(Crew("reads_tensorwire", ROLES, variables, settings))
    found = [Entrant(form, True, partial(turn, ours, form)) for form in setup.forms]
    if setup.has_peers and not setup.is_smoke:
        with setup.optional("NIXL"):
            held.enter_context(home_of(setup.peers / "nixl", 0, needs_server=False))
            variables = dict(setting.split("=") for setting in nixl.PATHS[path][1])
            crew = Crew("reads_nixl", ROLES, variables, {"pool_bytes": pool_bytes})
            held.enter_context(crew)
            prepared = partial(turn, crew, "prepared")
            found += [
                Entrant("NIXL", False, partial(turn, crew, "")),
                Entrant("NIXL, prepared", False, prepared, lambda shape: shape.kind == "blocks"),
            ]
    return found


TABLE = Table(
    "reads",
    "python",
    "Reads from Python, against NIXL",
    [family.kind for family in FAMILIES],
    drawing(FAMILIES),
    entrants,
    rounds=5,
    headline=headline,
)
