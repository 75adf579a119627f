"""What runs with the usual pools and with ten times those. Their counts follow."""

from collections.abc import Sequence

from bench.contender import Contender, Programs
from bench.contenders.tensorwire import MODES

# A small fetch finds mapped memory as it finds ordinary memory: with no message.
BESIDE_MODES = ("ordinary", "ring", "tcp")
CALL_MODES = ("ordinary", "tcp")


def contenders(programs: Programs) -> list[Contender]:
    def row(name: str, title: str, command: list[str], workloads: Sequence[str]) -> Contender:
        # The others are steady, and far from their targets.
        rounds_max = None if workloads in (["directory"], ["peers"]) else 1
        return Contender(
            f"scale-{name}", title, "scale", {"": command}, workloads, rounds_max=rounds_max
        )

    redis = [*programs.with_peer("redis", server=True), programs.worker("redis")]
    rows = [
        row("directory", "tensorwire", [programs.worker("tensorwire_directory")], ["directory"]),
        row("redis", "Redis", redis, ["directory"]),
        row("peers", "tensorwire", [programs.worker("tensorwire_peers")], ["peers"]),
    ]
    fetch = [programs.worker("tensorwire"), "--warm-once", "--mode"]
    for mode, title in MODES.items():
        rows.append(row(mode, title, [*fetch, mode], ["bulk", "kv4"]))
    for mode in CALL_MODES:
        rows.append(row(f"call-{mode}", MODES[mode], [*fetch, mode], ["call"]))
    for mode in BESIDE_MODES:
        command = [programs.worker("tensorwire_beside"), "--mode", mode]
        rows.append(row(f"beside-{mode}", MODES[mode], command, ["beside"]))
    return rows
