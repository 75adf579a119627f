"""Measures tensorwire beside the machine's limits and its peers. A slow figure is no failure."""

import argparse
import json
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from bench import chart, machine, peers, tables
from bench.contender import Contender, Programs
from bench.contenders import all_contenders, openmpi
from bench.results import Results, Run
from bench.rounds import ROUNDS_MIN, run_rounds, run_scale
from bench.selection import select
from bench.targets import verdicts
from bench.worker import Size

FULL = {"pool_mib": 256, "scale_mib": 256, "repeats": 3, "rounds": 9, "idle_ms": 4000}
SMOKE = {"pool_mib": 8, "scale_mib": 2, "repeats": 1, "rounds": 1, "idle_ms": 50}


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_options() -> tuple[argparse.Namespace, list[Contender]]:
    parser = argparse.ArgumentParser(prog="python3 -m bench", description=__doc__)
    add = parser.add_argument
    add("--only", default="*", metavar="NAMES", help="contenders and workloads, as in 'tw-*,kv4'")
    add("--smoke", action="store_true", help="small pools, to see that everything works")
    add("--rounds", type=count, help="turns for each contender, at most")
    add("--budget", type=count, default=570, metavar="SECONDS", help="for rounds past the third")
    add("--repeats", type=count, help="timed transfers in a turn")
    add("--pool-mib", type=count, help="the size of each side's pool")
    add("--scale-mib", type=int, help="the same for the scale rows' first size; 0 leaves them out")
    add("--idle-ms", type=count, help="how long an idle process is watched")
    add("--workers", type=Path, default=Path("target/release/bench"), help="where they are built")
    add("--torch", default=sys.executable, metavar="PYTHON", help="an interpreter with torch")
    add("--peers", type=Path, metavar="FOLDER", help="where `make bench` installed them")
    parser.set_defaults(**(SMOKE if parser.parse_args().smoke else FULL))
    options = parser.parse_args()
    programs = Programs(options.workers.absolute(), options.torch, options.peers)
    contenders = all_contenders(programs)
    try:
        chosen = select(contenders, options.only.split(","))
    except ValueError as error:
        parser.error(f"--only: {error}")
    if not chosen:
        parser.error("--only: these contenders run none of these workloads")
    if options.only != "*":
        chosen = [replace(contender, rounds_max=None) for contender in chosen]
    return options, chosen


def measure_scale(contenders: Sequence[Contender], options: argparse.Namespace) -> list[Results]:
    """With the usual pools, and with ten times those."""
    if not contenders or options.scale_mib <= 0:
        return [Results(), Results()]
    usual = Size(options.scale_mib, 1, options.repeats, options.idle_ms)
    tenfold = replace(usual, pool_mib=10 * usual.pool_mib, repeats=1)
    sizes = [usual, tenfold]
    fitting = [size for size in sizes if machine.available_mib() >= 2.5 * size.pool_mib]
    round_count = min(options.rounds, ROUNDS_MIN) if options.only == "*" else options.rounds
    by_size = run_scale(contenders, fitting, round_count)
    for size in sizes[len(fitting) :]:
        why = f"too little free memory for pools of {size.pool_mib} MiB; lower --scale-mib"
        by_size.append(Results(skipped={contender.name: why for contender in contenders}))
    return by_size


def installed_peers(folder: Path | None) -> str:
    versions = {
        title: folder and peers.version(folder, name) for name, title in peers.TITLES.items()
    }
    versions = {"Open MPI": openmpi.version(), **versions}
    return ", ".join(f"{title} {version}" for title, version in versions.items() if version)


def main() -> None:
    options, contenders = parse_options()
    isolated = machine.isolate()
    start, load = time.monotonic(), os.getloadavg()[0]
    scaled = [contender for contender in contenders if contender.kind == "scale"]
    usual, tenfold = measure_scale(scaled, options)
    size = Size(options.pool_mib, 1, options.repeats, options.idle_ms)
    budget_s = options.budget - (time.monotonic() - start) if options.only == "*" else None
    results = run_rounds([c for c in contenders if c not in scaled], size, options.rounds, budget_s)

    build = options.workers.absolute().parent.name
    skipped = results.skipped | usual.skipped | tenfold.skipped
    conditions = {
        "Machine": machine.describe(),
        "Load before the run": f"{load:.2f}",
        "Network": "a namespace with only loopback" if isolated else "the host's",
        "TCP congestion control": machine.congestion_control(),
        "Peers": installed_peers(options.peers),
        "Build": build,
        "Pools": f"{size.pool_mib} MiB",
        "Rounds": f"up to {results.round_count}, of {size.repeats} repeats",
        "Time": f"{time.monotonic() - start:.0f} s",
        **{f"Skipped {name}": why for name, why in skipped.items()},
    }
    is_full = build != "debug" and size.pool_mib >= FULL["pool_mib"]
    run = Run(conditions, results, usual, tenfold, is_full)

    path = options.workers / ("smoke.json" if options.smoke else "results.json")
    commands = {contender.name: contender.variants for contender in contenders}
    document = asdict(run) | {"commands": commands, "targets": list(verdicts(run))}
    path.write_text(json.dumps(document, indent=1, default=asdict) + "\n")
    path.with_suffix(".svg").write_text(chart.draw(results))
    print(tables.report(contenders, run), end="")
    print(f"\nwrote {path} and {path.with_suffix('.svg')}", file=sys.stderr)
    if run.failures:
        sys.exit("\n".join(f"a worker failed: {failure}" for failure in run.failures))


if __name__ == "__main__":
    main()
