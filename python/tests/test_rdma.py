"""`nics=` and the NICs' counters. The transfer needs the guest of ci/rxe-vm."""

import os
import random

import pytest

import tensorwire as tw


def test_a_bad_list_of_nics_is_refused(node, monkeypatch):
    with pytest.raises(TypeError, match="nics"):
        tw.connect(node.address, nics="mlx5_0")
    with pytest.raises(ValueError, match="nics is empty"):
        tw.Node(nics=[])
    with pytest.raises(ValueError, match="mlx5_0/sl=99"):
        tw.connect(node.address, nics=["mlx5_1", "mlx5_0/sl=99"])
    with pytest.raises(tw.Unsupported, match="rdma cannot be used"):
        tw.Node(nics=["absent0"])
    monkeypatch.setenv("TENSORWIRE_NICS", "absent0")
    with pytest.raises(tw.Unsupported, match="rdma cannot be used"):
        tw.connect(node.address)
    with tw.connect(node.address, transports=["tcp"]) as peer:
        assert peer.stats().nics == {}


@pytest.mark.skipif(
    not os.path.exists("/sys/class/infiniband/rxe3"),
    reason="needs Soft-RoCE: run `make test-rdma-full`",
)
def test_a_value_goes_to_the_store_and_back_over_the_named_nics():
    value = random.Random(0).randbytes(1 << 20)
    with (
        tw.Node(nics=["rxe0"], lease=60) as node,
        tw.connect(node.address, transports=["rdma"], nics=["rxe2"], stall_timeout=60) as peer,
    ):
        assert peer.put({"k": value}).transports == ["rdma"]
        copy = bytearray(len(value))
        assert peer.fetch({"k": copy}).transports == ["rdma"]
        assert copy == value
        ((name, nic),) = peer.stats().nics.items()
    assert (name, nic.read_bytes, nic.packed_bytes) == ("rxe2", len(value), 0)
    assert (nic.requests, nic.doorbells, nic.registrations, nic.failures) == (1, 1, 4, 0)
