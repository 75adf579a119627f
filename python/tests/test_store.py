"""The store: put, create and commit, pin, holds, and when their memory comes back."""

import gc

import numpy as np
import pytest

import tensorwire as tw
from samples import both_transports, collected, pattern

MIB = 1 << 20
# More than half of the store, so that a second value fits only once the first has gone.
LARGE = 3 * MIB
PATIENCE = 60.0


@pytest.fixture
def node(own_settings):
    with tw.Node(store="4MiB") as node:
        yield node


@pytest.fixture(autouse=True)
def no_garbage_collection():
    gc.disable()
    yield
    gc.enable()


def data(nbytes, seed=0):
    return pattern(nbytes, "uint8", seed)


def assert_room(peer):
    peer.put({"probe": data(LARGE)}, wait=PATIENCE)
    peer.delete(["probe"])


def assert_no_room(peer):
    with pytest.raises(tw.OutOfMemory, match=f"'?probe.*{LARGE}"):
        peer.put({"probe": data(LARGE)}, wait=0.05)


@both_transports
def test_a_value_outlives_the_process_that_put_it(script, reader, transport):
    script(f"""
        with tw.connect(address, transports=[{transport!r}]) as peer:
            layers = [np.arange(4 << 15, dtype="int32").reshape(4, -1) + n for n in range(2)]
            receipt = peer.put({{"kv": tw.blocks(layers, [3, 1])}}, version=7, meta=b"note")
            assert (receipt.bytes, receipt.versions) == (16 << 15, {{"kv": 7}})
            assert receipt.transports == [{transport!r}]
    """).finish()
    rows = np.arange(4 << 15, dtype="int32").reshape(4, -1)[[3, 1]]
    assert np.array_equal(reader.get(["kv"])["kv"].numpy(), [rows, rows + 1])
    (stat,) = reader.stat(["kv"])
    assert (stat.stored, stat.version, stat.meta) == (True, 7, b"note")


def test_if_exists_replaces_keeps_or_fails(owner, reader):
    owner.put({"a": b"first"}, meta=b"1")
    owner.put({"a": b"second"}, meta=b"2")
    kept = owner.put({"a": b"third", "b": b"new"}, if_exists="keep")
    assert (kept.bytes, kept.versions) == (3, {"b": 0})
    with pytest.raises(tw.AlreadyExists):
        owner.put({"a": b"fourth"}, if_exists="error")
    some = owner.put({"a": b"fifth", "c": b"too"}, if_exists="error", partial=True)
    assert (list(some.failures), some.versions) == (["a"], {"c": 0})
    found = {key: value.tobytes() for key, value in reader.get(["a", "b", "c"]).items()}
    assert found == {"a": b"second", "b": b"new", "c": b"too"}
    assert reader.stat(["a"])[0].meta == b"2"


def test_a_ttl_or_eviction_makes_room_and_a_hold_prevents_it(owner):
    owner.put({"brief": data(LARGE)}, ttl=0.05)
    owner.put({"cached": data(LARGE)}, evictable=True, wait=PATIENCE)
    owner.put({"next": data(LARGE)}, evictable=True, wait=PATIENCE)
    assert owner.exists(["brief", "cached", "next"], hold=PATIENCE) == [False, False, True]
    assert_no_room(owner)


def test_a_dropped_put_goes_on_and_then_releases_its_source(owner, reader):
    owner.put({"in the way": data(LARGE)})
    source, queue = data(LARGE, 1), owner.queue()
    gone = collected(source)
    owner.put_async({"late": source}, wait=PATIENCE)
    del source
    assert not gone.is_set()
    op = owner.delete_async(["in the way"], queue=queue)
    assert queue.poll(PATIENCE) == [op]
    assert reader.get(["late"], wait=PATIENCE)["late"].tobytes() == data(LARGE, 1).tobytes()
    assert gone.wait(PATIENCE)


def test_one_put_takes_8192_keys(owner, reader):
    source, target = data((8192, 256)), np.zeros((8192, 256), "uint8")
    keys = [f"block {index}" for index in range(8192)]
    assert owner.put(zip(keys, source, strict=True)).bytes == source.nbytes
    reader.fetch(zip(keys, target, strict=True))
    assert np.array_equal(target, source)


@both_transports
def test_slots_are_filled_in_place_and_committed_in_turns(owner, reader):
    sizes = {"a": MIB, "b": 100, "empty": 0}
    with owner.create(sizes) as slots:
        for key, size in sizes.items():
            assert (slots[key].shape, slots[key].dtype) == ((size,), "uint8")
            slots[key].numpy()[:] = data(size, size)
        assert slots.commit(["a"], meta=b"early").versions == {"a": 0}
        assert reader.exists(sizes) == [True, False, False]
        with pytest.raises(ValueError, match="'a' has no uncommitted slot"):
            slots.commit(["b", "a"])
        assert slots.commit_async(version=2).result().versions == {"b": 2, "empty": 2}
        assert not slots
    for key, value in reader.get(sizes).items():
        assert value.tobytes() == data(sizes[key], sizes[key]).tobytes()
    assert [(stat.raw, stat.meta) for stat in reader.stat(["a", "b"])] == [
        (True, b"early"),
        (True, b""),
    ]


def test_a_commit_needs_no_second_copy_and_leaves_the_value_evictable(owner):
    slots = owner.create({"a": LARGE})
    op = slots.commit_async(evictable=True)
    assert op.result().versions == {"a": 0}
    assert_room(owner)


@both_transports
@pytest.mark.parametrize("size", [1000, LARGE])
def test_what_is_written_to_a_slot_after_its_commit_is_not_stored(owner, size):
    owner.publish({"other": data(size, 1)})
    with owner.create({"a": size}) as slots:
        tensor, array = slots["a"], slots["a"].numpy()
        array[:] = data(size)
        slots.commit()
    array[:] = 0
    owner.fetch({"other": tensor})
    assert array.tobytes() == data(size, 1).tobytes()
    assert owner.get(["a"])["a"].tobytes() == data(size).tobytes()


def test_uncommitted_slots_come_back_however_they_are_left(owner):
    op = owner.create_async({"a": LARGE})
    with op.result():
        assert_no_room(owner)
    assert_room(owner)
    slots = owner.create({"a": LARGE})
    slots.abort()
    assert_room(owner)
    owner.create({"a": LARGE})
    assert_room(owner)
    with pytest.raises(tw.OutOfMemory) as still_held:
        owner.create({"a": LARGE, "b": 5 * MIB})
    assert_room(owner)
    assert list(still_held.value.failures) == ["b"]
    some = owner.create({"a": 1, "b": 5 * MIB}, partial=True)
    assert (list(some), list(some.failures), owner.exists(["a"])) == (["a"], ["b"], [False])


def test_a_pinned_value_is_read_only_in_every_form(owner, reader):
    source = pattern((64, 1024))
    owner.put({"a": source}, version=3)
    with reader.pin(["a"]) as values, reader.pin(["a"]) as again:
        value = values["a"]
        assert (value.address, values.receipt.versions) == (again["a"].address, {"a": 3})
        assert (value.writable, value.memoryview().readonly) == (False, True)
        for array in (value.numpy(), np.asarray(value), np.from_dlpack(value)):
            assert not array.flags.writeable
            assert np.array_equal(array, source)
        with pytest.raises(BufferError, match="read-only"):
            value.__dlpack__()
        bare = tw.from_pointer(value.address, value.shape, value.dtype)
        for destination in (value, value.numpy(), value.memoryview(), tw.raw(value), bare):
            with pytest.raises(ValueError, match="read-only"):
                reader.fetch({"a": destination})
        assert np.from_dlpack(value, copy=True).flags.writeable


@pytest.mark.parametrize(
    "keep", [lambda t: t, tw.Tensor.numpy, tw.Tensor.memoryview, np.from_dlpack]
)
def test_what_outlives_the_block_keeps_its_pin_until_it_is_dropped(owner, reader, keep):
    owner.put({"a": data(LARGE)})
    op = reader.pin_async(["a"])
    with op.result() as values:
        kept = keep(values["a"])
    owner.delete(["a"])
    assert_no_room(owner)
    assert kept.tobytes() == data(LARGE).tobytes()
    del kept
    assert_room(owner)


def test_a_pin_that_fails_holds_nothing_unless_it_is_partial(owner, reader):
    owner.put({"a": data(LARGE)}, evictable=True)
    values = reader.pin(["a", "missing"], wait=0, partial=True)
    assert (list(values), type(values.failures["missing"])) == (["a"], tw.NotFound)
    assert_no_room(owner)
    values.release()
    with pytest.raises(tw.NotFound) as still_held:
        reader.pin(["a", "missing"], wait=0)
    assert_room(owner)
    assert list(still_held.value.failures) == ["missing"]


def test_a_pin_survives_replacement_and_its_peer(owner, reader):
    owner.put({"a": data(MIB)})
    value = reader.pin(["a"])["a"]
    reader.close()
    for seed in (1, 2, 3):
        owner.put({"a": data(MIB, seed)})
    assert value.tobytes() == data(MIB).tobytes()


@pytest.mark.parametrize("transport", ["tcp"])
def test_a_pin_from_afar_or_of_a_published_key_is_a_copy(owner, reader):
    owner.put({"stored": data(MIB)})
    owner.publish({"published": data(MIB)})
    assert [stat.stored for stat in reader.list()] == [False, True]
    for value in reader.pin(["stored", "published"]).values():
        assert (value.writable, value.tobytes()) == (True, data(MIB).tobytes())


@pytest.mark.parametrize(
    "verb", ["put({'b': bytes(3 << 20)}", "create({'fits': 3 << 19, 'b': 3 << 20}"]
)
def test_ctrl_c_ends_the_wait_for_room_and_holds_nothing(script, owner, verb):
    owner.put({"a": data(2 * MIB)})
    child = script(f"""
        import os, signal, threading
        peer = tw.connect(address)
        def interrupt():
            while not peer.stats().ops:
                os.sched_yield()
            os.kill(os.getpid(), signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt).start()
        try:
            peer.{verb}, wait=None)
        except KeyboardInterrupt:
            print("ops:", peer.stats().ops, flush=True)
            input()
    """)
    child.expect("ops: 0")
    owner.delete(["a"])
    assert_room(owner)
    child.tell()
    child.finish()


def test_a_forked_child_leaves_its_parents_pins_and_slots_alone(script, owner):
    owner.put({"a": data(MIB)})
    child = script("""
        import os, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # fork with threads
        peer = tw.connect(address)
        values, slots = peer.pin(["a"]), peer.create({"b": 1 << 20})
        if (pid := os.fork()) == 0:
            try:
                values["a"].memoryview()
            except tw.Closed:
                values.release()
                slots.abort()
                sys.exit(0)
            sys.exit(1)
        assert os.waitpid(pid, 0)[1] == 0
        slots["b"].memoryview()[:] = values["a"].memoryview()
        slots.commit()
    """)
    child.finish()
    assert owner.get(["b"])["b"].tobytes() == data(MIB).tobytes()


def test_a_node_spills_and_reports_its_use(tmp_path):
    with tw.Node(store=4 * MIB, spill=tmp_path, spill_size="16MiB") as node:
        peer = tw.connect(node.address)
        for seed in range(3):
            peer.put({f"v{seed}": data(LARGE, seed)}, wait=PATIENCE)
        (info,) = peer.nodes()
        assert (info.store_bytes, info.store_used_bytes, info.values) == (4 * MIB, LARGE, 3)
        assert (info.spill_bytes, info.spill_used_bytes) == (16 * MIB, 2 * LARGE)
        for seed in range(3):
            value = peer.get([f"v{seed}"], wait=PATIENCE)[f"v{seed}"]
            assert value.tobytes() == data(LARGE, seed).tobytes()


def test_a_node_may_have_no_store():
    with tw.Node(store=0) as node, tw.connect(node.address) as peer:
        with pytest.raises(tw.Unsupported):
            peer.put({"a": b"a"})
        assert peer.nodes()[0].store_bytes == 0


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda peer: peer.put({"a": b"a"}, if_exists="skip"), ValueError, "'keep'"),
        (lambda peer: peer.put({"a": b"a"}, ttl=0), ValueError, "ttl"),
        (lambda peer: peer.put({"a": b"a"}, meta="text"), TypeError, "meta"),
        (lambda peer: peer.put({"a": 5}), TypeError, "key 'a'"),
        (lambda peer: peer.create(["a"]), TypeError, "sizes"),
        (lambda peer: peer.create({"a": -1}), ValueError, "negative"),
        (lambda peer: peer.create({"a": 1.5}), TypeError, "integers"),
        (lambda peer: peer.pin("a"), TypeError, "bare string"),
        (lambda peer: peer.exists(["a"], hold=-1), ValueError, "hold"),
        (lambda _: tw.Node(store="plenty"), ValueError, "512MiB"),
        (lambda _: tw.Node(spill_size="1GiB"), ValueError, "spill"),
    ],
)
def test_a_wrong_argument_is_refused_and_stores_nothing(owner, call, kind, words):
    with pytest.raises(kind, match=words):
        call(owner)
    assert owner.list() == []
