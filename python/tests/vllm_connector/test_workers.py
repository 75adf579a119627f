"""The connector's workers move real bytes, and report each transfer once, after it has ended."""

import itertools
import os
import pickle
import signal
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from engines import OURS, THEIRS, UNTOUCHED, HandOff, hand_over, ranks_of

import doubles
import tensorwire as tw
from samples import both_transports
from tensorwire._vllm.routes import heads_of, routes
from tensorwire._vllm.scheduler import Plan
from tensorwire._vllm.worker import Ended, Options, Worker


@pytest.fixture
def rank(node):
    with ranks_of(node.address) as make:
        yield make


@pytest.mark.parametrize("pages", [1, 2])
def test_a_load_fills_only_the_tail_and_frees_prefills_blocks(rank, pages, caplog):
    sender, loader = rank(filled=True, pages=pages), rank(filled=False, pages=pages)
    hand_off = HandOff([sender.id], local_blocks=1)
    loader.worker.start_loads(hand_off.loading)
    assert loader.worker.poll() == Ended()
    sender.worker.start_sends(hand_off.sending)
    assert loader.next_ended() == hand_off.loaded
    assert loader.holds(OURS[1:], THEIRS[1:])
    assert sender.next_ended() == hand_off.sent
    assert not caplog.records


@pytest.mark.parametrize("heads", [1, 2, 6, 8, 12])
def test_routes_cover_each_ranks_heads_and_count_each_senders_readers(heads):
    """Also for numbers of senders that no engine has, since a client can alter that."""
    sizes = [size for size in range(1, 25) if not (heads % size and size % heads)]
    for count, size in itertools.product(range(1, 25), sizes):
        senders = [str(index) for index in range(count)]
        by_rank = [routes("k", senders, heads=heads, rank=rank, size=size) for rank in range(size)]
        visits = Counter(route.sender for own in by_rank for route in own)
        assert visits.keys() == set(senders)
        for rank, own in enumerate(by_rank):
            assert [h for route in own for h in route.heads] == list(heads_of(rank, size, heads))
            for route in own:
                assert route.readers == visits[route.sender]
                if count in sizes:
                    assert set(route.heads) <= set(heads_of(int(route.sender), count, heads))


def test_hand_offs_are_spread_over_the_senders_of_one_head():
    chosen = [routes(str(key), "abcd", heads=1, rank=0, size=1) for key in range(64)]
    assert {route.sender for own in chosen for route in own if route.heads} == set("abcd")


def test_blocks_that_nobody_takes_are_freed_after_the_ttl(rank, caplog):
    sender = rank(filled=True, ttl=0.05)
    hand_off = HandOff([sender.id])
    sender.worker.start_sends(hand_off.sending)
    assert sender.next_ended() == hand_off.sent
    assert "Timeout" in caplog.text


def test_a_load_of_blocks_that_never_come_fails(rank, caplog):
    hand_off = HandOff([rank(filled=True).id])
    assert rank(filled=False, wait=0.05).load(hand_off) == hand_off.failed
    assert "NotFound" in caplog.text


def test_a_skip_reaches_every_sender_though_the_decoder_takes_no_further_step(rank, caplog):
    senders = [rank(filled=True, rank=n, size=2) for n in range(2)]
    hand_off = HandOff([sender.id for sender in senders], local_blocks=4)
    rank(filled=False).worker.start_loads(hand_off.loading)
    for sender in senders:
        sender.worker.start_sends(hand_off.sending)
        assert sender.next_ended() == hand_off.sent
    assert not caplog.records


def test_a_load_is_reported_once_its_last_sender_has_been_read(rank):
    first, last = (rank(filled=True, rank=n, size=2) for n in range(2))
    loader, hand_off = rank(filled=False), HandOff([first.id, last.id])
    loader.worker.start_loads(hand_off.loading)
    first.worker.start_sends(hand_off.sending)
    while first.worker.poll() != hand_off.sent:
        assert loader.worker.poll() == Ended()
        time.sleep(0.002)
    assert loader.worker.poll() == Ended()
    last.worker.start_sends(hand_off.sending)
    assert loader.next_ended() == hand_off.loaded
    assert loader.holds(OURS, THEIRS)
    assert last.next_ended() == hand_off.sent


def test_a_load_that_is_aborted_between_two_senders_frees_the_late_one(rank, caplog):
    first, late = (rank(filled=True, rank=n, size=2, ttl=2) for n in range(2))
    loader, hand_off = rank(filled=False), HandOff([first.id, late.id])
    first.worker.start_sends(hand_off.sending)
    loader.worker.start_loads(hand_off.loading)
    while first.worker.poll() != hand_off.sent:
        assert loader.worker.poll() == Ended()
        time.sleep(0.002)
    assert loader.next_ended(finished=hand_off.loaded.loaded) == hand_off.failed
    while loader.worker.peer.stats().ops:
        time.sleep(0.002)
    late.worker.start_sends(hand_off.sending)
    assert late.next_ended() == hand_off.sent
    assert "no decoder took" not in caplog.text


def test_a_load_that_fails_at_one_sender_stops_waiting_for_the_other_and_frees_both(rank, caplog):
    late, unlike = rank(filled=True, size=2), rank(filled=True, heads=4, rank=1, size=2)
    loader, hand_off = rank(filled=False), HandOff([late.id, unlike.id])
    unlike.worker.start_sends(hand_off.sending)
    assert loader.load(hand_off) == hand_off.failed
    assert "Mismatch" in caplog.text
    late.worker.start_sends(hand_off.sending)
    assert late.next_ended() == unlike.next_ended() == hand_off.sent
    assert "no decoder took" not in caplog.text
    assert loader.holds([], [])


def test_a_refused_load_fails_at_once(rank, caplog):
    loader = rank(filled=False)
    loader.worker.start_loads(Plan(refusals={"r": "the reason"}))
    assert loader.worker.poll() == Ended(loaded={"r"}, failed={"r"})
    assert "the reason" in caplog.text


@pytest.mark.parametrize("knows_sender", [False, True])
def test_an_aborted_load_has_ended_when_it_is_reported(rank, knows_sender):
    sender, loader = rank(filled=True), rank(filled=False)
    if knows_sender:
        hand_over([sender], loader)
        loader.cache[:] = UNTOUCHED
    hand_off = HandOff([sender.id])
    loader.worker.start_loads(hand_off.loading)
    assert loader.next_ended(finished=hand_off.loaded.loaded) == hand_off.failed
    sender.worker.start_sends(hand_off.sending)
    assert sender.next_ended() == hand_off.sent
    assert loader.holds([], [])


def test_transfers_that_cannot_start_are_reported_and_do_not_stop_the_engine(rank):
    both = rank(filled=True)
    hand_off = HandOff([both.id])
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
        Worker(
            [np.zeros(shape)], Options.parse({}), blocks=8, heads=2, rank=0, size=1, produces=True
        )


def rank_script(script, data, source):
    """It has `data`, and gets from `told()` what `tell` gives it."""
    return script(f"""
        import logging, pickle
        sys.path[:0] = {[str(path) for path in Path(__file__).parents[:2]]}
        from engines import Rank
        logging.basicConfig()
        data = pickle.loads({pickle.dumps(data)})
        told = lambda: pickle.loads(bytes.fromhex(input()))
        {source}
    """)


def tell(script, value):
    print(pickle.dumps(value).hex(), file=script.process.stdin, flush=True)


def ids_of(script):
    """The peer ids that it prints on one line."""
    ids = script.process.stdout.readline().split()
    assert ids, script.process.stderr.read()
    return ids


def finish_together(scripts_and_lines):
    """No rank may leave while another still needs its offers or skips."""
    for one, line in scripts_and_lines:
        one.expect(line)
    for one, _ in scripts_and_lines:
        one.tell()
        one.finish()


@pytest.mark.slow
@both_transports
def test_a_load_fails_when_prefill_dies_under_it(script, rank, transport, caplog):
    source = """
        sender = Rank(address, filled=True)
        print(sender.id)
        for hand_off in told():
            sender.worker.start_sends(hand_off.sending)
        input()"""
    sender, loader = rank_script(script, None, source), rank(filled=False, transports=[transport])
    ids = ids_of(sender)
    first, second = HandOff(ids), HandOff(ids)
    tell(sender, [first])
    assert loader.load(first) == first.loaded
    assert loader.holds(OURS, THEIRS)
    sender.process.send_signal(signal.SIGSTOP)
    loader.worker.start_loads(second.loading)
    assert loader.worker.poll() == Ended()
    sender.process.kill()
    sender.finish(-signal.SIGKILL)
    assert loader.next_ended() == second.failed
    assert "PeerLost" in caplog.text


@pytest.mark.slow
@both_transports
def test_a_load_from_a_frozen_prefill_can_be_aborted_and_frees_its_blocks(script, rank, transport):
    source = """
        sender = Rank(address, filled=True)
        print(sender.id)
        for _ in range(2):
            hand_off = told()
            sender.worker.start_sends(hand_off.sending)
            print("offered")
            assert sender.next_ended() == hand_off.sent
        print("ended")
        input()"""
    sender, loader = rank_script(script, None, source), rank(filled=False, transports=[transport])
    ids = ids_of(sender)
    first, second = HandOff(ids), HandOff(ids)
    tell(sender, first)
    sender.expect("offered")
    assert loader.load(first) == first.loaded
    assert loader.holds(OURS, THEIRS)
    tell(sender, second)
    sender.expect("offered")
    sender.process.send_signal(signal.SIGSTOP)
    os.waitpid(sender.process.pid, os.WUNTRACED)
    loader.worker.start_loads(second.loading)
    assert loader.next_ended(finished=second.loaded.loaded) == second.failed
    sender.process.send_signal(signal.SIGCONT)
    finish_together([(sender, "ended")])


@pytest.mark.slow
@both_transports
def test_blocks_move_between_all_tensor_parallel_sizes(script, transport):
    """With fewer heads than ranks, several hold the same. All 4 blocks cached is a skip."""
    engines = list(itertools.product((4, 2), (1, 2, 4)))
    source = f"""
        side, rank, engines = data
        ranks = {{
            (heads, size): Rank(
                address, filled=side == "prefill", heads=heads, rank=rank, size=size,
                transports=[{transport!r}],
            )
            for heads, size in engines
            if rank < size
        }}
        print(*(ranks[engine].id if engine in ranks else "-" for engine in engines))
        checked = 0
        for heads, sizes, local, hand_off in told():
            if rank >= sizes[side]:
                continue
            mine = ranks[heads, sizes[side]]
            if side == "prefill":
                mine.worker.start_sends(hand_off.sending)
                assert mine.next_ended() == hand_off.sent
            else:
                mine.cache[:] = -1
                mine.worker.start_loads(hand_off.loading)
                assert local == 4 or mine.next_ended() == hand_off.loaded
                assert mine.holds({OURS}[local:], {THEIRS}[local:])
            checked += 1
        print(checked)
        input()"""
    scripts = {
        (side, rank): rank_script(script, (side, rank, engines), source)
        for side, rank in itertools.product(("prefill", "decode"), range(4))
    }
    ids = {name: dict(zip(engines, ids_of(one), strict=True)) for name, one in scripts.items()}
    cases = []
    for (heads, senders), loaders, local in itertools.product(engines, (1, 2, 4), (0, 3, 4)):
        hand_off = HandOff([ids["prefill", rank][heads, senders] for rank in range(senders)], local)
        cases.append((heads, {"prefill": senders, "decode": loaders}, local, hand_off))
    for one in scripts.values():
        tell(one, cases)
    finish_together(
        [
            (one, str(sum(rank < sizes[side] for _, sizes, *_ in cases)))
            for (side, rank), one in scripts.items()
        ]
    )


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("transport", ["cuda_ipc", "tcp"])
@pytest.mark.parametrize(("senders", "loaders"), [(1, 2), (2, 1)])
def test_blocks_move_between_simulated_gpus(script, monkeypatch, transport, senders, loaders):
    source = f"""
        mine = Rank(address, transports=[{transport!r}], **data)
        print(mine.id)
        hand_off = told()
        if data["filled"]:
            mine.worker.start_sends(hand_off.sending)
            assert mine.next_ended() == hand_off.sent
        else:
            mine.worker.start_loads(hand_off.loading)
            assert mine.next_ended() == hand_off.loaded
            assert mine.holds({OURS[1:]}, {THEIRS[1:]})
            assert mine.worker.peer.stats().transports[{transport!r}].received_bytes
        print("ended")
        input()"""
    ranks = [
        {"filled": filled, "rank": rank, "size": size}
        for filled, size in ((True, senders), (False, loaders))
        for rank in range(size)
    ]
    with doubles.Machine() as machine:
        for name, value in machine.env().items():
            monkeypatch.setenv(name, value)
        scripts = [
            rank_script(script, options | {"device": f"cuda:{n}"}, source)
            for n, options in enumerate(ranks)
        ]
        ids = [ids_of(one)[0] for one in scripts]
        hand_off = HandOff(ids[:senders], local_blocks=1)
        for one in scripts:
            tell(one, hand_off)
        finish_together([(one, "ended") for one in scripts])
