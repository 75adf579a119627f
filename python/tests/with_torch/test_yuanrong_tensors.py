"""The openYuanrong drop-in with PyTorch's tensors."""

import numpy as np
import pytest
import torch

from tensorwire.compat.yuanrong import CopyRange, DsTensorClient

pytestmark = pytest.mark.torch


@pytest.fixture
def client(node):
    host, port = node.address.rsplit(":", 1)
    client = DsTensorClient(host, int(port), device_id=0)
    client.init()
    yield client
    client.close()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_tensors_cross_both_namespaces(client, dtype):
    source = torch.randn(3, 1024).to(dtype)
    outs = torch.zeros(3, 1024, dtype=dtype)
    client.mset_d2h(keys=["a"], tensors=[source[0]])
    assert client.dev_mset(keys=["a"], tensors=[torch.nn.Parameter(source[1:])]) == []
    assert client.mget_h2d(keys=["a"], tensors=[outs[0]]) == []
    row = source[0].nbytes
    assert client.dev_mget(keys=["a"], tensors=[outs[1]]) == []
    assert client.dev_mget_into_tensor(["a"], outs, [CopyRange(row, 2 * row, row)]) == []
    assert client.dev_delete(keys=["a"]) == client.delete(["a"]) == []
    assert torch.equal(outs.view(torch.uint8), source.view(torch.uint8))


def test_paged_layers_move_by_block(client):
    layers, outs = list(torch.randn(2, 4, 8, 2, 16)), list(torch.zeros(2, 4, 8, 2, 16))
    assert client.mset_page_attn_blockwise_d2h(["a", "b"], layers, [3, 1]).get() == []
    assert client.mget_page_attn_blockwise_h2d(["a", "b"], outs, [0, 2]).get() == []
    assert torch.equal(torch.stack(outs)[:, [0, 2]], torch.stack(layers)[:, [3, 1]])
    assert not torch.stack(outs)[:, [1, 3]].any()


def test_a_lent_parameter_survives_a_change_of_its_module(client):
    module, out = torch.nn.Linear(256, 256), torch.zeros(256, 256)
    expected = module.weight.detach().clone()
    assert client.dev_mset(["a"], [module.weight]) == []
    module.half()
    assert client.dev_mget(["a"], [out]) == []
    assert torch.equal(out, expected)


def test_tensors_whose_memory_is_not_their_values_are_refused(client):
    freed = torch.ones(4, 4)[1:]
    freed.untyped_storage().resize_(0)
    conjugated = torch.ones(2, dtype=torch.complex64).conj()
    for tensor in (torch.ones(2, 3).T, torch.eye(3).to_sparse(), conjugated, freed):
        with pytest.raises(TypeError, match=r"tensors\[0\]"):
            client.dev_mset(["a"], [tensor])
    with pytest.raises(ValueError, match="device meta"):
        client.dev_mset(["a"], [torch.ones(2, device="meta")])


def test_autograd_sees_every_read(client):
    source = torch.zeros(1, 8)
    client.mset_d2h(["a"], [source])
    assert client.dev_mset(["a"], [source]) == []
    for read in (
        lambda out: client.mget_h2d(["a"], [out]),
        lambda out: client.async_mget_h2d(["a"], [out]).get(),
        lambda out: client.mget_page_attn_blockwise_h2d(["a"], [out], [0]).get(),
        lambda out: client.dev_mget(["a"], [out]),
        lambda out: client.dev_mget_into_tensor(["a"], out, [CopyRange(0, 0, 4)]),
        lambda out: client.dev_recv(["a"], [out])[0].get(),
        lambda out: client.get_page_attn_layerwise_d2d(["a"], [out], [0])[0].get(),
    ):
        weight = torch.ones(1, 8, requires_grad=True)
        loss = (weight * weight).sum()
        assert (read(weight), weight[0, 0]) == ([], 0)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_read_only_file_and_masked_values_are_refused(client, tmp_path):
    (tmp_path / "a").write_bytes(bytes(8))
    with pytest.raises(TypeError, match="read-only"):
        client.mget_h2d(["a"], [torch.from_numpy(np.memmap(tmp_path / "a", mode="r"))])
    mask = torch.tensor([True, False])
    for masked in (torch.masked.masked_tensor(torch.ones(2), mask), np.ma.array([1, 2], mask=mask)):
        with pytest.raises(TypeError, match=r"(?i)masked"):
            client.mset_d2h(["a"], [masked])
