"""What the driver knows about a row of the table. The rows themselves are in `contenders`."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

STANDARD_WORKLOADS = ("bulk", "kv32", "kv4", "small")
STORE_WORKLOADS = (*STANDARD_WORKLOADS, "keys32")
GROUP_WORKLOADS = ("trip", "a2a", "allreduce")
WORKLOADS = (*STORE_WORKLOADS, *GROUP_WORKLOADS, "batch", "weight")

Kind = Literal["limit", "peer", "tensorwire", "python", "store", "group"]


@dataclass(frozen=True)
class Programs:
    """Where the workers are built, an interpreter that has torch, and where openYuanrong is."""

    workers: Path
    torch: str = sys.executable
    yuanrong: Path | None = None

    def worker(self, name: str) -> str:
        return str(self.workers / name)


@dataclass(frozen=True)
class Contender:
    """A row of the table. On each workload it shows the best of its variants.

    A variant is a name and a command. The driver appends `--pool-mib`, `--warmups`, `--repeats`
    and the workloads, and reads one line of JSON for each, as `harness/trial.c` prints it.
    """

    name: str
    title: str
    kind: Kind
    variants: Mapping[str, Sequence[str]]
    workloads: Sequence[str] = STANDARD_WORKLOADS
    # The variants that suit only some workloads, with those workloads.
    only_for: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def workloads_of(self, variant: str) -> list[str]:
        suited = self.only_for.get(variant, self.workloads)
        return [name for name in self.workloads if name in suited]
