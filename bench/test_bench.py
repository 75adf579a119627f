"""The benchmark catches what would make a figure false, and reduces figures as documented."""

# The benchmark needs only the standard library, so these are not pytest's assertions.
# ruff: noqa: PT009, PT027

import json
import os
import sys
import tempfile
import unittest
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

from bench import chart, peers
from bench.contender import Contender, Programs
from bench.contenders import all_contenders
from bench.publish import publish
from bench.results import Results, Run
from bench.rounds import run_rounds, run_scale
from bench.selection import select
from bench.tables import report, sections
from bench.targets import verdicts
from bench.worker import Report, Size, WorkerError, run_worker

TINY = Size(pool_mib=4, warmups=1, repeats=1)


def faulty(fault: str) -> list[str]:
    return [sys.executable, "-m", "bench.workers.faulty", "--mode", fault]


def faulty_store(fault: str) -> list[str]:
    workers = os.environ.get("BENCH_WORKERS", "target/release/bench")
    return [f"{workers}/faulty_store", "--mode", fault]


def bulk_results(*times: tuple[str, str, list[int]]) -> Results:
    results = Results()
    for contender, variant, rounds in times:
        for ns in rounds:
            results.add(contender, variant, Report("bulk", "", 0.0, ns, ns, ns, len_bytes=1000))
    return results


def fixed(**times_ns: int) -> list[str]:
    """A worker that reports these times for whichever of the workloads it is given."""
    script = (
        "import json, sys\n"
        f"for name in filter({times_ns}.get, sys.argv):\n"
        f"    print(json.dumps(dict(workload=name, median_ns={times_ns}[name])))"
    )
    return [sys.executable, "-S", "-c", script]


def measured(run: Run) -> dict[str, tuple[float, bool | None]]:
    return {v.subject: (round(v.ratio, 6), v.met) for v in verdicts(run) if v.ratio is not None}


class Workers(unittest.TestCase):
    def test_a_right_copy_passes_every_workload(self) -> None:
        reports = run_worker(faulty("none"), TINY, ["bulk", "kv32", "kv4", "small", "batch"])
        self.assertEqual([r.len_bytes for r in reports], [4 << 20] * 3 + [4096, 2_560_000])

    def test_a_call_has_ten_times_the_keys_with_ten_times_the_pool(self) -> None:
        (usual,), (tenfold,) = (
            run_worker(faulty("none"), Size(mib, 0, 1), ["call"]) for mib in (16, 160)
        )
        self.assertEqual((usual.block_count, tenfold.block_count), (625, 6250))

    def test_each_fault_fails_the_run(self) -> None:
        for fault, words in {
            "last-byte": "wrong bytes in block 1023",
            "ignored-ids": "wrong bytes",
            "only-warmup": "wrong bytes",
            "wrong-path": 'took the path "readv"',
            "short-count": "the stats count",
            "idle-twin": "wrong bytes",
        }.items():
            with self.subTest(fault), self.assertRaisesRegex(WorkerError, words):
                run_worker(faulty(fault), TINY, ["kv4"])

    def test_each_repeat_gives_its_twins_time_over_its_own(self) -> None:
        (turn,) = run_worker(faulty("slow-twin"), Size(4, warmups=1, repeats=3), ["kv4"])
        times_ns = sorted(round(10**13 / ratio) for ratio in turn.twin_ratios)
        self.assertEqual(times_ns, [turn.min_ns, turn.median_ns, turn.max_ns])

    def test_a_staging_buffer_shows_as_extra_memory_although_it_is_freed(self) -> None:
        size = Size(pool_mib=40, warmups=1, repeats=1)
        (staged,) = run_worker(faulty("staging"), size, ["bulk"])
        (direct,) = run_worker(faulty("none"), size, ["bulk"])
        self.assertGreater(staged.reader_extra_bytes or 0, 32 << 20)
        self.assertLess(direct.reader_extra_bytes or 0, 8 << 20)

    def test_a_bad_exit_code_or_a_missing_report_fails_the_run(self) -> None:
        for script, words in {"exit 3": "exited with 3", "true": r"reported \[\]"}.items():
            with self.subTest(script), self.assertRaisesRegex(WorkerError, words):
                run_worker(["sh", "-c", script], TINY, ["bulk"])

    def test_a_worker_that_cannot_run_here_is_skipped_with_its_reason(self) -> None:
        absent = Contender("absent", "", "peer", {"": ["sh", "-c", "echo no NIC >&2; exit 77"]})
        self.assertEqual(run_rounds([absent], TINY, 1).skipped, {"absent": "no NIC"})

    def test_a_variant_runs_only_the_workloads_that_it_suits(self) -> None:
        variants = {"any": faulty("none"), "some": faulty("none"), "none": ["false"]}
        only_for = {"some": ["kv4", "small"], "none": ["small"]}
        row = Contender("row", "", "peer", variants, ["bulk", "kv4"], only_for)
        ran = {work: set(by) for work, by in run_rounds([row], TINY, 1).reports["row"].items()}
        self.assertEqual(ran, {"bulk": {"any"}, "kv4": {"any", "some"}})


class Rounds(unittest.TestCase):
    def test_later_rounds_keep_only_the_variants_near_the_best_of_each_workload(self) -> None:
        variants = {"a": fixed(bulk=100, kv4=300), "b": fixed(bulk=110, kv4=200)}
        row = Contender(
            "row", "", "peer", {**variants, "c": fixed(bulk=112, kv4=900)}, ["bulk", "kv4"]
        )
        ran = run_rounds([row], TINY, 2).reports["row"]
        counts = {
            work: {name: len(rounds) for name, rounds in by.items()} for work, by in ran.items()
        }
        self.assertEqual(
            counts, {"bulk": {"a": 2, "b": 2, "c": 1}, "kv4": {"a": 1, "b": 2, "c": 1}}
        )

    def test_a_row_may_keep_all_of_its_variants(self) -> None:
        variants = {"a": fixed(bulk=100), "b": fixed(bulk=900)}
        row = Contender("row", "", "peer", variants, ["bulk"], keeps_variants=True)
        ran = run_rounds([row], TINY, 2).reports["row"]["bulk"]
        self.assertEqual({name: len(rounds) for name, rounds in ran.items()}, {"a": 2, "b": 2})

    def test_rivals_take_their_turns_together(self) -> None:
        names = [f"{maker}-{path}" for maker in "abcd" for path in ("shm", "tcp")]
        rows = [Contender(name, "", "peer", {"": fixed(bulk=1)}, ["bulk"]) for name in names]
        paths = [name[-3:] for name in run_rounds(rows, TINY, 1).turn_seconds]
        self.assertIn(paths, (["shm"] * 4 + ["tcp"] * 4, ["tcp"] * 4 + ["shm"] * 4))

    def test_turns_that_share_servers_follow_each_other_and_no_other_sees_those(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "log")

            @contextmanager
            def server(*_: object) -> Iterator[None]:
                os.environ["SERVER"] = str(len(log.read_text()) if log.exists() else 0)
                yield

            def row(name: str, servers: Path | None) -> Contender:
                command = [
                    "sh",
                    "-c",
                    f'echo {name[0]}$SERVER >>{log}; exec "$@"',
                    "-",
                    *fixed(bulk=1),
                ]
                return Contender(name, "", "store", {"": command}, ["bulk"], shared_servers=servers)

            rows = [
                row(f"{kind}{n}", Path("redis") if kind == "s" else None)
                for n in range(4)
                for kind in "so"
            ]
            with (
                mock.patch.dict("bench.workers.launch.SERVERS", redis=server),
                mock.patch("bench.peers.require_installed"),
                mock.patch("bench.machine.is_isolated"),
                mock.patch("bench.machine.interfaces_up", return_value=["lo"]),
            ):
                run_rounds(rows, TINY, 1)
            self.assertRegex(log.read_text(), r"^(o\n)*(s\d+\n)\2{3}(o\n)*$")
            self.assertEqual(log.read_text().count("o"), 4)

    def test_a_scale_row_takes_its_sizes_in_turn_in_each_of_its_rounds(self) -> None:
        rows = [
            Contender(name, "", "scale", {"": [name]}, ["bulk"], rounds_max=most)
            for name, most in {"often": None, "once": 1}.items()
        ]
        with mock.patch("bench.rounds.run_worker", return_value=[]) as worker:
            run_scale(rows, [Size(1, 1, 1), Size(10, 1, 1)], 2)
        turns = [f"{call.args[0][0]} {call.args[1].pool_mib}" for call in worker.call_args_list]
        self.assertEqual(turns, ["often 1", "often 10", "once 1", "once 10", "often 1", "often 10"])

    def test_no_budget_cuts_the_first_three_rounds(self) -> None:
        row = Contender("row", "", "peer", {"": fixed(bulk=1)}, ["bulk"])
        once = Contender("once", "", "peer", {"": fixed(bulk=1)}, ["bulk"], rounds_max=1)
        results = run_rounds([row, once], TINY, 5, budget_s=0)
        self.assertEqual(
            {k: len(v) for k, v in results.turn_seconds.items()}, {"row": 3, "once": 1}
        )

    def test_only_rivals_that_are_all_quick_run_past_the_third_round(self) -> None:
        turn_s = {"a": 1, "b": 1, "a-tcp": 1, "b-tcp": 9}
        rows = [Contender(name, "", "peer", {"": fixed(bulk=1)}, ["bulk"]) for name in turn_s]
        with mock.patch("bench.rounds._turn_s", lambda row, *_: turn_s[row.name]):
            results = run_rounds(rows, TINY, 5, budget_s=1000)
        rounds = {name: len(turns) for name, turns in results.turn_seconds.items()}
        self.assertEqual(rounds, {"a": 5, "b": 5, "a-tcp": 3, "b-tcp": 3})

    def test_a_failure_is_kept_and_the_other_rows_go_on(self) -> None:
        commands = {"bad": ["sh", "-c", "exit 3"], "good": fixed(bulk=1)}
        rows = [Contender(name, "", "peer", {"": run}, ["bulk"]) for name, run in commands.items()]
        run = Run(results=run_rounds(rows, TINY, 2))
        self.assertEqual(list(run.results.reports), ["good"])
        self.assertRegex("".join(run.failures), "exited with 3")

    def test_a_peer_is_not_even_imported_where_there_is_more_than_loopback(self) -> None:
        with mock.patch("bench.machine.interfaces_up", return_value=["lo"]):
            self.assertIs(peers.import_peer("json"), json)
        with (
            mock.patch("bench.machine.interfaces_up", return_value=["lo", "eth0"]),
            self.assertRaisesRegex(SystemExit, "77"),
        ):
            peers.import_peer("json")


class Stores(unittest.TestCase):
    def test_a_right_store_passes_every_workload(self) -> None:
        reports = run_worker(faulty_store("none"), TINY, ["bulk", "kv4", "small", "keys32"])
        self.assertEqual([r.len_bytes for r in reports], [4 << 20, 4 << 20, 4096, 4 << 20])

    def test_bytes_left_by_an_earlier_put_fail_the_run(self) -> None:
        with self.assertRaisesRegex(WorkerError, "wrong bytes"):
            run_worker(faulty_store("only-first-put"), TINY, ["kv32"])

    def test_the_time_covers_both_the_put_and_the_get(self) -> None:
        (slow,) = run_worker(faulty_store("slow"), TINY, ["bulk"])
        self.assertGreaterEqual(slow.min_ns, 2 * 20_000_000)

    def test_the_weight_of_a_key_is_what_the_store_keeps_for_it(self) -> None:
        (light,) = run_worker(faulty_store("none"), TINY, ["weight"])
        (heavy,) = run_worker(faulty_store("heavy"), TINY, ["weight"])
        assert light.bytes_per_key is not None
        self.assertAlmostEqual(heavy.bytes_per_key or 0, light.bytes_per_key + 4096, delta=512)

    def test_a_store_that_could_not_be_installed_has_a_row_with_the_reason(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "yuanrong.failure").write_text(
                "no wheel for this machine\nmake: Error 1\n"
            )
            programs = Programs(Path(), peers=Path(folder))
            rows = select(all_contenders(programs), ["yr-store*", "tw-store", "bulk"])
            results = run_rounds(rows[:2], TINY, 1)
        results.reports = bulk_results(("tw-store", "", [100])).reports
        table = report(rows, Run(results=results))
        self.assertRegex(table, r"openYuanrong, C\+\+ client.*\| skipped")
        self.assertRegex(table, r"openYuanrong, Python client.*\| skipped")
        self.assertEqual(table.count("could not be installed: no wheel for this machine"), 2 * 3)


class Figures(unittest.TestCase):
    def test_the_best_variant_is_the_one_with_the_best_median(self) -> None:
        results = bulk_results(("copy", "lucky", [10, 200, 200]), ("copy", "even", [90, 100, 130]))
        figure = results.best("copy", "bulk")
        assert figure
        self.assertEqual((figure.variant, figure.gb_per_s, figure.spread), ("even", 10.0, 0.4))

    def test_a_target_is_met_or_missed(self) -> None:
        for ours_ns, verdict in [(100, (0.9, True)), (180, (0.5, False))]:
            results = bulk_results(("copy", "", [90]), ("tw-mapped", "", [ours_ns]))
            self.assertEqual(
                measured(Run(results=results)), {"`bulk`: speed of tw-mapped / copy": verdict}
            )

    def test_the_best_peer_is_the_fastest_on_the_path_and_is_named(self) -> None:
        times = {"tw-tcp": 100, "mpi-tcp": 300, "nixl-tcp": 110, "nixl-shm": 10}
        results = bulk_results(*((name, "", [ns]) for name, ns in times.items()))
        subject = "`bulk`: speed of tw-tcp / nixl-tcp (best peer; mc-tcp not measured)"
        self.assertEqual(measured(Run(results=results)), {subject: (1.1, False)})

    def test_the_store_is_held_against_each_store(self) -> None:
        times = {"tw-store": 100, "yr-store": 110, "yr-store-py": 200, "mc-store": 900}
        results = bulk_results(*((name, "", [ns]) for name, ns in times.items()))
        wanted = {
            "`bulk`: speed of tw-store / yr-store (best store)": (1.1, False),
            "`bulk`: speed of tw-store / yr-store-py": (2.0, True),
            "`bulk`: speed of tw-store / mc-store": (9.0, True),
        }
        self.assertEqual(measured(Run(results=results)), wanted)

    def test_a_target_on_time_wants_less(self) -> None:
        run = Run()
        for name, ns in {"nixl-shm": 100, "tw-mapped": 150, "py-mapped": 400}.items():
            run.results.add(name, "", Report("small", median_ns=ns))
        self.assertEqual(list(measured(run).values()), [(1.5, False), (4.0, True)])

    def test_python_is_held_against_the_median_of_all_its_twins(self) -> None:
        run = Run()
        for ratios in ([0.5, 0.9, 2.0], [0.8, 0.96]):
            run.results.add("py-tcp", "", Report("kv4", median_ns=1, twin_ratios=ratios))
        subject = "`kv4`: speed of py-tcp / the same fetch from C"
        self.assertEqual(measured(run), {subject: (0.9, False)})

    def test_growth_is_that_of_the_cost_of_one_item(self) -> None:
        run = Run()
        run.usual.add("scale-call-tcp", "", Report("call", median_ns=1000, block_count=10))
        run.tenfold.add("scale-call-tcp", "", Report("call", median_ns=16000, block_count=100))
        self.assertEqual(measured(run), {"A key in a call: `tcp`, tenfold / usual": (1.6, False)})

    def test_only_rows_that_a_peer_beats_are_listed_as_behind(self) -> None:
        results = bulk_results(
            ("tw-mapped", "", [50]), ("tw-ring", "", [200]), ("mpi-shm", "", [100])
        )
        behind = sections(all_contenders(Programs(Path())), Run(results=results))["behind"].text
        (row,) = behind.splitlines()[2:]
        self.assertRegex(row, r"ring only.*5\.00 GB/s.*Open MPI.*10\.00 GB/s.*2\.00")

    def test_only_takes_contenders_and_workloads_and_refuses_other_names(self) -> None:
        contenders = all_contenders(Programs(Path()))
        chosen = [(c.name, c.workloads) for c in select(contenders, ["mpi-*", "kv4"])]
        self.assertEqual(chosen, [("mpi-shm", ["kv4"]), ("mpi-tcp", ["kv4"])])
        with self.assertRaisesRegex(ValueError, "'kv8' matches none of copy"):
            select(contenders, ["kv8"])


class Pages(unittest.TestCase):
    BLOCK = "<!-- bench:speed -->\nold\n<!-- /bench -->\n"

    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.root = Path(folder.name)
        (self.root / "docs").mkdir()
        self.readme, self.page = self.root / "README.md", self.root / "docs/performance.md"
        self.readme.write_text(self.BLOCK)
        results = bulk_results(("tw-mapped", "", [50]), ("mpi-shm", "", [100]))
        self.full = Run(results=results, is_full=True)

    def test_the_json_of_a_run_fills_the_marked_tables_and_nothing_else(self) -> None:
        self.page.write_text(f"before\n{self.BLOCK}after\n")
        publish(Run.from_json(json.loads(json.dumps(asdict(self.full)))), self.root)
        page = self.page.read_text()
        self.assertRegex(page, r"(?s)^before\n<!--.*mapped memory +\| 20\.00 GB/s.*-->\nafter\n$")
        self.assertNotIn("old", page)
        publish(self.full, self.root)
        self.assertEqual(self.page.read_text(), page)

    def test_the_tables_of_the_sweep_are_left_alone(self) -> None:
        self.page.write_text(theirs := self.BLOCK.replace("speed", "sweep-tables"))
        publish(self.full, self.root)
        self.assertEqual(self.page.read_text(), theirs)

    def test_nothing_is_written_from_a_bad_run_or_for_a_bad_page(self) -> None:
        for run, page, words in [
            (Run(results=self.full.results), self.BLOCK, "small pools"),
            (Run(usual=Results(failed={"row": "crash"}), is_full=True), self.BLOCK, "crash"),
            (self.full, self.BLOCK.replace("speed", "sped"), "no table 'sped'"),
            (self.full, self.BLOCK.replace("speed", "targets"), "no table 'targets'"),
            (self.full, self.BLOCK.replace("speed", "groups"), "did not measure"),
            (self.full, f"<!-- bench:speed -->\nprose\n{self.BLOCK}", "lacks its"),
        ]:
            self.page.write_text(page)
            with self.subTest(words), self.assertRaisesRegex(ValueError, words):
                publish(run, self.root)
            self.assertEqual((self.readme.read_text(), self.page.read_text()), (self.BLOCK, page))

    def test_a_bar_is_as_long_as_its_speed(self) -> None:
        bars = ElementTree.fromstring(chart.draw(self.full.results)).findall("{*}rect")
        ours, theirs = (float(bar.attrib["width"]) for bar in bars)
        self.assertEqual(ours / theirs, 2)
