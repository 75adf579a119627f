"""`tensorwire.torch` when trainers restart, step back, or live on after they were replaced."""

import contextlib
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tensorwire as tw
from jobs import python
from tensorwire.torch import fetch_state_dict, publish_state_dict, withdraw_state_dict

pytestmark = pytest.mark.torch


def weights(value, names="abcdefgh"):
    return {name: torch.full((1000,), float(value)) for name in names}


def half(value, rank):
    return {"w": tw.shard(torch.full((2,), float(value)), [2 * rank], [4])}


def values(state):
    return {value for tensor in state.values() for value in tensor.tolist()}


@pytest.fixture
def connect(node):
    with contextlib.ExitStack() as peers:
        yield lambda: peers.enter_context(tw.connect(node.address))


def read(peer, state=None, **options):
    state = weights(-1) if state is None else state
    return fetch_state_dict(peer, state, **options).version, values(state)


@pytest.mark.parametrize("copy", [True, False])
def test_the_documented_loop_follows_a_step_back(owner, reader, connect, copy):
    step, live = -1, weights(0)
    for count, version in enumerate([5, 6, 3, 4, 4, 0]):
        if not copy:
            withdraw_state_dict(owner, live)
        for tensor in live.values():
            tensor.fill_(count)
        publish_state_dict(owner, live, version=version, copy=copy)
        step, held = read(reader, newer_than=step)
        assert (step, held) == read(connect()) == (version, {count})
        with pytest.raises(tw.NotFound):
            read(reader, newer_than=step, wait=0)


def test_readers_that_kept_the_old_number_follow_too(owner, reader, connect):
    publish_state_dict(owner, weights(1), version=6)
    read(reader)
    publish_state_dict(owner, weights(2), version=3)
    for peer in (reader, reader, connect()):
        assert read(peer, newer_than=6, wait=0) == (3, {2})


@pytest.mark.parametrize("run", [None, "same name"])
@pytest.mark.parametrize("dies", [True, False])
def test_a_new_run_ends_the_old_one_and_its_relays(reader, connect, run, dies):
    old, new, relay, held = connect(), connect(), connect(), weights(0, "abcdefghz")
    publish_state_dict(old, weights(1, "abcdefghz"), version=57, run=run, replica=True)
    read(relay, held, relay=True)
    if dies:
        old.close()
    publish_state_dict(new, weights(2), version=51, run=run, replica=True)
    assert read(reader, strict=True) == (51, {2})
    assert reader.stat(["z"]) == [None]
    assert relay.stats().offers == 0
    del held["z"]
    assert read(relay, held, newer_than=57, relay=True) == (51, {2})
    if not dies:
        with pytest.raises(tw.Withdrawn, match="a later run has taken over"):
            publish_state_dict(old, weights(1), version=58, run=run, replica=True)
    publish_state_dict(new, weights(3), version=57, run=run, replica=True)
    assert [read(reader) for _ in range(10)] == [(57, {3})] * 10


def test_a_plain_relay_ends_too_and_stored_values_and_other_models_stay(reader, connect):
    old, relay, other = connect(), connect(), connect()
    publish_state_dict(other, weights(9), prefix="other/", version=99)
    publish_state_dict(old, weights(1), version=57)
    relay.fetch(weights(0), relay=True)
    other.put(weights(7), version=60)
    old.close()
    publish_state_dict(connect(), weights(2), version=51)
    assert reader.stat(["a"])[0].versions == (51, 60)
    assert read(reader) == (51, {2})
    assert read(reader, version=60) == (60, {7})
    assert read(reader, prefix="other/") == (99, {9})


def test_a_reader_of_one_part_follows_its_model(owner, reader):
    for version in (5, 2):
        state = {f"encoder.{name}": tensor for name, tensor in weights(version).items()}
        publish_state_dict(owner, state, prefix="m/", version=version)
        floor = -1 if version == 5 else 5
        assert read(reader, prefix="m/encoder.", newer_than=floor) == (version, {version})


def test_shards_of_two_runs_never_combine(reader, connect):
    publish_state_dict(connect(), half(1, rank=0), run="old")
    publish_state_dict(connect(), half(2, rank=1), run="new")
    out = {"w": torch.zeros(4)}
    with pytest.raises(tw.Withdrawn, match="later run"):
        publish_state_dict(connect(), half(1, rank=1), run="old")
    with pytest.raises(tw.NotFound):
        read(reader, out, wait=0)
    assert values(out) == {0}
    publish_state_dict(connect(), half(2, rank=0), run="new")
    assert read(reader, out) == (0, {2})


@pytest.mark.parametrize(
    ("first", "second", "replica"),
    [
        (half(1, rank=0), half(1, rank=1), None),
        (weights(1, "ab"), weights(1, "cd"), None),
        (weights(1), weights(1), True),
    ],
    ids=["shards", "stages", "replicas"],
)
def test_ranks_that_forget_their_run_are_told(reader, connect, first, second, replica):
    publish_state_dict(connect(), first, version=1, replica=replica)
    with pytest.raises(ValueError, match="pass the same run= on all"):
        publish_state_dict(connect(), second, version=1, replica=replica)
    assert [stat.key for stat in reader.list()] == list(first)


def test_a_rank_that_lags_behind_a_step_back_spoils_nothing(reader, connect):
    ranks, out = [connect(), connect()], {"w": torch.zeros(4)}
    for rank, version in [(0, 5), (0, 6), (1, 5), (0, 3), (1, 6), (1, 3)]:
        publish_state_dict(ranks[rank], half(version, rank), version=version, run="r")
    assert read(reader, out) == (3, {3})
    assert reader.stat(["w"], version=6) == [None]


@pytest.mark.parametrize("versions", [(5, 6, 3), (0, 0, 0), (5, 6, 3, 2)])
def test_a_rank_that_starts_after_a_step_back_catches_up(reader, connect, versions):
    ranks, out = [connect(), connect()], {"w": torch.zeros(4)}
    for rank, peer in enumerate(ranks):
        for count, version in enumerate(versions):
            publish_state_dict(peer, half(count, rank), version=version, run="r")
    assert read(reader, out) == (version, {count})
    for rank, peer in enumerate(ranks):
        publish_state_dict(peer, half(9, rank), version=version, run="r")
    assert read(reader, out) == (version, {9})


def test_a_rank_that_is_far_behind_is_no_restart(reader, connect):
    for rank, peer in enumerate([connect(), connect()]):
        for version in range(5):
            publish_state_dict(peer, half(version, rank), version=version, run="r")
    assert read(reader, {"w": torch.zeros(4)}) == (4, {4})


def test_a_restart_from_the_first_step_ends_a_rank_that_hangs(reader, connect):
    old, out = [connect(), connect()], {"w": torch.zeros(4)}
    for version in range(4):
        for rank, peer in enumerate(old):
            publish_state_dict(peer, half(100, rank), version=version, run="r")
    old[0].close()
    new = [connect(), connect()]
    for version in range(4):
        for rank, peer in enumerate(new):
            publish_state_dict(peer, half(version, rank), version=version, run="r")
        assert read(reader, out) == (version, {version})


def test_each_copy_of_a_model_follows_through_any_peer(connect):
    old, peer, copies = connect(), connect(), [weights(0), weights(0)]
    publish_state_dict(old, weights(1), version=6)
    assert [read(peer, held) for held in copies] == [(6, {1})] * 2
    old.close()
    publish_state_dict(connect(), weights(2), version=6)
    assert read(peer, copies[0], newer_than=6, wait=0) == (6, {2})
    assert read(connect(), copies[1], newer_than=6, wait=0) == (6, {2})


def test_a_relay_ends_when_its_memory_takes_another_model(owner, reader, connect):
    for prefix, value in (("a/", 1), ("b/", 2)):
        publish_state_dict(owner, weights(value), prefix=prefix)
    relay, held = connect(), weights(0)
    read(relay, held, prefix="a/", relay=True)
    read(relay, held, prefix="b/")
    assert [read(reader, prefix="a/") for _ in range(6)] == [(0, {1})] * 6


def test_relays_of_dropped_copies_do_not_pile_up(owner, reader):
    for version in range(6):
        publish_state_dict(owner, weights(version), version=version, keep=1)
        read(reader, relay=True)
    assert reader.stat(["a"])[0].versions == (4, 5)
    assert reader.stats().offers == 2 * (len(weights(0)) + 1)


def test_a_slow_rank_gives_a_withdrawn_version_no_other_statistics(connect):
    ranks, states = [connect(), connect()], [{"running_mean": torch.ones(1) * r} for r in (1, 2)]
    options = {"run": "r", "replica": True, "copy": False}
    publish_state_dict(ranks[0], states[0], **options)
    withdraw_state_dict(ranks[0], states[0])
    publish_state_dict(ranks[1], states[1], **options)
    assert ranks[0].list() == []


def store(peer, state, version):
    peer.put(state, version=version, meta=peer.id.encode())


@pytest.mark.parametrize("offer", [publish_state_dict, store])
def test_what_replaces_a_version_in_mid_fetch_is_not_mixed_in(
    owner, reader, connect, monkeypatch, offer
):
    offer(owner, weights(1), version=1)
    fetch, successors = tw.Peer.fetch, [connect()]

    def fetch_across_a_restart(peer, batch, **options):
        first = dict([batch.copy().popitem()])
        fetch(peer, first, **options)
        for successor in (successors.pop() for _ in list(successors)):
            offer(successor, weights(2), version=1)
        return fetch(peer, {k: v for k, v in batch.items() if k not in first}, **options)

    monkeypatch.setattr(tw.Peer, "fetch", fetch_across_a_restart)
    assert read(reader) == (1, {2})


def test_a_frozen_trainer_that_returns_has_no_say(start):
    source = """
import torch
from tensorwire.torch import publish_state_dict
peer, state = tw.connect(), {name: torch.ones(1000) for name in "abcdefgh"}
publish_state_dict(peer, state, version=57, replica=True, run="r")
print("published")
input()
try:
    publish_state_dict(peer, state, version=58, replica=True, run="r")
except tw.Withdrawn:
    print("told")
"""
    with tw.Node(lease=1.0) as node, tw.connect(node.address) as new:
        old = start(python(source), TENSORWIRE_ADDRESS=node.address)
        assert old.line() == "published"
        old.popen.send_signal(signal.SIGSTOP)
        while new.exists(["a"])[0]:
            time.sleep(0.05)
        publish_state_dict(new, weights(2), version=51, replica=True, run="r")
        old.popen.send_signal(signal.SIGCONT)
        new.get(["a"], version=57, wait=30)
        assert read(new) == (51, {2})
        with pytest.raises(tw.NotFound, match="a run that has ended"):
            read(new, version=57, wait=0)
        publish_state_dict(new, weights(3), version=57, replica=True, run="r")
        assert [read(new) for _ in range(10)] == [(57, {3})] * 10
        old.tell()
        assert old.finish() == ["told"]


def test_racing_ranks_restarts_and_relays_never_give_a_mixture(node, connect):
    dice, done = random.Random(1), []

    def serve(peer):
        state, step = {"w": torch.zeros(4), "x": torch.zeros(4)}, -1
        while not done or values(state) != {done[0]}:
            with contextlib.suppress(tw.NotFound, tw.Withdrawn, tw.PeerLost):
                step, held = read(peer, state, newer_than=step, wait=0.2, relay=True)
                assert [value % 10 for value in held] == [step]

    def publish(peer, rank, value, version, run):
        state = half(value, rank)
        publish_state_dict(peer, state | {"x": state["w"]}, version=version, run=run)

    with ThreadPoolExecutor(4) as pool:
        readers = [pool.submit(serve, connect()) for _ in range(2)]
        try:
            for count in range(60):
                if count % 6 == 0:
                    ranks, run = [connect(), connect()], f"run {count}"
                version = dice.randrange(4)
                step = count * 10 + version, version, run
                for op in [pool.submit(publish, peer, r, *step) for r, peer in enumerate(ranks)]:
                    op.result()
        finally:
            done.append(step[0])
        for finished in readers:
            finished.result()
