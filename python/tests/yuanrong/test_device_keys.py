"""The device namespace: who holds a key, for how long, and which sizes may read it."""

import os
import random
import signal
import threading
import time

import numpy as np
import pytest
from callers import FUTURE_MS, Blobs, ones, random_keys, results, same, value_of

import tensorwire as tw
from samples import collected
from tensorwire.compat.yuanrong import CopyRange, FutureTimeoutException, HeteroClient, _reads


def read(client, key):
    """The value of a key, or None. The client does not stay a source."""
    out = ones()
    parts = [CopyRange(0, 0, 12), CopyRange(12, 12, 12)]
    try:
        assert client.dev_mget_into_tensor([key, key], out, parts, 0) == []
    except RuntimeError:
        return None
    return out


def irregular(count, seed=0):
    source = random.Random(seed)
    return [source.randrange(8, 200) for _ in range(count)]


def test_setting_a_key_again_succeeds_only_from_the_same_memory(client, other):
    tensor = value_of("a")
    assert client.dev_mset(["a"], [tensor]) == []
    assert client.dev_mset(["a"], [tensor]) == []
    assert client.dev_mset(["a", "b"], [value_of("x"), value_of("b")]) == ["a"]
    assert client.dev_mset(["a"], [tensor[0]]) == ["a"]
    assert other.dev_mset(["a", "b"], [tensor, ones(7)]) == ["a", "b"]
    assert same([read(other, "a"), read(other, "b")], [value_of("a"), value_of("b")])


def test_a_key_that_another_client_has_taken_over_is_no_longer_mine(client, other):
    tensor = value_of("old")
    assert client.dev_mset(["a"], [tensor]) == []
    assert other.dev_delete(["a"]) == other.dev_mset(["a"], [value_of("new")]) == []
    assert client.dev_mset(["a"], [tensor]) == ["a"]
    assert client.dev_mget(["a"], [tensor]) == []
    assert same(tensor, value_of("new"))


def test_sending_a_key_again_succeeds_only_from_the_same_memory(client, other):
    tensor, out = value_of("a"), ones()
    futures = client.dev_send(["a"], [tensor]) + client.dev_send(["a"], [tensor])
    for sender in (client, other):
        with pytest.raises(RuntimeError, match="key 'a' failed: another client, or other memory"):
            sender.dev_send(["b", "a"], [value_of("b"), value_of("x")])
    assert other.dev_mset(["a"], [ones()]) == ["a"]
    assert read(client, "b") is read(other, "b") is None
    assert results(other.dev_recv(["a"], [out]) + futures) == [[], [], []]
    assert same(out, tensor)


def test_a_set_key_cannot_be_sent_from_other_memory(client):
    tensor = value_of("a")
    assert client.dev_mset(["a"], [tensor]) == []
    assert results(client.dev_send(["a"], [tensor])) == [[]]
    with pytest.raises(RuntimeError, match="holds it already"):
        client.dev_send(["a"], [ones()])
    assert same(read(client, "a"), tensor)


def test_a_key_may_be_read_twice_in_a_call_but_not_written_twice(client, other):
    for write in (client.dev_mset, client.dev_send):
        with pytest.raises(RuntimeError, match="'a' is written 2 times"):
            write(["a", "a"], [ones(), ones()])
    outs = [ones() for _ in range(4)]
    receives = other.dev_recv(["sent", "sent"], outs[2:])
    assert client.dev_mset(["a"], [value_of("a")]) == []
    assert other.dev_mget(["a", "a"], outs[:2]) == []
    assert results(client.dev_send(["sent"], [value_of("sent")]) + receives) == [[], [], []]
    assert same(outs, [value_of(key) for key in ("a", "a", "sent", "sent")])


def test_two_keys_may_not_share_a_destination_however_late_they_come(client):
    out = ones()
    for read in (client.dev_mget, client.dev_recv):
        with pytest.raises(RuntimeError, match="keys 'a' and 'late' overlap"):
            read(["a", "late"], [out, out])


@pytest.mark.parametrize("wait_ms", [0, 200])
def test_an_absent_key_fails_alone_after_its_wait(client, other, wait_ms):
    assert client.dev_mset(["a", "c"], [value_of("a"), value_of("c")]) == []
    outs, start = [ones() for _ in range(3)], time.monotonic()
    assert other.dev_mget(["a", "b", "c"], outs, wait_ms) == ["b"]
    assert time.monotonic() - start >= wait_ms / 1000
    assert same(outs, [value_of("a"), ones(), value_of("c")])
    with pytest.raises(RuntimeError, match=r"key 'b' failed: .*nobody offers it"):
        other.dev_mget(["b"], [ones()], wait_ms)


def test_deleting_an_absent_key_succeeds(client):
    assert client.dev_delete(["a", "a"]) == client.dev_local_delete(["a"]) == []
    assert client.async_dev_delete(["a"]).get(FUTURE_MS) == []


def test_a_smaller_tensor_gets_a_prefix_and_a_larger_one_fails_alone(client, other):
    assert client.dev_mset(["a", "b"], [value_of("a"), value_of("b")]) == []
    small, large = ones(5, "uint8"), ones(25, "uint8")
    assert other.dev_mget(["a", "b"], [large, small]) == ["a"]
    assert same(large, ones(25, "uint8"))
    assert small.tobytes() == value_of("b").tobytes()[:5]


@pytest.mark.parametrize("sizes", [[40, 24], [64] * 8192, irregular(3000)], ids=len)
def test_each_blob_is_read_from_its_own_source_blob(hetero, new_client, sizes):
    source, reader = Blobs(sizes, "a"), new_client(HeteroClient)
    assert hetero.dev_mset(["a"], [source.list]) == []
    shifted = [sizes[0] + 1, sizes[1] - 1, *sizes[2:]]
    for wrong in (Blobs([sum(sizes)]), Blobs(sizes[1:]), Blobs(shifted), Blobs(sizes, None, 1)):
        with pytest.raises(RuntimeError, match=r"but its destination has|outside its blob 0"):
            reader.dev_mget(["a"], [wrong.list])
        assert wrong.is_untouched()
    inner, whole = Blobs([size - 5 for size in sizes], src_offset=3), Blobs(sizes)
    assert reader.dev_mget(["a"], [inner.list]) == reader.dev_mget(["a"], [whole.list]) == []
    assert inner.holds([blob[3:-2] for blob in source.contents()])
    assert whole.holds(source.contents())


def test_prefixes_of_blobs_are_read_across_gaps_of_any_size(hetero, new_client):
    sizes, wanted = [9, 100_000, 50, 7, 70_000, 200_000, 30], [9, 10, 20, 7, 69_000, 5, 1]
    source, out = Blobs(sizes, "a"), Blobs(wanted)
    sent = hetero.dev_publish(["a"], [source.list])
    assert results(new_client(HeteroClient).dev_subscribe(["a"], [out.list]) + sent) == [[], []]
    assert out.holds([blob[:size] for blob, size in zip(source.contents(), wanted, strict=True)])


def test_sizes_too_many_for_meta_last_as_long_as_a_holder(new_client, owner):
    first, second, third = (new_client(HeteroClient) for _ in range(3))
    second.relay_reads()
    sizes = irregular(3000)
    source, copy, prefixes = Blobs(sizes, "a"), Blobs(sizes), Blobs([8] * len(sizes))
    assert first.dev_mset(["a"], [source.list]) == second.dev_mget(["a"], [copy.list]) == []
    first.close()
    assert third.dev_mget(["a"], [prefixes.list]) == []
    assert prefixes.holds([blob[:8] for blob in source.contents()])
    assert len(owner.list()) == 2
    assert third.dev_delete(["a"]) == []
    deadline = time.monotonic() + 10
    while owner.list():
        assert time.monotonic() < deadline


def test_a_read_that_races_with_rewrites_gets_one_whole_value_or_fails(hetero, new_client):
    layouts = [[70_000] * 40, [70_000] * 40, [69_000, 71_000] * 20]
    sources = [Blobs(sizes, str(index)) for index, sizes in enumerate(layouts)]
    expected = [[blob[8:72] for blob in source.contents()] for source in sources]
    reader, stop = new_client(HeteroClient), threading.Event()

    def rewrite():
        while not stop.is_set():
            for source in sources:
                assert hetero.dev_delete(["a"]) == hetero.dev_mset(["a"], [source.list]) == []
                stop.wait(0.003)

    writer, seen = threading.Thread(target=rewrite), []
    writer.start()
    try:
        while len(seen) < 40 or len(set(seen)) < 3:
            out = Blobs([64] * 40, src_offset=8)
            try:
                reader.dev_mget(["a"], [out.list], FUTURE_MS)
            except RuntimeError:
                continue
            seen.append(expected.index(out.contents()))
    finally:
        stop.set()
        writer.join()
    assert set(seen) == {0, 1, 2}


def test_set_memory_is_borrowed_and_kept_alive_until_the_key_is_deleted(client, other):
    tensor = ones()
    freed = collected(tensor)
    assert client.dev_mset(["a"], [tensor]) == []
    tensor[:] = value_of("a")
    del tensor
    assert same(read(other, "a"), value_of("a"))
    assert not freed.is_set()
    assert other.dev_delete(["a"]) == []
    assert freed.wait(10)


def test_tensors_in_flight_are_kept_alive_without_their_futures(client, other):
    sent, target, kept = value_of("a"), ones(), ones()
    freed = [collected(sent), collected(target)]
    client.dev_send(["a"], [sent])
    client.dev_recv(["b"], [target])
    del sent, target
    assert not any(event.is_set() for event in freed)
    assert results(other.dev_recv(["a"], [kept]) + other.dev_send(["b"], [ones()])) == [[], []]
    assert same(kept, value_of("a"))
    assert all(event.wait(10) for event in freed)


def test_a_getter_that_changes_its_tensor_changes_nothing_for_later_readers(client, new_client):
    getter, out = new_client(), ones()
    assert client.dev_mset(["a"], [value_of("a")]) == getter.dev_mget(["a"], [out]) == []
    out[:] = 0
    assert all(same(read(new_client(), "a"), value_of("a")) for _ in range(4))
    assert getter.dev_mget(["a"], [out]) == []
    assert same(out, value_of("a"))
    assert client.dev_local_delete(["a"]) == []
    assert read(new_client(), "a") is None


def test_a_getter_serves_a_key_after_its_first_holder_has_exited(process, client, other):
    client.relay_reads()
    setter = process("""
        assert client.dev_mset(list("abcd"), [value_of(key) for key in "abcd"]) == []
        meet("set")
    """)
    setter.expect("set")
    whole, prefix, received = ones(), ones(3), ones()
    assert client.dev_mget(["a", "b"], [whole, prefix]) == []
    assert results(client.dev_recv(["c"], [received])) == [[]]
    setter.finish()
    assert same(read(other, "a"), value_of("a"))
    assert [read(other, key) for key in "bcd"] == [None, None, None]
    again = ones()
    assert client.dev_mget(["a"], [whole]) == client.dev_mget(["a"], [again]) == []
    assert client.dev_mset(["a"], [whole]) == client.dev_mget(["a"], [whole[0]]) == []
    assert same([whole, again, read(other, "a")], [value_of("a")] * 3)


def test_a_holder_reads_its_own_copy(process, client):
    assert client.dev_mset(["a"], [value_of("a")]) == []
    getter = process("""
        client.relay_reads()
        assert client.dev_mget(["a"], [ones()]) == []
        meet("got")
    """)
    getter.expect("got")
    getter.process.send_signal(signal.SIGSTOP)
    os.waitpid(getter.process.pid, os.WUNTRACED)
    outs, start = [ones() for _ in range(4)], time.monotonic()
    failed = [client.dev_mget(["a"], [out]) for out in outs]
    took = time.monotonic() - start
    getter.process.send_signal(signal.SIGCONT)
    getter.finish()
    assert failed == [[]] * 4
    assert same(outs, [value_of("a")] * 4)
    assert took < 4, "it waited for the frozen holder"


@pytest.mark.parametrize("namespace", ["device", "host"])
def test_a_tensor_that_is_filled_again_stops_serving_its_earlier_key(new_client, namespace):
    setter, getter, third = (new_client() for _ in range(3))
    assert setter.dev_mset(["a", "b"], [value_of("a"), value_of("b")]) == []
    setter.mset_d2h(["b"], [value_of("b")])
    getter.relay_reads()
    reused = ones()
    assert getter.dev_mget(["a"], [reused]) == []
    assert (getter.dev_mget if namespace == "device" else getter.mget_h2d)(["b"], [reused]) == []
    assert same(reused, value_of("b"))
    assert setter.dev_local_delete(["a"]) == []
    assert read(third, "a") is None


def test_a_sent_key_is_taken_once_and_its_name_is_then_free(client, other, monkeypatch):
    monkeypatch.setattr(_reads, "RECEIVE_WAIT", 0.1)
    for sender, receiver, name in [(client, other, "x"), (other, client, "y"), (other, other, "z")]:
        out, late = ones(), ones()
        sent = sender.dev_send(["a"], [value_of(name)])
        assert results(receiver.dev_recv(["a"], [out]) + sent) == [[], []]
        with pytest.raises(RuntimeError, match="nobody offers it"):
            results(receiver.dev_recv(["a"], [late]))
        assert same([out, late], [value_of(name), ones()])


@pytest.mark.full
def test_a_receiver_waits_20_seconds_for_a_sender(client):
    start = time.monotonic()
    with pytest.raises(RuntimeError, match="nobody offers it"):
        client.dev_recv(["a"], [ones()])[0].get()
    assert 20 <= time.monotonic() - start < 30


def test_each_key_of_a_hand_off_completes_alone(client, other):
    outs = [ones(), ones()]
    receives = other.dev_recv(["late", "early"], outs)
    sends = client.dev_send(["untaken", "early"], [ones(), value_of("early")])
    assert results([receives[1], sends[1]]) == [[], []]
    for future in (receives[0], sends[0]):
        with pytest.raises(FutureTimeoutException):
            future.get(0)
    assert results([*client.dev_send(["late"], [value_of("late")]), receives[0]]) == [[], []]
    assert same(outs, [value_of("late"), value_of("early")])


def test_a_receiver_of_the_wrong_size_leaves_the_offer_for_another(client, other):
    sent, large, prefix = client.dev_send(["a"], [value_of("a")]), ones(7), ones(3)
    with pytest.raises(RuntimeError, match="28 bytes at offset 0 lie outside its blob 0 of 24"):
        results(other.dev_recv(["a"], [large]))
    assert results(other.dev_recv(["a"], [prefix]) + sent) == [[], []]
    assert same([large, prefix], [ones(7), value_of("a")[0]])


def test_any_client_deletes_every_copy_and_untaken_offer(client, other, new_client):
    tensor, copy, third = value_of("a"), ones(), new_client()
    other.relay_reads()
    assert client.dev_mset(["a"], [tensor]) == other.dev_mget(["a"], [copy]) == []
    futures = client.dev_send(["b", "c"], [ones(), ones()])
    assert third.dev_delete(["a", "b", "c"]) == []
    assert [read(each, key) for each in (client, other) for key in "ab"] == [None] * 4
    for future in futures * 2:
        with pytest.raises(RuntimeError, match=r"withdrawn|deleted"):
            future.get(FUTURE_MS)
    assert same([tensor, copy], [value_of("a")] * 2)


def test_a_key_goes_with_its_last_copy(client, other, new_client):
    tensor, third = value_of("a"), new_client()
    other.relay_reads()
    assert client.dev_mset(["a"], [tensor]) == other.dev_mget(["a"], [ones()]) == []
    assert third.dev_local_delete(["a"]) == client.dev_local_delete(["a"]) == []
    tensor[:] = 0
    assert same(read(third, "a"), value_of("a"))
    assert other.dev_local_delete(["a"]) == []
    assert read(third, "a") is None
    assert client.dev_mset(["a"], [tensor]) == []


def test_a_copy_that_is_being_read_is_withdrawn_when_the_read_ends(process, client, monkeypatch):
    size = 128 << 20
    assert client.dev_mset(["a", "idle"], [ones(size, "uint8"), ones()]) == []
    monkeypatch.setenv("TENSORWIRE_TRANSPORTS", "tcp")
    # The reader freezes itself at its first byte, and starts again if it noticed that too late.
    reader = process(f"""
        import os, signal
        while True:
            out = np.zeros({size}, "uint8")
            futures = client.dev_recv(["a"], [out])
            while not out[0]:
                pass
            if out[:: 1 << 20].sum() < 32:
                print("reading")
                os.kill(os.getpid(), signal.SIGSTOP)
                break
            results(futures)
        assert results(futures) == [[]] and (out == 1).all()
    """)
    reader.expect("reading")
    os.waitpid(reader.process.pid, os.WUNTRACED)
    assert client.dev_local_delete(["idle", "a"]) == ["a"]
    with pytest.raises(RuntimeError, match="try again"):
        client.dev_local_delete(["a"])
    reader.process.send_signal(signal.SIGCONT)
    reader.finish()
    assert read(client, "a") is read(client, "idle") is None
    assert client.dev_local_delete(["a"]) == []


def test_the_reader_of_layers_chooses_its_own_blocks(client, other):
    shapes, keys = [(6, 3, 4), (5, 7)], random_keys(2)
    layers = [value_of(key, shape) for key, shape in zip(keys, shapes, strict=True)]
    outs, expected = [ones(shape) for shape in shapes], [ones(shape) for shape in shapes]
    sent = client.put_page_attn_layerwise_d2d(keys, layers, [4, 0, 2])
    assert results(other.get_page_attn_layerwise_d2d(keys, outs, [1, 3, 0]) + sent) == [[]] * 4
    for layer, image in zip(layers, expected, strict=True):
        image[[1, 3, 0]] = layer[[4, 0, 2]]
    assert same(outs, expected)


def test_blob_lists_are_published_and_subscribed_to(hetero, new_client):
    source, out = Blobs([5, 900, 3], "a"), Blobs([5, 900, 3])
    received = new_client(HeteroClient).dev_subscribe(["a"], [out.list])
    assert results(hetero.dev_publish(["a"], [source.list]) + received) == [[], []]
    assert out.holds(source.contents())


def test_offsets_are_64_bit(client, other):
    size = (1 << 32) + 4096
    sparse = np.zeros(size, "uint8")
    sparse[-24:] = value_of("a").view("uint8").ravel()
    assert client.dev_mset(["a"], [sparse]) == []
    out = ones()
    assert other.dev_mget_into_tensor(["a"], out, [CopyRange(size - 24, 0, 24)]) == []
    assert same(out, value_of("a"))


def test_closing_a_client_fails_its_futures(client):
    futures = client.dev_recv(["a"], [ones()]) + client.dev_send(["b"], [ones()])
    client.close()
    for future in futures:
        with pytest.raises(RuntimeError, match="closed") as caught:
            future.get(FUTURE_MS)
        assert isinstance(caught.value.__cause__, tw.Closed)


@pytest.mark.parametrize("get", ["dev_mget", "mget_h2d"])
def test_an_interrupted_get_takes_and_writes_nothing(process, client, get):
    getter = process(f"""
        import signal
        out = ones()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            client.{get}(["a"], [out], 60_000)
        except KeyboardInterrupt:
            meet("interrupted")
        later = ones()
        assert client.{get}(["a"], [later]) == []
        assert same([out, later], [ones(), value_of("a")])
    """)
    getter.expect("interrupted")
    client.mset_d2h(["a"], [value_of("a")])
    sent = client.dev_send(["a"], [value_of("a")])
    getter.finish()
    assert get == "mget_h2d" or results(sent) == [[]]
