"""Writes a run's tables into the pages that ask for them, and its chart beside the docs.

A page asks with a line `<!-- bench:NAME -->`. All up to the next `<!-- /bench -->` is replaced.
The names that begin with `sweep` belong to `sweep/publish.py`.
"""

import argparse
import json
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from bench import chart, tables
from bench.contender import Programs
from bench.contenders import all_contenders
from bench.contenders.tensorwire import CHECKOUT
from bench.results import Run

Results = TypeVar("Results")

PAGES = ("README.md", "docs/performance.md")
CHART = "docs/performance.svg"
SWEEP = "sweep"
OPENING = "<!-- bench:"
BLOCK = re.compile(rf"({OPENING}(\S+) -->\n)(?:(?!{OPENING}).)*?(<!-- /bench -->)", re.DOTALL)


def fill(page: str, sections: Mapping[str, str], is_own: Callable[[str], bool]) -> str:
    def filled(block: re.Match[str]) -> str:
        opening, name, closing = block.groups()
        if not is_own(name):
            return block[0]
        if name not in sections:
            raise ValueError(f"there is no table {name!r}; use one of {', '.join(sections)}")
        if not sections[name]:
            raise ValueError(f"the run did not measure the table {name!r}")
        return f"{opening}\n{sections[name]}\n{closing}"

    text, count = BLOCK.subn(filled, page)
    if count != page.count(OPENING):
        raise ValueError("a `<!-- bench:NAME -->` line lacks its `<!-- /bench -->`")
    return text


def write(
    root: Path, sections: Mapping[str, str], is_own: Callable[[str], bool], charts: dict[str, str]
) -> list[str]:
    """Writes every file or none, and gives their names."""
    pages = {name: (root / name).read_text() for name in PAGES}
    texts = {name: fill(page, sections, is_own) for name, page in pages.items() if OPENING in page}
    for name, text in (texts | charts).items():
        (root / name).write_text(text)
    return [*texts, *charts]


def publish(run: Run, root: Path) -> list[str]:
    if run.failures:
        raise ValueError(f"a worker failed in this run: {run.failures[0]}")
    if not run.is_full:
        raise ValueError("the run had small pools or a debug build, so its figures mean nothing")
    sections = tables.sections(all_contenders(Programs(Path())), run)
    # The targets are for the terminal alone.
    texts = {name: section.text for name, section in sections.items() if name != "targets"}
    charts = {CHART: chart.draw(run.results)}
    return write(root, texts, lambda name: not name.startswith(SWEEP), charts)


def main(
    module: str,
    results_name: str,
    load: Callable[[Any], Results],
    publish: Callable[[Results, Path], list[str]],
) -> None:
    """The command of a module that publishes a file of results."""
    parser = argparse.ArgumentParser(prog=f"python3 -m {module}")
    parser.add_argument("results", type=Path, help=f"the {results_name} to write into the docs")
    path = parser.parse_args().results
    try:
        written = publish(load(json.loads(path.read_text())), CHECKOUT)
    except (KeyError, TypeError) as cause:
        sys.exit(f"{path} is not the {results_name} of this benchmark: {cause!r}")
    except (OSError, ValueError) as cause:
        sys.exit(f"cannot publish {path}: {cause}")
    print(f"wrote {', '.join(written)}")


if __name__ == "__main__":
    main("bench.publish", "results.json", Run.from_json, publish)
