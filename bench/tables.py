"""Writes results as Markdown."""

from collections.abc import Callable, Iterable, Sequence

from bench.contender import GROUP_WORKLOADS, STANDARD_WORKLOADS, STORE_WORKLOADS, Contender
from bench.results import Figure, Results
from bench.targets import Verdict

RATE_WORKLOADS = ("bulk", "kv32", "kv4", "keys32")
OUTCOMES = {True: "met", False: "**missed**"}


def figure_tables(contenders: Sequence[Contender], results: Results) -> str:
    def section(title: str, workloads: Sequence[str], cell: Callable[[Figure], str]) -> str:
        return _section(
            title, [c for c in contenders if c.kind not in ("store", "group")], results, workloads, cell
        )

    def stores(title: str, workloads: Sequence[str], cell: Callable[[Figure], str]) -> str:
        return _section(
            title, [c for c in contenders if c.kind == "store"], results, workloads, cell
        )

    groups = [c for c in contenders if c.kind == "group"]
    return "".join(
        [
            section("Speed, and half the range of the rounds", STANDARD_WORKLOADS, _speed),
            section("A call with 10,000 tensors", ["batch"], _speed),
            section("Best variant, or path taken", STANDARD_WORKLOADS, _how),
            section("CPU seconds per GB, both sides together", RATE_WORKLOADS, _cpu),
            section("Peak extra memory in MiB, reader / owner", RATE_WORKLOADS, _memory),
            stores("Stores: a put plus a get", STORE_WORKLOADS, _speed),
            stores("Stores: best variant, or path taken", STORE_WORKLOADS, _how),
            stores("Stores: CPU seconds per GB, all three processes", RATE_WORKLOADS, _cpu),
            stores("Stores: the node's memory for each key, beyond its value", ["weight"], _weight),
            _section("Groups, in ordinary memory", groups, results, GROUP_WORKLOADS, _speed),
            _section("Groups: best variant", groups, results, GROUP_WORKLOADS, _how),
        ]
    )


def large_table(contenders: Sequence[Contender], large: Results, pool_mib: int) -> str:
    title = f"Peak extra memory in MiB with pools of {pool_mib} MiB, reader / owner"
    return _section(title, contenders, large, RATE_WORKLOADS, _memory)


def target_table(verdicts: Iterable[Verdict]) -> str:
    rows = [
        [v.subject, v.wanted, "", "not measured"]
        if v.met is None
        else [v.subject, v.wanted, f"{v.ratio:.3f}", OUTCOMES[v.met]]
        for v in verdicts
    ]
    return _table("Targets", ["", "Wanted", "Ratio", ""], rows)


def _speed(figure: Figure) -> str:
    if figure.rounds[0].workload in RATE_WORKLOADS:
        value = f"{figure.gb_per_s:.2f} GB/s"
    elif figure.time_ns < 1e6:
        value = f"{figure.time_ns / 1e3:.{2 if figure.time_ns < 1e4 else 1}f} us"
    else:
        value = f"{figure.time_ns / 1e6:.1f} ms"
    return f"{value} ±{figure.spread / 2:.0%}" if len(figure.rounds) > 1 else value


def _how(figure: Figure) -> str:
    return figure.variant or ", ".join(figure.paths)


def _cpu(figure: Figure) -> str:
    return f"{figure.cpu_s_per_gb:.3f}"


def _memory(figure: Figure) -> str:
    return " / ".join(f"{extra / 2**20:.1f}" for extra in figure.extra_bytes)


def _weight(figure: Figure) -> str:
    return f"{figure.bytes_per_key:.0f} bytes"


def _section(
    title: str,
    contenders: Sequence[Contender],
    results: Results,
    workloads: Sequence[str],
    cell: Callable[[Figure], str],
) -> str:
    columns = [w for w in workloads if any(results.best(c.name, w) for c in contenders)]
    rows, notes = [], []
    for contender in contenders:
        figures = [results.best(contender.name, workload) for workload in columns]
        if any(figures):
            rows.append([contender.title, *(cell(figure) if figure else "" for figure in figures)])
        elif set(columns) & set(contender.workloads) and results.why_skipped(contender.name):
            rows.append([contender.title, *("skipped" for _ in columns)])
            notes.append(
                f"\n{contender.title} was skipped: {results.why_skipped(contender.name)}\n"
            )
    header = ["", *(f"`{name}`" for name in columns)]
    return _table(title, header, rows) + "".join(notes) if rows else ""


def _table(title: str, header: list[str], rows: list[list[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [
        "| " + " | ".join(map(str.ljust, row, widths)) + " |"
        for row in [header, ["-" * width for width in widths], *rows]
    ]
    return f"\n### {title}\n\n" + "\n".join(lines) + "\n"
