"""Writes a run as Markdown."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from bench import scale
from bench.contender import (
    GROUP_WORKLOADS,
    LARGE_WORKLOADS,
    STANDARD_WORKLOADS,
    STORE_WORKLOADS,
    Contender,
    Kind,
)
from bench.contenders.tensorwire import MODES
from bench.results import Figure, Results, Run
from bench.targets import SAME_MACHINE, STORES, TCP, Verdict, speedup, verdicts

RATE_WORKLOADS = (*LARGE_WORKLOADS, "keys32")
OUTCOMES = {True: "met", False: "**missed**"}
# Our rows from C, and the peers that do the same job.
RIVALS = {
    **{f"tw-{mode}": TCP if mode == "tcp" else SAME_MACHINE for mode in MODES},
    "tw-store": STORES,
    **{f"tw-group-{mode}": ("mpi-group-shm",) for mode in ("shm", "mapped")},
    "tw-group-tcp": ("mpi-group-tcp",),
    "torch-tw": ("torch-gloo",),
}
HEADLINE = ("tw-mapped", "tw-ordinary", *SAME_MACHINE, "tw-tcp", *TCP)


@dataclass(frozen=True)
class Section:
    title: str
    # Empty if nothing of it was measured.
    text: str


def sections(contenders: Sequence[Contender], run: Run) -> dict[str, Section]:
    """By the names under which a page asks for them."""

    def of_kind(*kinds: Kind) -> list[Contender]:
        return [contender for contender in contenders if contender.kind in kinds]

    def cells(
        rows: Sequence[Contender], workloads: Sequence[str], cell: Callable[[Figure], str]
    ) -> str:
        return _cells(rows, run.results, workloads, cell)

    pairs = of_kind("limit", "peer", "tensorwire", "python")
    stores, groups, scaled = of_kind("store"), of_kind("group"), of_kind("scale")
    headline = [contender for name in HEADLINE for contender in pairs if contender.name == name]
    made = [
        ("conditions", "The run", "".join(f"- {k}: {v}\n" for k, v in run.conditions.items())),
        (
            "speed",
            "Speed, and half the range of the rounds",
            cells(pairs, STANDARD_WORKLOADS, _speed),
        ),
        ("headline", "", cells(headline, STANDARD_WORKLOADS, _value)),
        ("batch", "A call with 10,000 tensors", cells(pairs, ["batch"], _speed)),
        ("variants", "Best variant, or path taken", cells(pairs, STANDARD_WORKLOADS, _how)),
        ("cpu", "CPU seconds per GB, both sides together", cells(pairs, RATE_WORKLOADS, _cpu)),
        (
            "memory",
            "Peak extra memory in MiB, reader / owner",
            cells(pairs, RATE_WORKLOADS, _memory),
        ),
        ("stores", "Stores: a put plus a get", cells(stores, STORE_WORKLOADS, _speed)),
        ("store-variants", "Stores: best variant, or path", cells(stores, STORE_WORKLOADS, _how)),
        ("store-cpu", "Stores: CPU seconds per GB", cells(stores, RATE_WORKLOADS, _cpu)),
        (
            "store-keys",
            "Stores: memory for a key, beyond its value",
            cells(stores, ["weight"], _weight),
        ),
        ("groups", "Groups", cells(groups, GROUP_WORKLOADS, _speed)),
        ("group-variants", "Groups: best variant", cells(groups, GROUP_WORKLOADS, _how)),
        ("idle", "Idle, as a share of a core", _idle(of_kind("idle"), run.results)),
        ("scale", "Scale: the cost of each item", _scale(run)),
        ("beside", "A small fetch beside a large one", _beside(scaled, run)),
        (
            "scale-memory",
            "Peak extra memory in MiB with tenfold pools, reader / owner",
            _cells(scaled, run.tenfold, RATE_WORKLOADS, _memory),
        ),
        ("behind", "Where a peer is faster", _behind(contenders, run.results)),
        ("targets", "Targets", _targets(verdicts(run))),
    ]
    return {name: Section(title, text) for name, title, text in made}


def report(contenders: Sequence[Contender], run: Run) -> str:
    """Leaves out the section without a title, which repeats others."""
    shown = (section for section in sections(contenders, run).values() if section.title)
    return "".join(f"\n### {section.title}\n\n{section.text}" for section in shown if section.text)


def target_table(judged: Iterable[Verdict]) -> str:
    return f"\n### Targets\n\n{_targets(judged)}"


def _targets(judged: Iterable[Verdict]) -> str:
    rows = [
        [v.subject, v.wanted, "", "not measured"]
        if v.met is None
        else [v.subject, v.wanted, f"{v.ratio:.3f}", OUTCOMES[v.met]]
        for v in judged
    ]
    return markdown(["", "Wanted", "Ratio", ""], rows)


def _behind(contenders: Sequence[Contender], results: Results) -> str:
    titles, rows, is_compared = {c.name: c.title for c in contenders}, [], False
    for contender in contenders:
        for work in contender.workloads:
            peer = results.fastest(RIVALS.get(contender.name, ()), work)
            ratio = speedup(results, contender.name, peer, work)
            ours, theirs = results.best(contender.name, work), results.best(peer or "", work)
            is_compared |= ratio is not None
            if peer and ours and theirs and ratio and ratio < 1:
                figures = [_speed(ours), titles[peer], _speed(theirs), f"{1 / ratio:.2f}"]
                rows.append([contender.title, f"`{work}`", *figures])
    header = ["", "Workload", "Figure", "Best peer", "Its figure", "Times as fast"]
    return markdown(header, rows) or ("Nowhere in this run.\n" if is_compared else "")


def _idle(contenders: Sequence[Contender], results: Results) -> str:
    roles = ("node", "owner", "reader")
    rows = [
        [c.title, *(_amount(results.named(c.name, "idle", f"{r}_share"), "share") for r in roles)]
        for c in contenders
        if results.best(c.name, "idle")
    ]
    return markdown(["", *map(str.capitalize, roles)], rows)


def _scale(run: Run) -> str:
    rows = []
    for cost in (*scale.KEYS, *scale.THEIRS, *scale.OTHERS):
        sizes, growth = (run.usual, run.tenfold), cost.growth(run)
        if counts := [f"{items:,}" for results in sizes if (items := cost.items(results))]:
            amounts = (_amount(cost.each(results), cost.unit) for results in sizes)
            rows.append(
                [cost.title, " and ".join(counts), *amounts, f"{growth:.2f}" if growth else ""]
            )
    return markdown(["", "Items", "Usual", "Tenfold", "Growth"], rows)


def _beside(contenders: Sequence[Contender], run: Run) -> str:
    columns = {
        "large_ns": "Its time",
        "alone_p99_ns": "Small alone, 99%",
        "median_ns": "Beside, median",
        "p99_ns": "Beside, 99%",
        "longest_ns": "Longest",
    }
    rows = []
    for contender in contenders:
        for results in (run.usual, run.tenfold):
            if figure := results.best(contender.name, "beside"):
                times = (duration(figure.named(name)) for name in columns)
                size, samples = figure.rounds[0].len_bytes >> 20, figure.named("samples")
                rows.append([contender.title, f"{size:,} MiB", *times, f"{samples:,.0f}"])
    return markdown(["", "Large fetch", *columns.values(), "Samples"], rows)


def _amount(value: float | None, unit: scale.Unit) -> str:
    if value is None:
        return ""
    if unit == "ns":
        return duration(value)
    return f"{value:,.0f} bytes" if unit == "bytes" else f"{value:.4%}"


def duration(time_ns: float) -> str:
    if time_ns < 1e6:
        return f"{time_ns / 1e3:.{2 if time_ns < 1e4 else 1}f} us"
    return f"{time_ns / 1e6:.{2 if time_ns < 1e7 else 1}f} ms"


def _value(figure: Figure) -> str:
    is_rate = figure.rounds[0].workload in RATE_WORKLOADS
    return f"{figure.gb_per_s:.2f} GB/s" if is_rate else duration(figure.time_ns)


def _speed(figure: Figure) -> str:
    return _value(figure) + (f" ±{figure.spread / 2:.0%}" if len(figure.rounds) > 1 else "")


def _how(figure: Figure) -> str:
    return figure.variant or ", ".join(figure.paths)


def _cpu(figure: Figure) -> str:
    return f"{figure.cpu_s_per_gb:.3f}"


def _memory(figure: Figure) -> str:
    return " / ".join(f"{extra / 2**20:.1f}" for extra in figure.extra_bytes)


def _weight(figure: Figure) -> str:
    return f"{figure.bytes_per_key:.0f} bytes"


def _cells(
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
    return markdown(["", *(f"`{name}`" for name in columns)], rows) + "".join(notes)


def markdown(header: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return ""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)
