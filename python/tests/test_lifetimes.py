"""Memory lives while it is offered or in flight, and no longer."""

import gc

import numpy as np
import pytest

import tensorwire as tw
from samples import both_transports, collected, pattern

FORMS = {
    "array": lambda a: a,
    "buffer": memoryview,
    "composed": lambda a: tw.shard(tw.blocks(a, range(len(a))), [0], a.shape),
    "pointer": lambda a: tw.from_pointer(a.ctypes.data, a.shape, a.dtype, owner=a),
}


def watched(form="array"):
    data = pattern(100_000)
    return FORMS[form](data), collected(data)


@pytest.mark.parametrize("form", FORMS)
def test_an_offer_holds_its_memory_until_it_is_withdrawn(owner, reader, form):
    (first, first_freed), (second, second_freed) = watched(form), watched(form)
    owner.publish({"first": first, "second": second})
    del first, second
    gc.collect()
    assert not first_freed.is_set()
    assert np.array_equal(reader.get(["first"])["first"], pattern(100_000))
    owner.withdraw(["first"])
    assert (first_freed.is_set(), second_freed.is_set()) == (True, False)
    owner.close()
    assert second_freed.is_set()


def test_a_delete_by_another_peer_releases_the_memory(owner, reader):
    data, freed = watched()
    owner.publish({"w": data})
    del data
    reader.delete(["w"])
    assert freed.wait(10)


def test_an_offered_bytearray_cannot_be_resized(owner):
    data = bytearray(b"abc")
    owner.publish({"w": data})
    with pytest.raises(BufferError):
        data.clear()
    owner.withdraw(["w"])
    data.clear()


def test_a_memoryview_may_be_released_while_its_memory_is_offered(owner, reader):
    data = bytearray(b"abc")
    with memoryview(data) as view:
        owner.publish({"w": view})
    with pytest.raises(BufferError):
        data.clear()
    assert reader.get(["w"])["w"].tobytes() == b"abc"
    owner.withdraw(["w"])
    data.clear()


@pytest.mark.parametrize("ending", ["result", "wait", "done", "poll", "drop"])
def test_a_destination_can_be_resized_as_soon_as_its_fetch_has_ended(owner, reader, ending):
    owner.publish({"w": b"abc"})
    queue = reader.queue() if ending == "poll" else None
    for _ in range(200):
        out = bytearray(3)
        op = reader.fetch_async({"never" if ending == "drop" else "w": out}, queue=queue)
        if ending == "drop":
            del op
        elif ending == "poll":
            assert queue.poll(None) == [op]
        else:
            while not getattr(op, ending)():
                pass
        out += b"d"
        assert out == (b"\0\0\0d" if ending == "drop" else b"abcd")


def test_a_refused_offer_holds_nothing(owner):
    owner.publish({"taken": b"x"})
    (first, first_freed), (second, second_freed) = watched(), watched("buffer")
    assert owner.publish({"taken": first}, partial=True).failures
    with pytest.raises(TypeError):
        owner.publish({"fine": second, "bad": None})
    del first, second
    gc.collect()
    assert first_freed.wait(10)
    assert second_freed.wait(10)


@both_transports
def test_a_dropped_send_goes_on_and_then_releases(owner, reader):
    data, freed = watched()
    owner.send({"kv": data})
    del data
    gc.collect()
    assert not freed.is_set()
    assert np.array_equal(reader.get(["kv"])["kv"], pattern(100_000))
    assert freed.wait(10)


def test_a_running_fetch_holds_its_destination(owner, reader):
    out, freed = watched()
    op = reader.fetch_async({"w": out})
    del out
    gc.collect()
    assert not freed.is_set()
    owner.publish({"w": pattern(100_000, seed=1)})
    assert op.result().bytes == 400_000
    assert freed.is_set()


def test_a_dropped_fetch_is_cancelled(owner, reader):
    out = np.zeros(4, "int32")
    reader.fetch_async({"kv": out}, wait=None)
    assert reader.stats().ops == 0
    owner.send({"kv": pattern(4)})
    assert np.array_equal(reader.get(["kv"])["kv"], pattern(4))
    assert not out.any()


def test_a_relay_holds_its_destination_and_serves_after_the_owner_left(node, owner, reader):
    owner.publish({"w": pattern(100_000, seed=1)})
    out, freed = watched()
    reader.fetch({"w": out}, relay=True)
    del out
    owner.withdraw(["w"])
    assert not freed.is_set()
    assert np.array_equal(owner.get(["w"])["w"], pattern(100_000, seed=1))
    reader.withdraw(["w"])
    assert freed.is_set()


def test_a_dropped_peer_closes_and_releases(node):
    data, freed = watched()
    peer = tw.connect(node.address)
    peer.publish({"w": data})
    del data, peer
    assert freed.wait(10)


def test_a_view_releases_its_memory_when_it_is_dropped(owner):
    data, freed = watched()
    layer = owner.register([data])[0]
    del data
    owner.close()
    assert layer.tobytes() == pattern(100_000).tobytes()
    del layer
    assert freed.wait(10)
