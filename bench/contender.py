"""What the driver knows about a row of the table. The rows themselves are in `contenders`."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

LARGE_WORKLOADS = ("bulk", "kv32", "kv4")
STANDARD_WORKLOADS = (*LARGE_WORKLOADS, "small")
STORE_WORKLOADS = (*STANDARD_WORKLOADS, "keys32")
GROUP_WORKLOADS = ("trip", "a2a", "allreduce")
SCALE_WORKLOADS = ("directory", "peers", "call", "beside")
WORKLOADS = (*STORE_WORKLOADS, *GROUP_WORKLOADS, "batch", "weight", "idle", *SCALE_WORKLOADS)

Kind = Literal["limit", "peer", "tensorwire", "python", "store", "group", "idle", "scale"]


@dataclass(frozen=True)
class Programs:
    """Where the workers are built, an interpreter that has torch, and where the peers lie."""

    workers: Path
    torch: str = sys.executable
    peers: Path | None = None

    def worker(self, name: str) -> str:
        return str(self.workers / name)

    def with_peer(self, peer: str, *, server: bool = False) -> list[str]:
        """What goes before the command of an installed peer's client."""
        launch = [sys.executable, "-m", "bench.workers.launch", str(self.peers or ""), peer]
        return ["env", f"BENCH_WORKERS={self.workers}", *launch, "server" if server else "alone"]


@dataclass(frozen=True)
class Contender:
    """A row of the table. On each workload it shows the best of its variants.

    A variant is a name and a command. The driver appends the options of a `Size` and the
    workloads, and reads one line of JSON for each, as `harness/trial.c` prints it.
    """

    name: str
    title: str
    kind: Kind
    variants: Mapping[str, Sequence[str]]
    workloads: Sequence[str] = STANDARD_WORKLOADS
    # The variants that suit only some workloads, with those workloads.
    only_for: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # For slow rows, and those outside the main tables. `--only` lifts the limit on rounds.
    repeats_max: int | None = None
    rounds_max: int | None = None
    # For a row whose rounds differ so much that one does not show its best variant.
    keeps_variants: bool = False
    # The folder of a peer whose servers take so long to start that a round's turns share them.
    shared_servers: Path | None = None

    @property
    def contest(self) -> tuple[str, bool]:
        """Equal for the rows that are held against each other: their table, and whether on TCP."""
        table = self.kind if self.kind in ("store", "group") else "pair"
        return table, self.name.endswith(("-tcp", "loopback"))

    def workloads_of(self, variant: str) -> list[str]:
        suited = self.only_for.get(variant, self.workloads)
        return [name for name in self.workloads if name in suited]


def python_module(worker: str) -> list[str]:
    return [sys.executable, "-m", f"bench.workers.{worker}"]
