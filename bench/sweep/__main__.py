"""Times sizes drawn anew, each beside the fastest peer. A slow figure is no failure."""

import argparse
import json
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from fnmatch import fnmatch
from itertools import product
from pathlib import Path

from bench import machine, peers
from bench.sweep import report, shapes
from bench.sweep.contest import Table, cache_trip_ns, contest
from bench.sweep.figures import Sheet, Sweep
from bench.sweep.setup import FORMS, PATHS, Setup
from bench.sweep.shapes import Shape
from bench.sweep.tables import TABLES
from bench.worker import WorkerError
from bench.workers.launch import CHECKOUT

CHOICES = {
    "table": tuple(dict.fromkeys(table.name for table in TABLES)),
    "interface": tuple(dict.fromkeys(table.interface for table in TABLES)),
    "path": PATHS,
    "form": FORMS,
}


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def folder(text: str) -> Path:
    return Path(text).absolute()


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python3 -m bench.sweep", description=__doc__)
    add = parser.add_argument
    for name, choices in CHOICES.items():
        add(f"--{name}", nargs="+", choices=choices, default=choices, help="only these")
    add("--cell", nargs="+", help="only these, as in piece-3, keys, piece:100000 or blocks:64x4096")
    add("--seed", type=int, help="of the first run's sizes; each further run takes the next")
    add("--runs", type=count, default=1, help="the summary is their median")
    add("--rounds", type=count, help="turns of each entrant at each cell")
    add("--alone", action="store_true", help="without the peers, as for a profile")
    add("--smoke", action="store_true", help="tiny sizes and no installed peer, to test the sweep")
    add("--build", type=folder, default="target/release", help="has the library and the command")
    add("--package", type=folder, help="has the Python package; BUILD/python, or the checkout's")
    add("--workers", type=folder, default="target/release/bench", help="has the C workers")
    add("--peers", type=folder, default="target/peers", help="as `make bench-peers` fills it")
    add("--model", type=folder, default="target/models/distilgpt2", help="for the command's table")
    add("--json", type=folder, help="where the results go; WORKERS/sweep.json")
    return parser


def setup_of(options: argparse.Namespace) -> Setup:
    beside = options.build / "python"
    setup = Setup(
        options.build,
        options.package or (beside if beside.is_dir() else CHECKOUT / "python"),
        options.workers,
        options.peers,
        options.model,
        tuple(dict.fromkeys(options.form)),
        has_peers=not options.alone,
        is_smoke=options.smoke,
    )
    for needed in (Path(setup.command), setup.workers / "cache_probe", setup.peers / "numpy"):
        if not needed.exists():
            raise ValueError(f"{needed} is missing; `make bench-sweep` makes it")
    return setup


def chosen(table: Table, setup: Setup, seed: int, cells: Sequence[str] | None) -> list[Shape]:
    drawn = table.shapes(setup, seed)
    if cells is None:
        return drawn
    named = [s for s in drawn if any(fnmatch(s.name, cell) or s.kind == cell for cell in cells)]
    sized = [shapes.parse(cell) for cell in cells if ":" in cell]
    return named + [shape for shape in sized if shape.kind in table.kinds]


def measure(
    table: Table, setup: Setup, path: str, seed: int, drawn: Sequence[Shape], rounds: int
) -> Sheet:
    cells = []
    with ExitStack() as held:
        entrants = table.entrants(setup, path, max(shape.len_bytes for shape in drawn), held)
        for shape in drawn:
            headline = table.headline(path, shape)
            cells += contest(entrants, shape, rounds, headline, cache_trip_ns(setup))
    return Sheet(table.name, table.interface, path, table.title, seed, cells)


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    isolated = machine.isolate()
    first_seed = secrets.randbelow(10**6) if options.seed is None else options.seed
    seeds = range(first_seed, first_seed + options.runs)
    tables = [t for t in TABLES if t.name in options.table and t.interface in options.interface]
    try:
        setup = setup_of(options)
        plan = [(s, t, chosen(t, setup, s, options.cell)) for s, t in product(seeds, tables)]
    except ValueError as error:
        parser.error(str(error))
    if not (plan := [(seed, table, drawn) for seed, table, drawn in plan if drawn]):
        parser.error("; ".join(["these options leave no cell", *setup.skipped.values()]))

    sweep = Sweep(skipped=setup.skipped)
    start, load = time.monotonic(), os.getloadavg()[0]
    for (seed, table, drawn), path in product(plan, dict.fromkeys(options.path)):
        rounds = options.rounds or (1 if options.smoke else table.rounds)
        try:
            sweep.sheets.append(measure(table, setup, path, seed, drawn, rounds))
            print(report.sheet_text(sweep.sheets[-1]), end="", flush=True)
        except (WorkerError, OSError, subprocess.SubprocessError) as cause:
            sweep.failures.append(f"{table.title}, on {path}, with seed {seed}: {cause}")

    installed = {title: peers.version(setup.peers, name) for name, title in peers.TITLES.items()}
    timed = {name for sheet in sweep.sheets for cell in sheet.cells for name in cell.peers_ns}
    versions = [f"{t} {v}" for t, v in installed.items() if any(n.startswith(t) for n in timed)]
    sweep.conditions = {
        "Machine": machine.describe(),
        "Load before the run": f"{load:.2f}",
        "Network": "a namespace with only loopback" if isolated else "the host's",
        "Peers": ", ".join(versions) or "none",
        "Seeds": ", ".join(map(str, seeds)),
        "Time of a run": f"{(time.monotonic() - start) / options.runs:.0f} s",
    }
    is_narrowed = any(set(getattr(options, name)) != set(all_) for name, all_ in CHOICES.items())
    is_reduced = options.cell or options.rounds or options.alone or options.smoke
    sweep.is_full = not (is_narrowed or is_reduced or setup.build.name == "debug")

    output = options.json or setup.workers / ("sweep-smoke.json" if options.smoke else "sweep.json")
    output.write_text(json.dumps(asdict(sweep), indent=1) + "\n")
    print(f"\n### Summary\n\n{report.conditions_text(sweep)}")
    print(report.summary_table(sweep.summaries()), end="")
    print(f"\nwrote {output}", file=sys.stderr)
    if sweep.failures:
        sys.exit("\n".join(f"failed: {failure}" for failure in sweep.failures))


if __name__ == "__main__":
    main()
