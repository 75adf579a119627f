"""Shards, blocks and raw ranges against NumPy's slicing."""

import array
import itertools

import numpy as np
import pytest

import tensorwire as tw
from samples import both_transports, pattern


def boxes(shape, random):
    """Cuts a shape into a grid of uneven boxes, of which some are empty."""
    cuts = [[0, *sorted(random.integers(0, size + 1, random.integers(3))), size] for size in shape]
    return list(itertools.product(*([*map(slice, axis, axis[1:])] for axis in cuts)))


def placed(part, box, shape):
    return tw.shard(part, [side.start for side in box], shape)


@both_transports
def test_any_shards_fill_any_boxes_with_only_the_bytes_needed(node, owner, reader, transport):
    with tw.connect(node.address, transports=[transport]) as second:
        for seed in range(40):
            random = np.random.default_rng(seed)
            shape = tuple(random.integers(1, 40, random.integers(1, 4)))
            data, key = pattern(shape, seed=seed), f"seed {seed}"
            for peer, box in zip(itertools.cycle([owner, second]), boxes(shape, random)):
                peer.publish({key: placed(data[box].copy(order="F"), box, shape)})
            out, before = np.zeros_like(data), reader.stats().received_bytes
            reader.fetch([(key, placed(out[box], box, shape)) for box in boxes(shape, random)])
            assert np.array_equal(out, data), key
            assert reader.stats().received_bytes - before == data.nbytes, key


def test_a_box_that_the_shards_do_not_cover_is_not_found(owner, reader):
    owner.publish({"w": tw.shard(pattern(4), origin=[0], of=[8])})
    assert (reader.exists(["w"]), reader.stat(["w"])[0].complete) == ([False], False)
    with pytest.raises(tw.NotFound, match="cover"):
        reader.fetch({"w": tw.shard(np.zeros(2, "int32"), [3], [8])}, wait=0)


@both_transports
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_blocks_land_at_other_ids_and_the_rest_stays(owner, reader, axis):
    source, target = pattern((3, 10, 10, 10)), pattern((3, 10, 10, 10), seed=1)
    expected = target.copy()
    along = axis % 3 + 1
    np.moveaxis(expected, along, 0)[[1, 0, 7]] = np.moveaxis(source, along, 0)[[4, 9, 2]]
    op = owner.send({"kv": tw.blocks(owner.register(list(source)), [4, 9, 2], axis=axis)})
    reader.fetch({"kv": tw.blocks(list(target), [1, 0, 7], axis=axis)})
    op.result()
    assert np.array_equal(target, expected)


def test_a_registered_cache_gives_its_layers(owner):
    pool = pattern((3, 8, 4))
    kv = owner.register(list(pool))
    assert (len(kv), kv.shape, kv.dtype) == (3, (3, 8, 4), "int32")
    assert [layer.tobytes() for layer in kv] == [layer.tobytes() for layer in pool]
    assert tw.blocks(kv[-1], [5, 2]).tobytes() == pool[-1, [5, 2]].tobytes()
    assert tw.blocks(owner.register(pool[0]), [5, 2]).shape == (2, 4)
    with pytest.raises(IndexError):
        kv[3]


@pytest.mark.parametrize(
    "ids",
    [
        [200, 3, 100],
        (np.int32(200), 3, 100),
        range(200, 0, -90),
        array.array("i", [200, 3, 100]),
        np.array([200, 0, 3, 0, 100])[::2],
        np.array([200, 3, 100]),
        np.frombuffer(np.array([200, 3]).tobytes(), "int64"),
        np.frombuffer(bytearray(b"?" + np.array([200, 3, 9]).tobytes()), "int64", offset=1),
        np.array([], "int64"),
        np.array([100, 3], "int8"),
        *(np.array([200, 3, 100], kind) for kind in ("uint8", "int16", "int32", "uint64")),
        np.array([70_000, 3], "int32"),
        np.array([]),
        [],
    ],
    ids=repr,
)
def test_ids_are_a_list_or_any_integer_array(ids):
    pool = pattern((70_001, 2))
    assert tw.blocks(pool, ids).tobytes() == pool[[int(id) for id in ids]].tobytes()


def test_a_view_keeps_its_ids_when_their_array_changes():
    pool, ids = pattern((9, 2)), array.array("q", [7, 2, 5])
    view = tw.blocks(pool, ids)
    ids[0] = 0
    ids.append(1)
    assert view.tobytes() == pool[[7, 2, 5]].tobytes()


def test_a_raw_view_reads_a_range_of_any_offer(owner, reader):
    data, out = pattern((8, 8)), bytearray(20)
    owner.publish({"w": data})
    reader.fetch({"w": tw.raw(out, offset=4, length=10, source_offset=33)})
    assert out == bytes(4) + data.tobytes()[33:43] + bytes(6)
