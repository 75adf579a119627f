"""`Peer.ops`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorwire as tw


def test_a_fetch_is_listed_until_it_ends(owner, reader):
    assert reader.ops() == []
    op = reader.get_async(["é\n", "b"], wait=60)
    (listed,) = reader.ops()
    assert 0 <= listed.age < 60
    assert listed == tw.OpInfo("fetch", listed.age, "é\n", 2, None, None, "offer", (), ())
    owner.publish({"é\n": b"1", "b": b"2"})
    op.result()
    assert reader.ops() == []
    reader.close()
    with pytest.raises(tw.Closed):
        reader.ops()


def test_a_recv_names_its_rank_and_its_bytes_are_counted(owner, reader):
    with ThreadPoolExecutor() as threads:
        joining = threads.submit(owner.group, "pair", rank=1, size=2)
        with reader.group("pair", rank=0, size=2) as receiver, joining.result() as sender:
            out = bytearray(5)
            op = receiver.recv_async(out, 1, tag=3)
            (listed,) = reader.ops()
            assert listed == tw.OpInfo(
                "recv", listed.age, None, 0, "pair", 3, "rank", (owner.id,), (1,)
            )
            sender.send(b"hello", 0, tag=3)
            op.result()
    assert (out, owner.stats().sent_bytes, reader.stats().received_bytes) == (b"hello", 5, 5)
