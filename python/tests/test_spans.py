"""Raw views of several pieces: `concat` and `from_spans`."""

import numpy as np
import pytest

import tensorwire as tw
from samples import both_transports, collected, pattern


@both_transports
def test_unlike_parts_travel_as_one_value_and_split_elsewhere(owner, reader):
    parts = [pattern((300, 200)).T, b"between", pattern(5000, "float64", seed=1)[::-1]]
    expected = b"".join(memoryview(part).tobytes() for part in parts)
    owner.put({"blobs": tw.concat(parts)})
    target = np.zeros(len(expected), "uint8")
    start, cut = target.ctypes.data, 1001
    spans = tw.from_spans([start + cut, start], [len(expected) - cut, cut], owner=target)
    reader.fetch({"blobs": spans})
    assert np.roll(target, -cut).tobytes() == spans.tobytes() == expected


@pytest.mark.parametrize("count", [0, 2])
def test_spans_keep_their_owner_for_as_long_as_a_view_of_them(count):
    memory = pattern(8, "uint8")
    gone, expected = collected(memory), memory.tobytes()[:4] * count
    view = tw.raw(tw.from_spans([memory.ctypes.data] * count, [4] * count, owner=memory))
    del memory
    assert (gone.is_set(), view.tobytes()) == (False, expected)
    del view
    assert gone.wait(60)


def test_a_view_is_writable_only_if_all_of_it_is():
    memory = pattern(8, "uint8")
    assert tw.concat([memory, bytearray(3)]).writable
    assert not tw.concat([memory, bytes(3)]).writable
    assert not tw.from_spans([memory.ctypes.data], [8], read_only=True).writable


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: tw.concat([b"a", 5]), TypeError, "part 1"),
        (lambda: tw.concat(b"bytes"), TypeError, "list"),
        (lambda: tw.from_spans([64, 128], [1]), ValueError, "2 addresses do not fit 1 sizes"),
        (lambda: tw.from_spans([64], [-1]), ValueError, "negative"),
        (lambda: tw.from_spans([64, 0], [1, 1]), ValueError, r"addresses\[1\].*null"),
    ],
)
def test_wrong_parts_are_named(call, kind, words):
    with pytest.raises(kind, match=words):
        call()
