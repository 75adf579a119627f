"""A small fetch that needs no op must behave as one that does."""

import numpy as np
import pytest

import tensorwire as tw


@pytest.fixture
def known(owner, reader):
    values = np.arange(12, dtype="float32").reshape(3, 4)
    owner.publish({"first": b"x", "w": values}, version=3)
    reader.fetch({"first": bytearray(1)})
    return values


@pytest.mark.parametrize("wrap", [lambda out: out, lambda out: tw.shard(out, (0, 0), (3, 4))])
def test_it_gives_the_same_receipt(known, reader, wrap):
    out = np.zeros((3, 4), "float32")
    expected = reader.fetch_async({"w": np.zeros_like(out)}).result()
    assert reader.fetch({"w": wrap(out)}) == expected
    assert np.array_equal(out, known)


def test_what_it_cannot_do_is_left_to_an_op(known, reader):
    transposed = np.zeros((4, 3), "float32").T
    reader.fetch({"w": transposed})
    assert np.array_equal(transposed, known)
    frozen = np.zeros_like(known)
    frozen.flags.writeable = False
    for key, out, options, error in [
        ("w", np.zeros((3, 4), "int32"), {}, tw.Mismatch),
        ("w", np.zeros((4, 3), "float32"), {}, tw.Mismatch),
        ("w", frozen, {}, ValueError),
        ("w\0", np.zeros_like(known), {}, ValueError),
        ("w", np.zeros_like(known), {"version": 2, "wait": 0}, tw.NotFound),
        ("w", np.zeros_like(known), {"version": 2**64 + 3}, ValueError),
        ("w", np.zeros_like(known), {"wait": -1}, ValueError),
        ("w", np.zeros_like(known), {"readers": 0}, ValueError),
    ]:
        with pytest.raises(error):
            reader.fetch({key: out}, **options)
        assert not out.any()


@pytest.mark.parametrize("transport", ["tcp"])
def test_over_a_network_it_ends_alike(known, reader):
    out = np.zeros_like(known)
    expected = reader.fetch_async({"w": np.zeros_like(out)}).result()
    assert reader.fetch({"w": out}) == expected
    assert expected.transports == ["tcp"]
    assert np.array_equal(out, known)
    with pytest.raises(tw.NotFound, match="absent"):
        reader.fetch({"absent": out}, wait=0.01)
    failures = reader.fetch({"w": out}, version=2, wait=0, partial=True).failures
    assert list(failures) == ["w"]
    assert isinstance(failures["w"], tw.NotFound)
