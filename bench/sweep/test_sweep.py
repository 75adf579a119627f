"""The sweep draws, checks, reduces and publishes as documented."""

# The benchmark runs without pytest, so these are not its assertions.
# ruff: noqa: PT009, PT027

import json
import math
import os
import sys
import tempfile
import unittest
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from xml.etree import ElementTree

from bench.sweep import shapes
from bench.sweep.contest import Entrant, Times, contest
from bench.sweep.crew import Crew
from bench.sweep.figures import Cell, Sheet, Summary, Sweep, cache_sharing
from bench.sweep.publish import publish
from bench.sweep.setup import running
from bench.sweep.shapes import MIB, Shape
from bench.sweep.sides.pools import Pools, WrongBytesError
from bench.sweep.sides.side import Order
from bench.sweep.tables import command, reads, store
from bench.worker import Size, WorkerError, run_worker

PIECES = reads.FAMILIES[0]
WORKERS = Path(os.environ.get("BENCH_WORKERS", "target/release/bench"))


def sheet(*ratios: float) -> Sheet:
    cells = [
        Cell("", shape, {"direct": 1e4, "listed": 2e4}, "direct", {"NIXL": 1e4 * ratio, "x": 1e9})
        for shape, ratio in zip(PIECES.draw(1), ratios, strict=False)
    ]
    return Sheet("reads", "python", "shm", "Reads", 1, cells)


class Sizes(unittest.TestCase):
    def test_two_pieces_fall_in_each_factor_of_16(self) -> None:
        for seed in range(200):
            factors = Counter(int(math.log2(s.len_bytes / 64)) // 4 for s in PIECES.draw(seed))
            self.assertEqual(factors, dict.fromkeys(range(5), 2))

    def test_sizes_are_even_in_their_logarithm(self) -> None:
        drawn = [shape for seed in range(1000) for shape in PIECES.draw(seed)]
        for count in Counter(int(math.log2(shape.len_bytes)) for shape in drawn).values():
            self.assertAlmostEqual(count, 500, delta=75)

    def test_a_seed_repeats_its_sizes_and_another_does_not(self) -> None:
        self.assertEqual(PIECES.draw(5), PIECES.draw(5))
        self.assertNotEqual(PIECES.draw(5), PIECES.draw(6))

    def test_every_shape_is_within_its_ranges_and_of_whole_words(self) -> None:
        for family in (*reads.FAMILIES, *store.FAMILIES):
            for shape in (shape for seed in range(100) for shape in family.draw(seed)):
                self.assertTrue(family.counts[0] <= shape.count <= family.counts[1])
                self.assertTrue(family.block_bytes[0] <= shape.block_bytes <= family.block_bytes[1])
                self.assertEqual(shape.block_bytes % 8, 0)
                self.assertLessEqual(shape.len_bytes, 64 * MIB)

    def test_a_size_of_ones_own_is_parsed_or_refused(self) -> None:
        self.assertEqual(shapes.parse("blocks:3x4096").title, "3 blocks of 4.0 KiB")
        self.assertEqual(shapes.parse("piece:64").spelling, "piece:1x64")
        for wrong in ("piece:0", "piece:63", "piece:2x64", "pice:64", "keys:0x64", "keys:"):
            with self.subTest(wrong), self.assertRaises(ValueError):
                shapes.parse(wrong)

    def test_a_c_worker_takes_a_size_by_name(self) -> None:
        copy, size = [str(WORKERS / "loopback"), "--mode=writev"], Size(2, 1, 1)
        self.assertEqual(run_worker(copy, size, ["blocks:5x72"])[0].len_bytes, 360)
        for wrong in ("piece:1x63", "pice:1x64", "keys:0x64", "piece:1x64y", "keys:9x1048576"):
            with self.subTest(wrong), self.assertRaises(WorkerError):
                run_worker(copy, size, [wrong])


class Checks(unittest.TestCase):
    def test_only_the_right_bytes_in_the_right_blocks_pass(self) -> None:
        owner, reader = Pools(4096), Pools(4096)
        order = Order(1, shapes.parse("blocks:16x64"), "", 0, 1)
        owner.lay_out(order)
        reader.lay_out(order)
        self.assertRaises(WrongBytesError, reader.check, 0)
        reader.targets[:] = owner.sources
        self.assertRaises(WrongBytesError, reader.check, 0)
        reader.targets[reader.target_ids] = owner.sources[owner.source_ids]
        reader.check(0)
        reader.targets[-1, -1] ^= 1
        self.assertRaises(WrongBytesError, reader.check, 0)

    def test_the_echo_of_an_earlier_hand_off_fails(self) -> None:
        pools = Pools(4096)
        pools.lay_out(Order(1, shapes.parse("handoff:64"), "", 0, 2))
        pools.stamp(0)
        pools.targets[:] = pools.sources
        pools.check(0)
        pools.stamp(1)
        self.assertRaises(WrongBytesError, pools.check, 1)

    def test_a_wrong_copy_of_a_model_fails(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            model, other = (command.tiny_model(Path(folder, name)) for name in "ab")
            with self.assertRaisesRegex(WorkerError, "wrong bytes"):
                command.check_and_remove(other, model)

    def test_a_side_that_ends_fails_with_its_words(self) -> None:
        with self.assertRaisesRegex(WorkerError, "No module named"), Crew("none", ["a"], {}, {}):
            pass

    def test_a_server_that_ends_badly_fails(self) -> None:
        server = [sys.executable, "-c", "print('up'); exit(3)"]
        with self.assertRaisesRegex(WorkerError, "exited with"), running(server, {}, "up"):
            pass


class Figures(unittest.TestCase):
    def test_turns_alternate_and_a_time_is_their_median(self) -> None:
        taken = []

        def entrant(name: str, is_ours: bool, *times: float) -> Entrant:
            def turn(_shape: Shape) -> Times:
                taken.append(name)
                return {"put": times[taken.count(name) - 1]}

            return Entrant(name, is_ours, turn)

        unsuited = replace(entrant("c", False), suits=lambda _shape: False)
        entrants = [entrant("a", True, 10, 99, 20), entrant("b", False, 40, 1, 50), unsuited]
        (cell,) = contest(entrants, shapes.parse("value:64"), 3, "a", None)
        self.assertEqual("".join(taken), "abbaab")
        self.assertEqual((cell.verb, cell.ratio), ("put", 2))

    def test_a_sheet_has_the_geometric_mean_and_the_worst_against_the_fastest_peer(self) -> None:
        self.assertAlmostEqual(sheet(8, 0.5, 2).mean, 2)
        self.assertAlmostEqual(sheet(8, 0.5, 2).mean_of("listed"), 1)
        self.assertEqual(sheet(8, 0.5, 2).worst.name, "piece-2")

    def test_runs_give_their_medians_and_every_loss(self) -> None:
        summary = Summary([sheet(8, 0.5), sheet(0.1, 0.9), sheet(9, 4)])
        self.assertAlmostEqual(summary.mean, 2)
        self.assertEqual(summary.worst.ratio, 0.5)
        self.assertEqual([(c.ratio, runs) for c, runs in summary.losses()], [(0.1, 1), (0.5, 2)])

    def test_a_short_trip_counts_as_a_shared_cache(self) -> None:
        cells = [replace(sheet(1).worst, trip_ns=trip_ns) for trip_ns in (100, 450, 90)]
        self.assertEqual(cache_sharing(cells), "2 of 3 cells")
        self.assertEqual(cache_sharing(sheet(1).cells), "unknown")

    def test_only_reads_on_shm_count_in_the_listed_form(self) -> None:
        piece, handoff = shapes.parse("piece:64"), shapes.parse("handoff:64")
        forms = [reads.headline(path, s) for path in ("shm", "tcp") for s in (piece, handoff)]
        self.assertEqual(forms, ["listed", "direct", "direct", "direct"])


class Pages(unittest.TestCase):
    BLOCK = "<!-- bench:{} -->\nold\n<!-- /bench -->\n"

    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.root = Path(folder.name)
        (self.root / "docs").mkdir()
        self.readme, self.page = self.root / "README.md", self.root / "docs/performance.md"
        self.readme.write_text(self.BLOCK.format("sweep") + self.BLOCK.format("headline"))
        self.page.write_text(self.BLOCK.format("sweep-behind"))
        self.full = Sweep(sheets=[sheet(8, 0.5), sheet(0.1, 0.9), sheet(9, 4)], is_full=True)

    def test_the_json_fills_the_sweeps_tables_and_no_other(self) -> None:
        publish(Sweep.from_json(json.loads(json.dumps(asdict(self.full)))), self.root)
        self.assertRegex(self.readme.read_text(), r"`shm` +\| 2\.00 +\| 0\.50 ")
        self.assertIn(self.BLOCK.format("headline"), self.readme.read_text())
        self.assertRegex(self.page.read_text(), r"0\.10 +\| 1 of 3")
        dots = ElementTree.parse(self.root / "docs/sweep.svg").findall("{*}circle")
        self.assertEqual(len(dots), 12)

    def test_nothing_is_written_from_a_bad_or_partial_sweep(self) -> None:
        before = self.readme.read_text()
        for sweep, words in [
            (replace(self.full, failures=["crash"]), "crash"),
            (replace(self.full, skipped={"NIXL": "why"}), "skipped NIXL"),
            (replace(self.full, is_full=False), "left out"),
            (replace(self.full, sheets=self.full.sheets[:2]), "--runs 3"),
        ]:
            with self.subTest(words), self.assertRaisesRegex(ValueError, words):
                publish(sweep, self.root)
            self.assertEqual(self.readme.read_text(), before)
