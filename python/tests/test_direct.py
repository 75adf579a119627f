"""Hand-offs in which the reader names its `source`, and the directory takes no part."""

import asyncio
import contextlib
import os
import signal
import time

import numpy as np
import pytest

import tensorwire as tw
from samples import both_transports, collected, pattern

pytestmark = both_transports

PATIENCE = 20.0
KIB, MIB = 1 << 10, 1 << 20
SIZES = [0, 1, 64 * KIB - 1, 64 * KIB, 64 * KIB + 1, MIB - 1, MIB, MIB + 1, 9 * MIB + 3]

both_verbs = pytest.mark.parametrize("verb", ["publish", "send"])


@pytest.fixture
def second(node, transport):
    """Another reader."""
    with tw.connect(node.address, transports=[transport]) as peer:
        yield peer


def offer(owner, verb, batch, **options):
    """The op of an unlisted offer."""
    start = owner.send if verb == "send" else owner.publish_async
    return start(batch, listed=False, **options)


def read(reader, source, key, **options):
    return reader.get([key], source=source.contact, **options)[key].tobytes()


def is_absent(reader, source, key, **options):
    """Its answer also shows that the source has seen all that the reader asked before."""
    got = reader.get([key], source=source.contact, wait=0, partial=True, **options)
    return type(got.failures.get(key)) is tw.NotFound


def test_a_contact_is_one_word_that_names_its_peer_and_holds_no_token(owner, reader):
    assert owner.contact != reader.contact
    assert owner.contact.split() == [owner.contact]
    assert os.environ["TENSORWIRE_TOKEN"] not in owner.contact
    owner.publish({"w": b"abc"}, listed=False)
    assert reader.get(["w"], source=owner.contact + "\n")["w"].tobytes() == b"abc"


@both_verbs
@pytest.mark.parametrize("is_late", [False, True], ids=["offered", "awaited"])
def test_a_fetch_gives_the_bytes_at_every_size(owner, reader, transport, verb, is_late):
    for size in SIZES:
        key, data, out = f"k{size}", pattern(size, "uint8", seed=size), np.zeros(size, "uint8")
        if is_late:
            fetch = reader.fetch_async({key: out}, source=owner.contact, wait=None)
            assert is_absent(reader, owner, key)
            assert not fetch.done()
        offered = offer(owner, verb, {key: data}, version=3)
        receipt = fetch.result() if is_late else reader.fetch({key: out}, source=owner.contact)
        assert np.array_equal(out, data), size
        assert (receipt.bytes, receipt.versions, receipt.failures) == (size, {key: 3}, {})
        assert receipt.transports == [transport] or not size
        assert offered.result().versions == {key: 3}
        assert is_absent(reader, owner, key) == (verb == "send")


@both_verbs
@pytest.mark.parametrize("is_late", [False, True], ids=["offered", "awaited"])
def test_a_get_gives_the_dtype_shape_and_bytes_at_every_size(owner, reader, verb, is_late):
    for size in SIZES:
        key, data = f"k{size}", pattern(((size + 1) // 2, 1), "int16", seed=size)
        if is_late:
            get = reader.get_async([key], source=owner.contact, wait=None)
            assert is_absent(reader, owner, key)
        offered = offer(owner, verb, {key: data})
        got = (get.result() if is_late else reader.get([key], source=owner.contact))[key]
        assert (got.dtype, got.shape) == ("int16", data.shape)
        assert np.array_equal(got.numpy(), data), size
        assert offered.result().failures == {}


@pytest.mark.parametrize("size", [100, 64 * KIB + 1, MIB + 1])
def test_a_key_that_is_offered_again_never_gives_its_old_bytes(owner, reader, size):
    out = np.zeros(size, "uint8")
    for seed in range(3):
        data = pattern(size, "uint8", seed=seed)
        owner.publish({"w": data}, listed=False)
        for _ in range(3):
            out[:] = 0
            reader.fetch({"w": out}, source=owner.contact, wait=0)
            assert np.array_equal(out, data)
        owner.withdraw(["w"])
        with pytest.raises(tw.NotFound, match=owner.id):
            reader.fetch({"w": out}, source=owner.contact, wait=0)
        assert np.array_equal(out, data)


def test_a_read_takes_the_newest_version_unless_it_names_one(owner, reader):
    out = bytearray(1)
    for version, newest in [(1, 1), (5, 5), (2, 5)]:
        owner.publish({"w": bytes([version])}, version=version, listed=False)
        for _ in range(2):
            assert reader.fetch({"w": out}, source=owner.contact).version == out[0] == newest
    assert read(reader, owner, "w", version=1) == b"\1"
    with pytest.raises(tw.NotFound, match="version 7; its newest is 5"):
        read(reader, owner, "w", version=7, wait=0)
    later = reader.get_async(["w"], source=owner.contact, version=7, wait=None)
    owner.withdraw(["w"], version=5)
    assert read(reader, owner, "w") == b"\2"
    for version in (8, 7):
        owner.publish({"w": bytes([version])}, version=version, listed=False)
    assert later.result()["w"].tobytes() == b"\7"


def test_each_source_gives_its_own_value_of_a_key(owner, reader, second):
    owner.publish({"w": b"abc"}, listed=False)
    second.publish({"w": b"defg"}, listed=False)
    reader.publish({"w": b"listed"})
    for _ in range(2):
        assert [read(reader, peer, "w") for peer in (owner, second)] == [b"abc", b"defg"]
        assert reader.get(["w"])["w"].tobytes() == b"listed"


@both_verbs
def test_a_peer_can_be_its_own_source(owner, verb):
    offered = offer(owner, verb, {"w": pattern(50_000)})
    assert read(owner, owner, "w") == pattern(50_000).tobytes()
    assert offered.result().failures == {}


def test_a_source_also_serves_what_it_has_listed(owner, reader):
    owner.publish({"w": b"abc"})
    sent = owner.send({"kv": b"def"})
    assert (read(reader, owner, "w"), read(reader, owner, "kv")) == (b"abc", b"def")
    assert sent.result().failures == {}
    with pytest.raises(tw.NotFound):
        reader.get(["kv"], wait=0)


def test_a_source_has_no_stored_value_and_does_not_go_with_relay(owner, reader):
    owner.put({"stored": b"abc"})
    owner.publish({"w": b"abc"})
    assert is_absent(reader, owner, "stored")
    with pytest.raises(ValueError, match="relay"):
        read(reader, owner, "w", relay=True)


def test_the_directory_neither_shows_nor_deletes_an_unlisted_offer(owner, reader):
    keys, out = ["w", "kv"], bytearray(3)
    owner.publish({"listed": b"x"})
    owner.publish({"w": b"abc"}, listed=False)
    sent = owner.send({"kv": b"def"}, listed=False)
    assert read(reader, owner, "w") == b"abc"
    for peer in (reader, owner):
        assert peer.get(["listed"])["listed"].tobytes() == b"x"
        assert [stat.key for stat in peer.list()] == ["listed"]
        assert (peer.exists(keys), peer.stat(keys)) == ([False, False], [None, None])
        for key in keys:
            with pytest.raises(tw.NotFound):
                peer.fetch({key: out}, wait=0)
        peer.skip(keys, wait=0)
        peer.delete(keys)
    assert (out, sent.done()) == (bytes(3), False)
    assert [read(reader, owner, key, wait=0) for key in keys] == [b"abc", b"def"]
    assert sent.result().failures == {}


@pytest.mark.parametrize("listed", [False, True])
def test_an_unlisted_offer_clashes_with_its_owners_others(owner, reader, listed):
    owner.publish({"w": b"abc"}, listed=listed)
    with pytest.raises(tw.AlreadyExists):
        owner.publish({"w": b"def"}, listed=False)
    owner.publish({"w": b"abc"}, listed=False, replica=True)
    assert read(reader, owner, "w") == b"abc"


@pytest.mark.parametrize("count", [100, 300_000])
def test_a_send_ends_when_all_its_readers_have_fetched(owner, reader, second, count):
    data = pattern(count)
    sent = owner.send({"kv": data}, listed=False)
    assert read(reader, owner, "kv", readers=2) == data.tobytes()
    assert is_absent(reader, owner, "other")
    assert not sent.done()
    assert read(second, owner, "kv", readers=2) == data.tobytes()
    assert sent.result().failures == {}
    assert is_absent(owner, owner, "kv")


@pytest.mark.parametrize("count", [100, 300_000])
def test_two_readers_that_wait_for_one_key_get_one_send_each(owner, reader, second, count):
    queue, sends = reader.queue(), [pattern(count, seed=seed) for seed in range(2)]
    for peer in (reader, second):
        peer.get_async(["kv"], source=owner.contact, wait=None, queue=queue)
        assert is_absent(peer, owner, "kv")
    for data in sends:
        owner.send({"kv": data}, listed=False).result()
        (ended,) = queue.poll(PATIENCE)
        assert np.array_equal(ended.result()["kv"], data)


@pytest.mark.parametrize("is_late", [False, True], ids=["offered", "awaited"])
def test_a_skip_counts_as_a_reader(owner, reader, second, is_late):
    if is_late:
        second.skip(["kv"], source=owner.contact, readers=2)
    sent = owner.send({"kv": pattern(100)}, listed=False)
    assert read(reader, owner, "kv", readers=2) == pattern(100).tobytes()
    if not is_late:
        assert not sent.done()
        second.skip_async(["kv"], source=owner.contact, readers=2).result()
    assert sent.result().failures == {}


def test_a_skip_that_does_not_wait_leaves_a_later_send_alone(owner, reader):
    assert reader.skip(["kv"], source=owner.contact, wait=0).failures == {}
    sent = owner.send({"kv": b"abc"}, listed=False)
    assert read(reader, owner, "kv") == b"abc"
    assert sent.result().failures == {}


@both_verbs
@pytest.mark.parametrize("side", [12, 900])
def test_rows_from_one_source_are_read_as_columns(owner, reader, second, verb, side):
    whole, cut = pattern((side, side)), side // 3
    columns = {reader: (0, cut), second: (cut, side)}
    outs, fetches, offers = {}, [], []
    for peer, (start, end) in columns.items():
        outs[peer] = np.zeros((end - start, side), "int32").T
        view = tw.shard(outs[peer], (0, start), whole.shape)
        fetches.append(peer.fetch_async({"w": view}, source=owner.contact, readers=2))
    for start, end in [(cut, side), (0, cut)]:
        assert all(is_absent(peer, owner, "w") for peer in columns)
        assert not any(fetch.done() for fetch in fetches)
        rows = tw.shard(whole[start:end], (start, 0), whole.shape)
        offers.append(offer(owner, verb, {"w": rows}))
    assert sum(fetch.result().bytes for fetch in fetches) == whole.nbytes
    assert np.array_equal(np.hstack(list(outs.values())), whole)
    assert [op.result().failures for op in offers] == [{}, {}]


@both_verbs
@pytest.mark.parametrize("width", [8, 20_000])
def test_blocks_land_in_other_blocks(owner, reader, verb, width):
    ours = [pattern((6, width), seed=layer) for layer in range(3)]
    theirs = [np.zeros_like(layer) for layer in ours]
    offered = offer(owner, verb, {"kv": tw.blocks(owner.register(ours), [4, 0, 1])})
    reader.fetch({"kv": tw.blocks(reader.register(theirs), [1, 5, 3])}, source=owner.contact)
    assert np.array_equal(np.stack(theirs)[:, [1, 5, 3]], np.stack(ours)[:, [4, 0, 1]])
    assert not np.stack(theirs)[:, [0, 2, 4]].any()
    assert offered.result().failures == {}


@both_verbs
def test_a_call_takes_many_keys(owner, reader, verb):
    data = pattern((5000, 4))
    keys, out = [f"k{number}" for number in range(len(data))], np.zeros_like(data)
    early = offer(owner, verb, zip(keys[::2], data[::2], strict=True))
    fetch = reader.fetch_async(zip(keys, out, strict=True), source=owner.contact)
    assert fetch.wait(PATIENCE, keys=keys[::2])
    late = offer(owner, verb, zip(keys[1::2], data[1::2], strict=True))
    assert fetch.result().bytes == data.nbytes
    assert np.array_equal(out, data)
    assert len(early.result().versions) + len(late.result().versions) == len(keys)


@both_verbs
def test_keys_fail_on_their_own_and_a_mismatch_takes_nothing(owner, reader, verb):
    offered = offer(owner, verb, {"good": pattern(4), "other": pattern(4)})
    batch = {"other": np.zeros(4, "float32"), "missing": bytearray(1), "good": np.zeros(4, "int32")}
    receipt = reader.fetch(batch, source=owner.contact, wait=0.02, partial=True)
    expected = {"other": tw.Mismatch, "missing": tw.NotFound}
    assert {key: type(error) for key, error in receipt.failures.items()} == expected
    assert np.array_equal(batch["good"], pattern(4))
    assert not batch["other"].any()
    assert read(reader, owner, "other") == pattern(4).tobytes()
    assert offered.result().failures == {}


def test_a_wait_lasts_its_time_and_then_takes_no_later_send(owner, reader):
    out, started = bytearray(3), time.monotonic()
    with pytest.raises(tw.NotFound, match=f"kv.*{owner.id}"):
        reader.fetch({"kv": out}, source=owner.contact, wait=0.05)
    assert time.monotonic() - started >= 0.05
    sent = owner.send({"kv": b"abc"}, listed=False)
    assert (read(reader, owner, "kv"), out) == (b"abc", bytes(3))
    assert sent.result().failures == {}


def test_a_cancelled_fetch_takes_no_later_send(owner, reader):
    out = bytearray(3)
    fetch = reader.fetch_async({"kv": out}, source=owner.contact, wait=None)
    assert is_absent(reader, owner, "kv")
    fetch.cancel()
    with pytest.raises(tw.Cancelled):
        fetch.result()
    assert is_absent(reader, owner, "kv")
    sent = owner.send({"kv": b"abc"}, listed=False)
    assert (read(reader, owner, "kv"), out) == (b"abc", bytes(3))
    assert sent.result().failures == {}


@pytest.mark.parametrize(
    ("ending", "error"), [("ttl", tw.Timeout), ("cancel", tw.Cancelled), ("withdraw", tw.Withdrawn)]
)
def test_a_send_that_ends_unread_is_gone_and_lets_go_of_its_memory(owner, reader, ending, error):
    assert is_absent(reader, owner, "kv")
    data = pattern(100_000)
    freed = collected(data)
    sent = owner.send({"kv": data}, listed=False, ttl=0.02 if ending == "ttl" else None)
    del data
    if ending == "cancel":
        sent.cancel()
    elif ending == "withdraw":
        owner.withdraw_async(["kv"]).result()
    with pytest.raises(error):
        sent.result()
    assert freed.is_set()
    assert is_absent(reader, owner, "kv")


def test_hand_offs_can_be_awaited(owner, reader):
    async def main():
        keys = [f"k{n}" for n in range(20)]
        gets = asyncio.gather(*(reader.get_async([key], source=owner.contact) for key in keys))
        await asyncio.gather(*(owner.send({key: key.encode()}, listed=False) for key in keys))
        return [got[key].tobytes().decode() for key, got in zip(keys, await gets, strict=True)]

    assert asyncio.run(main()) == [f"k{n}" for n in range(20)]


def test_hand_offs_go_on_without_the_node(node, owner, reader, second):
    data, out = pattern(300_000), np.zeros(300_000, "int32")
    owner.publish({"before": b"abc"}, listed=False)
    waiting = reader.fetch_async({"kv": out}, source=owner.contact, wait=None)
    assert is_absent(reader, owner, "kv")
    node.close()
    for peer in (owner, reader, second):
        with pytest.raises(tw.Unavailable):
            peer.exists(["before"])
    owner.send({"kv": data}, listed=False).result()
    assert waiting.result().bytes == data.nbytes
    assert np.array_equal(out, data)
    owner.publish({"after": b"def"}, listed=False)
    # `second` has never met the owner.
    assert [read(second, owner, key) for key in ("before", "after")] == [b"abc", b"def"]
    skipped = owner.send({"unread": b"x"}, listed=False)
    second.skip(["unread"], source=owner.contact)
    assert skipped.result().failures == {}
    owner.withdraw(["after"])
    assert is_absent(second, owner, "after")


@contextlib.contextmanager
def soon_lost(peer_id):
    """Well within the default `stall_timeout`."""
    started = time.monotonic()
    with pytest.raises(tw.PeerLost, match=peer_id):
        yield
    assert time.monotonic() - started < 5


def test_a_closed_source_fails_its_readers_at_once(owner, reader, second):
    owner.publish({"w": b"abc"}, listed=False)
    waiting = reader.get_async(["kv"], source=owner.contact, wait=None)
    assert read(reader, owner, "w") == b"abc"
    owner.close()
    with soon_lost(owner.id):
        waiting.result()
    for peer in (reader, second):
        with soon_lost(owner.id):
            peer.fetch({"w": bytearray(3)}, source=owner.contact, wait=None)
        with soon_lost(owner.id):
            peer.skip(["w"], source=owner.contact, wait=None)


def test_another_process_is_a_source_until_it_is_killed(script, reader, second, transport):
    source = script(f"""
        peer = tw.connect(address, transports=[{transport!r}])
        peer.publish({{"w": b"abc"}}, listed=False)
        print(peer.id, peer.contact)
        for count in (100, 300_000):
            peer.send({{"kv": np.arange(count)}}, listed=False).result()
        print("sent")
        input()
    """)
    peer_id, contact = source.process.stdout.readline().split()
    waiting, out = reader.get_async(["never"], source=contact, wait=None), bytearray(3)
    for count in (100, 300_000):
        assert np.array_equal(reader.get(["kv"], source=contact)["kv"], np.arange(count))
    source.expect("sent")
    reader.fetch({"w": out}, source=contact)
    assert out == b"abc"
    source.process.kill()
    source.finish(-signal.SIGKILL)
    for peer in (reader, second):
        with soon_lost(peer_id):
            peer.fetch({"w": out}, source=contact, wait=None)
    with soon_lost(peer_id):
        waiting.result()


def test_a_source_that_freezes_while_a_key_waits_is_lost(script, node, transport):
    source = script("""
        peer = tw.connect(address)
        peer.publish({"w": b"abc"}, listed=False)
        print(peer.id, peer.contact)
        input()
    """)
    peer_id, contact = source.process.stdout.readline().split()
    with tw.connect(node.address, transports=[transport], stall_timeout=0.5) as reader:
        waiting = reader.get_async(["never"], source=contact, wait=None)
        assert reader.get(["w"], source=contact)["w"].tobytes() == b"abc"
        source.process.send_signal(signal.SIGSTOP)
        with soon_lost(peer_id):
            waiting.result()
        source.process.send_signal(signal.SIGCONT)
        assert reader.get(["w"], source=contact)["w"].tobytes() == b"abc"
    source.finish(told="\n")


def test_a_bad_contact_is_refused_before_anything_starts(owner, reader):
    owner.publish({"w": b"abc"}, listed=False)
    out = bytearray(3)
    for bad, error, text in [
        ("", ValueError, "not the contact"),
        (owner.id, ValueError, "not the contact"),
        (owner.contact[1:], ValueError, "not the contact"),
        (owner.contact + "\0", ValueError, "source"),
        ("\ud800", ValueError, "source"),
        (owner.contact.encode(), TypeError, "source must be a str, not bytes"),
        (owner, TypeError, "source must be a str, not Peer"),
    ]:
        for verb in ("fetch", "fetch_async", "get", "get_async", "skip", "skip_async"):
            with pytest.raises(error, match=text):
                getattr(reader, verb)({"w": out}, source=bad)
    assert (out, reader.stats().ops) == (bytes(3), 0)


def test_a_source_with_another_token_gives_nothing(reader, transport):
    with (
        tw.Node(token="another token") as node,
        tw.connect(node.address, token="another token", transports=[transport]) as stranger,
    ):
        stranger.publish({"w": b"abc"}, listed=False)
        out = bytearray(3)
        with pytest.raises(tw.Unauthorized):
            reader.fetch({"w": out}, source=stranger.contact)
        assert out == bytes(3)
