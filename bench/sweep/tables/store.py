"""The store from Python, against Mooncake's and openYuanrong's.

On `shm` the store is near, and a client reaches it in the fastest way that it has. On `tcp` it is
far: every value crosses a socket on its way in, and another on its way out.
"""

from contextlib import ExitStack
from functools import partial

from bench.contenders import mooncake
from bench.sweep.contest import Entrant, Table, Times, drawing, repeats
from bench.sweep.crew import Crew
from bench.sweep.setup import Setup
from bench.sweep.shapes import KIB, MIB, Family, Shape
from bench.workers.launch import home_of

FAMILIES = (
    Family("value", 10, (64, 64 * MIB)),
    Family("batch", 3, (KIB, 64 * KIB), (10, 1000)),
)
ROLES = ("writer", "reader")
STEPS = ("prepare", "write", "read", "forget")
TURN_NS = 10e6
# The most that openYuanrong's `mset` takes.
MSET_BYTES_LIMIT = 500 * KIB


def entrants(setup: Setup, path: str, pool_bytes: int, held: ExitStack) -> list[Entrant]:
    def turn(crew: Crew, variant: str, shape: Shape) -> Times:
        guess_ns = 200e3 + 10e3 * shape.count + shape.len_bytes / 2
        return crew.turn(STEPS, shape, variant, *repeats(setup, TURN_NS, guess_ns))

    def suits_set(shape: Shape) -> bool:
        return shape.count == 1 or shape.block_bytes < MSET_BYTES_LIMIT

    # Room for two turns, so that no store evicts or waits for a deletion.
    room_mib = max(256, 8 * (pool_bytes // MIB + 1))
    settings, is_far = {"pool_bytes": pool_bytes}, path == "tcp"
    variables = held.enter_context(setup.node(path, room_mib))
    ours = held.enter_context(Crew("store_tensorwire", ROLES, variables, settings))
    found = [Entrant("", True, partial(turn, ours, ""))]
    if not setup.has_peers or setup.is_smoke:
        return found
    with setup.optional("Mooncake"):
        variables = dict(setting.split("=") for setting in mooncake.SETTINGS[1:])
        # Mooncake's memory lies in a client, and is near to that one alone.
        for holder in ("holder",) if is_far else ROLES:
            held.enter_context(home_of(setup.peers / "mooncake", 0, needs_server=True))
            roles = (*ROLES, holder) if is_far else ROLES
            room = {"holder": holder, "room_bytes": room_mib * MIB}
            crew = held.enter_context(Crew("store_mooncake", roles, variables, settings | room))
            name = "Mooncake" if is_far else f"Mooncake, in the {holder}"
            found.append(Entrant(name, False, partial(turn, crew, "")))
    with setup.optional("openYuanrong"):
        far = ["--ipc_through_shared_memory=false"] if is_far else []
        held.enter_context(
            home_of(setup.peers / "yuanrong", room_mib // 4, *far, needs_server=True)
        )
        crew = held.enter_context(Crew("store_yuanrong", ROLES, {}, settings))
        found += [
            Entrant("openYuanrong, buffers", False, partial(turn, crew, "buffers")),
            Entrant("openYuanrong, set", False, partial(turn, crew, "set"), suits_set),
        ]
    return found


TABLE = Table(
    "store",
    "python",
    "The store, against Mooncake and openYuanrong",
    [family.kind for family in FAMILIES],
    drawing(FAMILIES),
    entrants,
    rounds=3,
)
