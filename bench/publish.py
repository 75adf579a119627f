"""Writes a run's tables into the pages that ask for them, and its chart beside the docs.

A page asks with a line `<!-- bench:NAME -->`. All up to the next `<!-- /bench -->` is replaced.
"""

import argparse
import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from bench import chart, tables
from bench.contender import Programs
from bench.contenders import all_contenders
from bench.contenders.tensorwire import CHECKOUT
from bench.results import Run

PAGES = ("README.md", "docs/performance.md")
CHART = "docs/performance.svg"
OPENING = "<!-- bench:"
BLOCK = re.compile(rf"({OPENING}(\S+) -->\n)(?:(?!{OPENING}).)*?(<!-- /bench -->)", re.DOTALL)


def fill(page: str, sections: Mapping[str, tables.Section]) -> str:
    def filled(block: re.Match[str]) -> str:
        opening, name, closing = block.groups()
        if name not in sections:
            raise ValueError(f"there is no table {name!r}; use one of {', '.join(sections)}")
        if not sections[name].text:
            raise ValueError(f"the run did not measure the table {name!r}")
        return f"{opening}\n{sections[name].text}\n{closing}"

    text, count = BLOCK.subn(filled, page)
    if count != page.count(OPENING):
        raise ValueError("a `<!-- bench:NAME -->` line lacks its `<!-- /bench -->`")
    return text


def publish(run: Run, root: Path) -> list[str]:
    """Writes every file or none, and gives their names."""
    if run.failures:
        raise ValueError(f"a worker failed in this run: {run.failures[0]}")
    if not run.is_full:
        raise ValueError("the run had small pools or a debug build, so its figures mean nothing")
    sections = tables.sections(all_contenders(Programs(Path())), run)
    pages = {name: (root / name).read_text() for name in PAGES}
    texts = {name: fill(page, sections) for name, page in pages.items() if OPENING in page}
    texts[CHART] = chart.draw(run.results)
    for name, text in texts.items():
        (root / name).write_text(text)
    return list(texts)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m bench.publish", description=__doc__)
    parser.add_argument("results", type=Path, help="a results.json from `make bench`")
    path = parser.parse_args().results
    try:
        written = publish(Run.from_json(json.loads(path.read_text())), CHECKOUT)
    except (KeyError, TypeError) as cause:
        sys.exit(f"{path} is not the results.json of this benchmark: {cause!r}")
    except (OSError, ValueError) as cause:
        sys.exit(f"cannot publish {path}: {cause}")
    print(f"wrote {', '.join(written)}")


if __name__ == "__main__":
    main()
