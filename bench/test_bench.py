"""The benchmark catches what would make a figure false, and reduces figures as documented."""

# The benchmark needs only the standard library, so these are not pytest's assertions.
# ruff: noqa: PT009, PT027

import os
import sys
import tempfile
import unittest
from pathlib import Path

from bench.contender import Contender, Programs
from bench.contenders import all_contenders
from bench.results import Results
from bench.rounds import run_rounds
from bench.selection import select
from bench.tables import figure_tables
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


class Workers(unittest.TestCase):
    def test_a_right_copy_passes_every_workload(self) -> None:
        reports = run_worker(faulty("none"), TINY, ["bulk", "kv32", "kv4", "small", "batch"])
        self.assertEqual([r.len_bytes for r in reports], [4 << 20] * 3 + [4096, 2_560_000])

    def test_each_fault_fails_the_run(self) -> None:
        for fault, words in {
            "last-byte": "wrong bytes in block 1023",
            "ignored-ids": "wrong bytes",
            "only-warmup": "wrong bytes",
            "wrong-path": 'took the path "readv"',
            "short-count": "the stats count",
        }.items():
            with self.subTest(fault), self.assertRaisesRegex(WorkerError, words):
                run_worker(faulty(fault), TINY, ["kv4"])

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


class Stores(unittest.TestCase):
    def test_a_right_store_passes_every_workload(self) -> None:
        reports = run_worker(faulty_store("none"), TINY, ["bulk", "kv4", "small", "keys32"])
        self.assertEqual([r.len_bytes for r in reports], [4 << 20, 4 << 20, 4096, 4 << 20])

    def test_bytes_left_by_an_earlier_put_fail_the_run(self) -> None:
        with self.assertRaisesRegex(WorkerError, "wrong bytes"):
            run_worker(faulty_store("only-first-put"), TINY, ["kv32"])

    def test_the_time_covers_both_the_put_and_the_get(self) -> None:
        (report,) = run_worker(faulty_store("slow"), TINY, ["bulk"])
        self.assertGreaterEqual(report.min_ns, 2 * 20_000_000)

    def test_the_weight_of_a_key_is_what_the_store_keeps_for_it(self) -> None:
        (light,) = run_worker(faulty_store("none"), TINY, ["weight"])
        (heavy,) = run_worker(faulty_store("heavy"), TINY, ["weight"])
        assert light.bytes_per_key is not None
        self.assertAlmostEqual(heavy.bytes_per_key or 0, light.bytes_per_key + 4096, delta=512)

    def test_a_store_that_could_not_be_installed_has_a_row_with_the_reason(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "failure").write_text("no wheel for this machine\nmake: Error 1\n")
            programs = Programs(Path(), yuanrong=Path(folder))
            rows = select(all_contenders(programs), ["*-store", "yr-store-py", "bulk"])
            results = run_rounds(rows[:2], TINY, 1)
        results.reports = bulk_results(("tw-store", "", [100])).reports
        table = figure_tables(rows, results)
        self.assertRegex(table, r"openYuanrong, C\+\+ client.*\| skipped")
        self.assertRegex(table, r"openYuanrong, Python client.*\| skipped")
        self.assertEqual(table.count("could not be installed: no wheel for this machine"), 2 * 3)


class Figures(unittest.TestCase):
    def test_the_best_variant_is_the_one_with_the_best_median(self) -> None:
        results = bulk_results(("copy", "lucky", [10, 200, 200]), ("copy", "even", [90, 100, 130]))
        figure = results.best("copy", "bulk")
        assert figure
        self.assertEqual((figure.variant, figure.gb_per_s, figure.spread), ("even", 10.0, 0.4))

    def test_a_target_is_met_missed_or_not_measured(self) -> None:
        for ours_ns, ratio, met in [(125, 0.8, True), (200, 0.5, False)]:
            results = bulk_results(("copy", "", [100]), ("tw-mapped", "", [ours_ns]))
            bulk, kv32, *_ = verdicts(results, Results())
            self.assertEqual((bulk.ratio, bulk.met, kv32.met), (ratio, met, None))

    def test_the_store_is_held_against_each_openyuanrong_row(self) -> None:
        times = {"tw-store": 100, "yr-store": 110, "yr-store-py": 200}
        results = bulk_results(*((name, "", [ns]) for name, ns in times.items()))
        measured = [(v.ratio, v.met) for v in verdicts(results, Results()) if v.ratio]
        self.assertEqual(measured, [(1.1, False), (2.0, True)])

    def test_only_takes_contenders_and_workloads_and_refuses_other_names(self) -> None:
        contenders = all_contenders(Programs(Path()))
        chosen = [(c.name, c.workloads) for c in select(contenders, ["mpi-*", "kv4"])]
        self.assertEqual(chosen, [("mpi-shm", ["kv4"]), ("mpi-tcp", ["kv4"])])
        with self.assertRaisesRegex(ValueError, "'kv8' matches none of copy"):
            select(contenders, ["kv8"])
