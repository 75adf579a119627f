"""Measures tensorwire beside the machine's limits and its peers. A slow figure is no failure."""

import argparse
import json
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from bench import machine, tables
from bench.contender import Contender, Programs
from bench.contenders import all_contenders
from bench.results import Results
from bench.rounds import run_rounds
from bench.selection import narrow, select
from bench.targets import verdicts
from bench.worker import Size, WorkerError

FULL = {"pool_mib": 256, "large_mib": 2560, "repeats": 3, "rounds": 5}
SMOKE = {"pool_mib": 8, "large_mib": 32, "repeats": 1, "rounds": 2}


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
    add("--budget", type=count, default=280, metavar="SECONDS", help="leave out rounds past this")
    add("--repeats", type=count, help="timed transfers in a turn")
    add("--pool-mib", type=count, help="the size of each side's pool")
    add("--large-mib", type=int, help="the same for the second look at memory; 0 leaves it out")
    add("--workers", type=Path, default=Path("target/release/bench"), help="where they are built")
    add("--torch", default=sys.executable, metavar="PYTHON", help="an interpreter with torch")
    add("--yuanrong", type=Path, metavar="FOLDER", help="where `make bench` installed it")
    parser.set_defaults(**(SMOKE if parser.parse_args().smoke else FULL))
    options = parser.parse_args()
    programs = Programs(options.workers.absolute(), options.torch, options.yuanrong)
    contenders = all_contenders(programs)
    try:
        chosen = select(contenders, options.only.split(","))
    except ValueError as error:
        parser.error(f"--only: {error}")
    if not chosen:
        parser.error("--only: these contenders run none of these workloads")
    return options, chosen


def run_large(contenders: Sequence[Contender], pool_mib: int) -> Results:
    """One transfer of the fewest and one of the most blocks, to see if memory grows with size."""
    ours = narrow([c for c in contenders if c.kind == "tensorwire"], ["bulk", "kv4"])
    if not ours or not pool_mib:
        return Results()
    if machine.available_mib() < 2.5 * pool_mib:
        return Results(skipped={"large pools": "too little free memory; lower --large-mib"})
    return run_rounds(ours, Size(pool_mib, warmups=0, repeats=1), round_count=1)


def main() -> None:
    options, contenders = parse_options()
    isolated = machine.isolate()
    start, load = time.monotonic(), os.getloadavg()[0]
    large = run_large(contenders, options.large_mib)
    size = Size(options.pool_mib, warmups=1, repeats=options.repeats)
    budget_s = options.budget - (time.monotonic() - start)
    results = run_rounds(contenders, size, options.rounds, budget_s)

    conditions = {
        "Machine": machine.describe(),
        "Load before the run": f"{load:.2f}",
        "Network": "a namespace with only loopback" if isolated else "the host's",
        "Workers": str(options.workers),
        "Pools": f"{size.pool_mib} MiB",
        "Rounds": f"{results.round_count}, of {size.repeats} repeats",
        **{f"Skipped {name}": why for name, why in (results.skipped | large.skipped).items()},
    }
    targets = list(verdicts(results, large))
    for name, value in conditions.items():
        print(f"- {name}: {value}")
    print(tables.figure_tables(contenders, results), end="")
    print(tables.large_table(contenders, large, options.large_mib), end="")
    print(tables.target_table(targets), end="")

    path = options.workers / ("smoke.json" if options.smoke else "results.json")
    document = {
        "conditions": conditions,
        "commands": {contender.name: contender.variants for contender in contenders},
        "results": results,
        "large_results": large,
        "targets": targets,
    }
    path.write_text(json.dumps(document, indent=1, default=asdict) + "\n")
    print(f"\nwrote {path}", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except WorkerError as failure:
        sys.exit(f"a worker failed: {failure}")
