"""The cost of one item, at the usual size and at ten times it."""

from dataclasses import dataclass
from typing import Literal

from bench.contenders.scale import CALL_MODES
from bench.contenders.tensorwire import MODES
from bench.results import Results, Run

Unit = Literal["ns", "bytes", "share"]


@dataclass(frozen=True)
class Cost:
    title: str
    contender: str
    workload: str
    # One of the report's `figures`. None is a transfer's time over its items.
    figure: str | None = None
    unit: Unit = "ns"

    def items(self, results: Results) -> int | None:
        """Keys, peers, or for `bulk` MiB."""
        figure = results.best(self.contender, self.workload)
        if not figure:
            return None
        report = figure.rounds[0]
        return report.len_bytes >> 20 if self.workload == "bulk" else report.block_count

    def each(self, results: Results) -> float | None:
        if self.figure:
            return results.named(self.contender, self.workload, self.figure)
        figure, items = results.best(self.contender, self.workload), self.items(results)
        return figure.time_ns / items if figure and items else None

    def growth(self, run: Run) -> float | None:
        usual, tenfold = self.each(run.usual), self.each(run.tenfold)
        return tenfold / usual if usual and tenfold is not None else None


def _key(title: str, figure: str, unit: Unit = "ns", contender: str = "scale-directory") -> Cost:
    return Cost(f"A key in {title}", contender, "directory", figure, unit)


def _peer(title: str, figure: str, unit: Unit = "ns") -> Cost:
    return Cost(f"A connected peer: {title}", "scale-peers", "peers", figure, unit)


KEY_BYTES = _key("the directory: the node's memory", "key_bytes", "bytes")
LOOKUP = _key("the directory: `exists`", "lookup_ns")
MGET = _key("Redis: `MGET`", "lookup_ns", contender="scale-redis")
# Redis's are for comparison, and have no target.
THEIRS = [
    _key("Redis: `MSET`", "publish_ns", contender="scale-redis"),
    MGET,
    _key("Redis: the server's memory", "key_bytes", "bytes", "scale-redis"),
]
KEYS = [
    _key("the directory: `publish`", "publish_ns"),
    LOOKUP,
    _key("the directory: `stat`", "stat_ns"),
    _key("the directory: `fetch` of 64 bytes", "fetch_ns"),
    KEY_BYTES,
]
OTHERS = [
    _peer("connecting and publishing two keys", "connect_ns"),
    _peer("the first fetch from it", "first_fetch_ns"),
    _peer("a later fetch from it", "fetch_ns"),
    _peer("the node's memory", "node_bytes", "bytes"),
    _peer("the idle node's CPU", "node_share", "share"),
    _peer("its own idle CPU", "peer_share", "share"),
    *(Cost(f"A key in a call: {MODES[m]}", f"scale-call-{m}", "call") for m in CALL_MODES),
    *(Cost(f"A MiB of a tensor: {title}", f"scale-{m}", "bulk") for m, title in MODES.items()),
]
