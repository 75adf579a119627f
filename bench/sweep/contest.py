"""What a table is, and how its entrants take turns at a cell."""

import subprocess
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median

from bench.sweep.figures import Cell
from bench.sweep.setup import Setup
from bench.sweep.shapes import Family, Shape
from bench.worker import EXIT_UNAVAILABLE, TIMEOUT_S, WorkerError

# A turn's median time for each verb. A table with one verb calls it "".
Times = Mapping[str, float]
REPEATS_MIN, REPEATS_MAX = 2, 200


@dataclass(frozen=True)
class Entrant:
    """tensorwire in one form, or a peer in one variant."""

    name: str
    is_ours: bool
    turn: Callable[[Shape], Times]
    suits: Callable[[Shape], bool] = lambda _shape: True


@dataclass(frozen=True)
class Table:
    name: str
    interface: str
    title: str
    # The kinds of shape that it can time at any size.
    kinds: Sequence[str]
    shapes: Callable[[Setup, int], list[Shape]]
    # Starts what a path's entrants need, for shapes of up to so many bytes. The stack ends it.
    entrants: Callable[[Setup, str, int, ExitStack], list[Entrant]]
    rounds: int
    # The form that counts, by the path and the shape.
    headline: Callable[[str, Shape], str] = lambda _path, _shape: ""


def drawing(families: Sequence[Family]) -> Callable[[Setup, int], list[Shape]]:
    def draw(setup: Setup, seed: int) -> list[Shape]:
        sized = (family.tiny() if setup.is_smoke else family for family in families)
        return [shape for family in sized for shape in family.draw(seed)]

    return draw


def repeats(setup: Setup, turn_ns: float, guess_ns: float) -> tuple[int, int]:
    """The warm-ups and the timed calls of a turn. They are the same for every entrant."""
    count = min(max(int(turn_ns / guess_ns), REPEATS_MIN), REPEATS_MAX)
    return (1, REPEATS_MIN) if setup.is_smoke else (1 + count // 10, count)


def contest(
    entrants: Sequence[Entrant], shape: Shape, rounds: int, headline: str, trip_ns: int | None
) -> list[Cell]:
    """A cell for each verb. An entrant's time is the median of its turns."""
    suited = [entrant for entrant in entrants if entrant.suits(shape)]
    turns: dict[str, dict[Entrant, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number in range(rounds):
        first = number % len(suited)
        for entrant in suited[first:] + suited[:first]:
            for verb, time_ns in entrant.turn(shape).items():
                turns[verb][entrant].append(time_ns)
    cells = []
    for verb, times in turns.items():
        ours = {e.name: median(times[e]) for e in suited if e.is_ours}
        peers = {e.name: median(times[e]) for e in suited if not e.is_ours}
        form = headline if headline in ours else next(iter(ours))
        cells.append(Cell(verb, shape, ours, form, peers, trip_ns))
    return cells


def cache_trip_ns(setup: Setup) -> int | None:
    probe = setup.workers / "cache_probe"
    ended = subprocess.run([probe], capture_output=True, text=True, timeout=TIMEOUT_S)
    if ended.returncode not in (0, EXIT_UNAVAILABLE):
        raise WorkerError(f"{probe} exited with {ended.returncode}: {ended.stderr.strip()}")
    return None if ended.returncode else int(ended.stdout)
