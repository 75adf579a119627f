"""The connector's workers move real bytes, and report each transfer once, after it has ended."""

import itertools
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest
from engines import BLOCK, Rank, admit, consumer, prefill, request

import doubles
import tensorwire as tw
from samples import both_transports
from tensorwire._vllm.scheduler import Plan
from tensorwire._vllm.worker import Ended, Options, Worker

LENGTH, THEIRS, OURS = 4 * BLOCK + 1, [7, 2, 9, 4], [5, 11, 1, 3]


class HandOff:
    def __init__(self, local_blocks=0):
        params, self.sending = prefill(LENGTH, THEIRS)
        asked = request(LENGTH, params)
        self.loading = admit(consumer(), asked, OURS, local_blocks * BLOCK)
        self.sent = Ended(sent={self.sending.sends[0].request_id})
        self.loaded = Ended(loaded={asked.request_id})
        self.failed = Ended(loaded={asked.request_id}, failed={asked.request_id})


@pytest.fixture
def rank(node):
    made = []

    def make(**options):
        made.append(Rank(node.address, **options))
        return made[-1]

    yield make
    for one in made:
        assert one.worker.poll() == Ended()
        one.worker.close()


@pytest.fixture
def hand_off():
    return HandOff()


@pytest.mark.parametrize("pages", [1, 2])
def test_a_load_fills_only_the_tail_and_frees_prefills_blocks(rank, pages, caplog):
    hand_off = HandOff(local_blocks=1)
    sender, loader = rank(filled=True, pages=pages), rank(filled=False, pages=pages)
    loader.worker.start_loads(hand_off.loading)
    assert loader.worker.poll() == Ended()
    sender.worker.start_sends(hand_off.sending)
    assert loader.next_ended() == hand_off.loaded
    assert loader.holds(OURS[1:], THEIRS[1:])
    assert sender.next_ended() == hand_off.sent
    assert not caplog.records


def test_blocks_that_nobody_takes_are_freed_after_the_ttl(rank, hand_off, caplog):
    sender = rank(filled=True, ttl=0.05)
    sender.worker.start_sends(hand_off.sending)
    assert sender.next_ended() == hand_off.sent
    assert "Timeout" in caplog.text


def test_a_load_of_blocks_that_never_come_fails(rank, hand_off, caplog):
    loader = rank(filled=False, wait=0.05)
    loader.worker.start_loads(hand_off.loading)
    assert loader.next_ended() == hand_off.failed
    assert "NotFound" in caplog.text


def test_a_refused_load_fails_at_once(rank, caplog):
    loader = rank(filled=False)
    loader.worker.start_loads(Plan(refusals={"r": "the reason"}))
    assert loader.worker.poll() == Ended(loaded={"r"}, failed={"r"})
    assert "the reason" in caplog.text


def test_a_load_that_fails_frees_prefills_blocks(rank, hand_off, caplog):
    sender, loader = rank(filled=True, heads=2), rank(filled=False, heads=4)
    sender.worker.start_sends(hand_off.sending)
    loader.worker.start_loads(hand_off.loading)
    assert loader.next_ended() == hand_off.failed
    assert "Mismatch" in caplog.text
    assert sender.next_ended() == hand_off.sent


def test_an_aborted_load_has_ended_when_it_is_reported(rank, hand_off):
    sender, loader = rank(filled=True), rank(filled=False)
    loader.worker.start_loads(hand_off.loading)
    assert loader.next_ended(finished=hand_off.loaded.loaded) == hand_off.failed
    sender.worker.start_sends(hand_off.sending)
    assert sender.next_ended() == hand_off.sent
    assert loader.holds([], [])


def test_transfers_that_cannot_start_are_reported_and_do_not_stop_the_engine(rank, hand_off):
    both = rank(filled=True)
    both.worker.close()
    both.worker.start_sends(hand_off.sending)
    assert both.next_ended() == hand_off.sent
    both.worker.start_loads(hand_off.loading)
    assert both.next_ended() == hand_off.failed


@pytest.mark.parametrize(
    ("extra", "text"),
    [
        ({"tll": 5}, "'tll'"),
        ({"token": "x"}, "'token'"),
        ({"ttl": 0}, "ttl must be"),
        ({"ttl": float("nan")}, "ttl must be"),
        ({"wait": "5"}, "wait must be"),
        ({"wait": True}, "wait must be"),
        ({"model": 5}, "model must be"),
    ],
)
def test_a_bad_option_is_named(extra, text):
    with pytest.raises(ValueError, match=text):
        Options.parse(extra)


@pytest.mark.parametrize("shape", [(2, 8, 16, 2, 64), (8, 4, 16, 64), (9, 2, 16, 64)])
def test_a_cache_of_an_unknown_shape_is_refused(shape):
    with pytest.raises(tw.Unsupported, match="2 KV heads"):
        Worker([np.zeros(shape)], Options.parse({}), blocks=8, heads=2, rank=0, size=1)


def rank_script(script, data, source):
    return script(f"""
        import logging, pickle
        sys.path[:0] = {[str(path) for path in Path(__file__).parents[:2]]}
        from engines import Rank
        logging.basicConfig()
        data = pickle.loads({pickle.dumps(data)})
        {source}
    """)


def finish_together(scripts_and_lines):
    """No rank may leave while another still needs its offers or skips."""
    for one, line in scripts_and_lines:
        one.expect(line)
    for one, _ in scripts_and_lines:
        one.tell()
        one.finish()


@pytest.mark.slow
def test_a_load_fails_when_prefill_dies_under_it(script, rank, reader, hand_off):
    source = """
        sender = Rank(address, filled=True)
        sender.worker.start_sends(data)
        input()"""
    sender = rank_script(script, hand_off.sending, source)
    while not reader.exists([hand_off.sending.sends[0].key])[0]:
        assert sender.process.poll() is None
    sender.process.send_signal(signal.SIGSTOP)
    loader = rank(filled=False, wait=1)
    loader.worker.start_loads(hand_off.loading)
    assert loader.worker.poll() == Ended()
    sender.process.kill()
    sender.finish(-signal.SIGKILL)
    assert loader.next_ended() == hand_off.failed


@pytest.mark.slow
@both_transports
def test_blocks_move_between_all_tensor_parallel_sizes(script, transport):
    """With fewer heads than ranks, several hold the same. All 4 blocks cached is a skip."""
    cases = [
        (heads, {"prefill": senders, "decode": loaders}, local, vars(HandOff(local)))
        for heads, senders, loaders, local in itertools.product(
            (4, 2), (1, 2, 4), (1, 2, 4), (0, 3, 4)
        )
    ]
    source = f"""
        side, rank, cases = data
        checked, ranks = 0, {{}}
        for heads, sizes, local, hand_off in cases:
            size = sizes[side]
            if rank >= size:
                continue
            if (heads, size) not in ranks:
                ranks[heads, size] = Rank(
                    address, filled=side == "prefill", heads=heads, rank=rank, size=size,
                    transports=[{transport!r}],
                )
            mine = ranks[heads, size]
            if side == "prefill":
                mine.worker.start_sends(hand_off["sending"])
                assert mine.next_ended() == hand_off["sent"]
            else:
                mine.cache[:] = -1
                mine.worker.start_loads(hand_off["loading"])
                assert local == 4 or mine.next_ended() == hand_off["loaded"]
                assert mine.holds({OURS}[local:], {THEIRS}[local:])
            checked += 1
        print(checked)
        input()"""
    finish_together(
        [
            (
                rank_script(script, (side, rank, cases), source),
                str(sum(rank < sizes[side] for _, sizes, *_ in cases)),
            )
            for side, rank in itertools.product(("prefill", "decode"), range(4))
        ]
    )


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("transport", ["cuda_ipc", "tcp"])
def test_blocks_move_between_simulated_gpus(script, monkeypatch, transport):
    source = f"""
        hand_off, rank = data
        options = {{"device": f"cuda:{{rank + 1}}", "transports": [{transport!r}]}}
        if rank < 0:
            mine = Rank(address, filled=True, **options)
            mine.worker.start_sends(hand_off["sending"])
            assert mine.next_ended() == hand_off["sent"]
        else:
            mine = Rank(address, filled=False, rank=rank, size=2, **options)
            mine.worker.start_loads(hand_off["loading"])
            assert mine.next_ended() == hand_off["loaded"]
            assert mine.holds({OURS[1:]}, {THEIRS[1:]})
            assert mine.worker.peer.stats().transports[{transport!r}].received_bytes
        print("ended")
        input()"""
    hand_off = vars(HandOff(local_blocks=1))
    with doubles.Machine() as machine:
        for name, value in machine.env().items():
            monkeypatch.setenv(name, value)
        finish_together(
            [(rank_script(script, (hand_off, rank), source), "ended") for rank in (-1, 0, 1)]
        )
