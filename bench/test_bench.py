"""The benchmark catches what would make a figure false, and reduces figures as documented."""

# The benchmark needs only the standard library, so these are not pytest's assertions.
# ruff: noqa: PT009, PT027

import sys
import unittest
from pathlib import Path

from bench.contender import Contender, Programs
from bench.contenders import all_contenders
from bench.results import Results
from bench.rounds import run_rounds
from bench.selection import select
from bench.targets import verdicts
from bench.worker import Report, Size, WorkerError, run_worker

TINY = Size(pool_mib=4, warmups=1, repeats=1)


def faulty(fault: str) -> list[str]:
    return [sys.executable, "-m", "bench.workers.faulty", "--mode", fault]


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

    def test_only_takes_contenders_and_workloads_and_refuses_other_names(self) -> None:
        contenders = all_contenders(Programs(Path()))
        chosen = [(c.name, c.workloads) for c in select(contenders, ["mpi-*", "kv4"])]
        self.assertEqual(chosen, [("mpi-shm", ["kv4"]), ("mpi-tcp", ["kv4"])])
        with self.assertRaisesRegex(ValueError, "'kv8' matches none of copy"):
            select(contenders, ["kv8"])
