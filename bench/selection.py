"""Narrows the contenders and their workloads to what `--only` names."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import filter as matching

from bench.contender import WORKLOADS, Contender


def select(contenders: Sequence[Contender], patterns: Sequence[str]) -> list[Contender]:
    """Patterns name contenders or workloads. Naming none of a kind keeps all of that kind."""
    all_names = [contender.name for contender in contenders]
    for pattern in patterns:
        if not matching([*all_names, *WORKLOADS], pattern):
            raise ValueError(f"{pattern!r} matches none of {', '.join([*all_names, *WORKLOADS])}")
    names, workloads = (
        [name for pattern in patterns for name in matching(choices, pattern)] or choices
        for choices in (all_names, list(WORKLOADS))
    )
    return narrow([contender for contender in contenders if contender.name in names], workloads)


def narrow(contenders: Sequence[Contender], workloads: Sequence[str]) -> list[Contender]:
    """Drops all other workloads, and the contenders that then have none."""
    narrowed = (
        replace(contender, workloads=[name for name in contender.workloads if name in workloads])
        for contender in contenders
    )
    return [contender for contender in narrowed if contender.workloads]
