"""What each verb does and returns."""

import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorwire as tw
from samples import both_transports, pattern


@both_transports
def test_a_fetch_from_another_process_gives_the_bytes_and_a_receipt(script, reader, transport):
    publisher = script("""
        peer = tw.connect(address)
        peer.publish({"w": np.arange(1 << 20, dtype="float32")}, version=7)
        input()
    """)
    out = np.zeros(1 << 20, "float32")
    receipt = reader.fetch({"w": out}, wait=30)
    assert np.array_equal(out, np.arange(1 << 20))
    assert receipt == tw.Receipt(out.nbytes, [transport], {"w": 7}, {})
    assert receipt.version == 7
    publisher.tell()
    publisher.finish()


def test_a_killed_owner_leaves_an_error_and_a_usable_peer(script, owner, reader):
    publisher = script("""
        peer = tw.connect(address)
        peer.publish({"w": b"abc"})
        print("published")
        input()
    """)
    publisher.expect("published")
    publisher.process.kill()
    publisher.finish(-signal.SIGKILL)
    with pytest.raises((tw.NotFound, tw.PeerLost)):
        reader.get(["w"], wait=0)
    owner.publish({"other": b"def"})
    assert reader.get(["other"])["other"].tobytes() == b"def"


@both_transports
def test_get_allocates_and_names_its_transport(owner, reader, transport):
    data = pattern((3, 5), "int16")
    owner.publish({"w": data, "raw": tw.raw(data)})
    got = reader.get(["w", "raw"])
    assert (got["w"].dtype, got["w"].shape, got["w"].nbytes) == ("int16", (3, 5), 30)
    assert (got["raw"].dtype, got["raw"].shape) == ("uint8", (30,))
    assert got["w"].tobytes() == got["raw"].tobytes() == data.tobytes()
    assert got.receipt.transports == [transport]


def test_a_fetch_takes_the_newest_version_unless_it_names_one(owner, reader):
    for version in (0, 5, 2):
        owner.publish({"w": bytes([version])}, version=version)
    assert reader.get(["w"])["w"].tobytes() == b"\5"
    assert reader.get(["w"], version=0)["w"].tobytes() == b"\0"
    owner.withdraw(["w"], version=5)
    assert reader.get(["w"]).receipt.versions == {"w": 2}
    reader.delete(["w"], version=2)
    assert reader.stat(["w"])[0].versions == (0,)
    reader.delete(["w", "never offered"])
    assert reader.exists(["w"]) == [False]


def test_keys_fail_on_their_own(owner, reader):
    owner.publish({"good": pattern(4), "other": pattern(4)})
    batch = {"other": np.zeros(4, "float32"), "good": np.zeros(4, "int32"), "missing": bytearray(1)}
    with pytest.raises(tw.Mismatch, match=r"other.*2 keys failed") as caught:
        reader.fetch(batch, wait=0)
    expected = {"other": tw.Mismatch, "missing": tw.NotFound}
    assert {key: type(error) for key, error in caught.value.failures.items()} == expected
    assert np.array_equal(batch["good"], pattern(4))
    assert not batch["other"].any()

    receipt = reader.fetch(batch, wait=0, partial=True)
    assert {key: type(error) for key, error in receipt.failures.items()} == expected
    assert receipt.versions == {"good": 0}
    got = reader.get(["missing", "good"], wait=0, partial=True)
    assert (list(got), list(got.failures)) == (["good"], ["missing"])


def test_errors_survive_pickling(owner):
    with pytest.raises(tw.Timeout) as caught:
        owner.send({"unread": b"x"}, ttl=0.01).result()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, TimeoutError)
    assert (str(copy), type(copy.failures["unread"])) == (str(caught.value), tw.Timeout)


def test_an_error_keeps_the_exception_that_was_being_handled(reader):
    handled = KeyError("handled")
    try:
        raise handled
    except KeyError:
        with pytest.raises(tw.NotFound) as caught:
            reader.fetch({"missing": bytearray(1)}, wait=0)
    assert caught.value.__context__ is handled


def test_overlapping_offers_need_replica(owner, reader):
    owner.publish({"w": b"abc"})
    with pytest.raises(tw.AlreadyExists):
        reader.publish({"w": b"abc"})
    assert list(reader.publish({"w": b"abc", "new": b"x"}, partial=True).failures) == ["w"]
    reader.publish({"w": b"abc"}, replica=True)
    assert reader.stat(["w"])[0].sources == 2


def test_a_send_ends_when_all_its_readers_have_fetched_or_skipped(node, owner, reader):
    op = owner.send({"kv": pattern(100)})
    out = np.zeros(100, "int32")
    reader.fetch({"kv": out}, readers=2)
    assert np.array_equal(out, pattern(100))
    assert not op.done()
    with tw.connect(node.address) as second:
        second.skip(["kv"], readers=2)
        assert op.result().failures == {}
    with pytest.raises(tw.NotFound):
        reader.get(["kv"], wait=0)


def test_a_list_of_pairs_may_repeat_a_key(owner, reader):
    data, low, high = pattern(10), np.zeros(4, "int32"), np.zeros(6, "int32")
    owner.publish([("w", tw.shard(data[:7], [0], [10])), ("w", tw.shard(data[7:], [7], [10]))])
    reader.fetch([("w", tw.shard(low, [0], [10])), ("w", tw.shard(high, [4], [10]))])
    assert np.array_equal(np.concatenate([low, high]), data)


def test_the_directory_describes_keys_and_nodes(node, owner, reader):
    owner.publish({"m/é": pattern((2, 3)), "m/a": b"", "n": b"x"}, version=4, meta=b"a\0b")
    expected = tw.Stat("m/é", "int32", (2, 3), 24, 4, True, 1, False, False, False, b"a\0b", (4,))
    assert reader.stat(["m/é", "missing"]) == [expected, None]
    assert reader.exists(iter(["n", "missing"])) == [True, False]
    assert reader.exists(["n"], version=3) == [False]
    assert [stat.key for stat in reader.list("m/")] == ["m/a", "m/é"]
    (info,) = reader.nodes()
    assert (info.id, info.address, info.leader, info.peers) == (node.id, node.address, True, 2)


@both_transports
def test_stats_count_bytes_by_transport(owner, reader, transport):
    op = owner.send({"w": pattern(100_000)})
    reader.get(["w"])
    op.result()
    assert list(reader.stats().transports) == [transport]
    assert reader.stats().transports[transport].received_bytes == 400_000
    assert (owner.stats().sent_bytes, owner.stats().offers) == (400_000, 0)


def test_empty_batches_end_at_once(reader):
    assert reader.fetch({}) == reader.publish([]) == tw.Receipt(0, [], {}, {})
    assert (reader.get([]), reader.exists([]), reader.stat([]), reader.list()) == ({}, [], [], [])


def test_options_fall_back_on_the_environment(node, monkeypatch):
    monkeypatch.setenv("TENSORWIRE_ADDRESS", node.address)
    monkeypatch.setenv("TENSORWIRE_TRANSPORTS", "tcp")
    with tw.connect() as peer:
        assert list(peer.stats().transports) == ["tcp"]


def test_connecting_says_why_it_failed(node):
    with pytest.raises(tw.Unauthorized):
        tw.connect(node.address, token="another token")
    with pytest.raises(tw.Unsupported, match="rdma"):
        tw.connect(node.address, transports=["rdma"], nics=["absent0"])
    node.close()
    with pytest.raises(tw.Unavailable, match="tensorwire serve"):
        tw.connect(node.address)


def test_threads_share_peers(owner, reader):
    def exchange(number):
        data = pattern(5000, seed=number)
        op = owner.send({f"k{number}": data})
        got = reader.get([f"k{number}"])[f"k{number}"].numpy()
        op.result()
        return np.array_equal(got, data)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(exchange, range(400)))


@pytest.mark.slow
def test_a_call_takes_100_000_keys(owner, reader):
    data, out = pattern((100_000, 4)), np.zeros((100_000, 4), "int32")
    keys = [f"k{number}" for number in range(100_000)]
    owner.publish(zip(keys, data, strict=True))
    assert reader.fetch(zip(keys, out, strict=True)).bytes == data.nbytes
    assert np.array_equal(out, data)


@pytest.mark.full
@both_transports
def test_a_tensor_of_more_than_4_gib_arrives(owner, reader):
    data = np.arange((1 << 29) + 1, dtype="int64").view("uint8")[: (1 << 32) + 1]
    owner.publish({"big": data})
    out = np.zeros_like(data)
    assert reader.fetch({"big": out}).bytes == (1 << 32) + 1
    assert all(map(np.array_equal, np.array_split(out, 64), np.array_split(data, 64)))
