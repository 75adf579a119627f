"""Writes that PyTorch cannot see or refuse: autograd, read-only memory, and storage that moves."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import tensorwire as tw

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:The given:UserWarning")]

SHAPE = (2, 4)
DESTINATIONS = {
    "tensor": lambda t, _: t,
    "slice": lambda t, _: t.detach()[:],
    "blocks": lambda t, _: tw.blocks(t, [1, 0]),
    "blocks of layers": lambda t, _: tw.blocks(list(t.detach()), [0, 1, 2, 3]),
    "shard": lambda t, _: tw.shard(t, (0, 0), SHAPE),
    "raw": lambda t, _: tw.raw(t),
    "concat": lambda t, _: tw.concat([np.zeros(4, "float32"), tw.raw(t, 16)]),
    "registered": lambda t, peer: peer.register(t),
    "registered layer": lambda t, peer: peer.register([torch.zeros(SHAPE), t])[1],
    "registered blocks": lambda t, peer: tw.blocks(peer.register([t]), [0, 1])[0],
    "pointer": lambda t, _: tw.from_pointer(t.data_ptr(), SHAPE, "float32", owner=t),
}
FETCHES = {
    "one key": lambda peer, out: peer.fetch({"w": out}),
    "batch": lambda peer, out: peer.fetch([("w", np.zeros(SHAPE, "float32")), ("w", out)]),
    "async": lambda peer, out: peer.fetch_async({"w": out}).wait(),
}


def weight():
    return torch.nn.Parameter(torch.ones(SHAPE))


def loss_of(tensor):
    return (tensor * tensor).sum()


def assert_stale(loss):
    with pytest.raises(RuntimeError, match=r"modified (by an )?inplace"):
        loss.backward()


@pytest.fixture
def offered(owner):
    owner.publish({"w": torch.full(SHAPE, 3.0)})


@pytest.mark.usefixtures("offered")
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_autograd_sees_every_fetch(reader):
    for name, destination in DESTINATIONS.items():
        for fetch in FETCHES.values():
            tensor = weight()
            out, loss = destination(tensor, reader), loss_of(tensor)
            fetch(reader, out)
            assert tensor[1].tolist() == [3.0] * 4, name
            assert_stale(loss)


def test_a_forward_pass_before_the_bytes_land_is_stale_and_one_after_them_is_not(owner, reader):
    first, second = weight(), weight()
    op = reader.fetch_async({"first": first, "second": second})
    early = [loss_of(first), loss_of(second)]
    owner.publish({"first": torch.zeros(SHAPE)})
    assert op.wait(keys=["first"])
    late = loss_of(first)
    assert_stale(early[0])
    owner.publish({"second": torch.zeros(SHAPE)})
    op.result()
    assert_stale(early[1])
    late.backward()


@pytest.mark.usefixtures("offered")
def test_sources_and_other_layers_keep_their_version(reader):
    source, target = weight(), weight()
    loss, layers = loss_of(source), reader.register([source, target])
    reader.publish({"a": source, "b": layers})
    reader.put({"c": tw.raw(source)})
    reader.withdraw(["a", "b"])
    reader.fetch({"w": layers[1]})
    loss.backward()
    loss = loss_of(target)
    layers[1].copy_from(bytes(32))
    assert_stale(loss)


@pytest.mark.usefixtures("offered")
def test_inference_tensors_are_filled_and_inference_mode_hides_nothing(reader):
    for destination in DESTINATIONS.values():
        tensor = weight()
        loss = loss_of(tensor)
        with torch.inference_mode():
            inference = torch.zeros(SHAPE)
            reader.fetch({"w": destination(tensor, reader)})
        reader.fetch({"w": destination(inference, reader)})
        assert inference[1].tolist() == [3.0] * 4
        assert_stale(loss)


@pytest.mark.usefixtures("offered")
def test_autograd_sees_a_fetch_into_a_dtensor(reader):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        for destination in (lambda t: t, lambda t: reader.register(t)):
            tensor = torch.nn.Parameter(distribute_tensor(torch.ones(SHAPE), mesh, [Shard(0)]))
            losses = [loss_of(tensor), loss_of(tensor.to_local())]
            reader.fetch({"w": destination(tensor)})
            for loss in losses:
                assert_stale(loss)
    finally:
        dist.destroy_process_group()


def test_autograd_sees_what_a_group_writes_and_not_what_it_reads(reader):
    with reader.group("alone", rank=0, size=1) as group:
        source = weight()
        unchanged = loss_of(source)
        group.send(source, 0)
        group.broadcast(source, 0)
        for write in (
            lambda out: group.recv(out, 0),
            group.all_reduce,
            lambda out: group.all_gather(out, source),
            lambda out: group.reduce_scatter_async(out, source).result(),
            lambda out: group.all_to_all(out, source),
        ):
            tensor = weight()
            loss = loss_of(tensor)
            write(tensor)
            assert_stale(loss)
        unchanged.backward()


@pytest.mark.parametrize("size", [1000, 1 << 20])
def test_a_write_to_a_pin_changes_only_that_torch_tensor(owner, reader, size):
    owner.put({"a": b"\7" * size, "neighbour": b"\7" * size, "other": b"\5" * size})
    with reader.pin(["a", "neighbour"]) as values:
        for export in (
            torch.from_dlpack,
            lambda value: torch.from_numpy(value.numpy()),
            lambda value: torch.frombuffer(value.memoryview(), dtype=torch.uint8),
        ):
            written, fetched = export(values["a"]).add_(1), export(values["a"])
            reader.fetch({"other": fetched})
            assert (written.unique().tolist(), fetched.unique().tolist()) == ([8], [5])
        for value in (*values.values(), reader.pin(["a"])["a"], reader.get(["a"])["a"]):
            assert torch.from_dlpack(value).unique().tolist() == [7]


@pytest.mark.usefixtures("offered")
def test_a_read_only_file_is_a_source_and_no_destination(reader, tmp_path):
    np.ones(SHAPE, "float32").tofile(tmp_path / "w")
    tensor = torch.from_numpy(np.memmap(tmp_path / "w", "float32", "r", shape=SHAPE))
    for destination in DESTINATIONS.values():
        for fetch in FETCHES.values():
            with pytest.raises(ValueError, match=r"key 'w'.*read-only"):
                fetch(reader, destination(tensor, reader))
    for fetch in FETCHES.values():
        for destination in (tensor.numpy(), tensor.numpy()[:], tw.raw(tensor.numpy())):
            with pytest.raises(ValueError, match=r"key 'w'.*read-only"):
                fetch(reader, destination)
    reader.put({"copy": tensor})
    writable = torch.from_numpy(np.memmap(tmp_path / "w", "float32", "r+", shape=SHAPE))
    reader.fetch({"w": writable})
    assert (tensor.sum(), reader.get(["copy"])["copy"].numpy().sum()) == (24, 8)


@pytest.mark.usefixtures("offered")
@pytest.mark.parametrize(
    "move",
    [
        lambda t: t.untyped_storage().resize_(0),
        lambda t: t.resize_(999),
        torch.Tensor.share_memory_,
        lambda t: setattr(t, "data", t.half()),  # As `module.half()` does.
    ],
)
def test_a_view_of_storage_that_has_moved_is_refused(reader, move):
    for name in ("blocks", "raw", "concat", "registered layer", "pointer"):
        tensor = torch.zeros(SHAPE)
        view = DESTINATIONS[name](tensor, reader)
        move(tensor)
        for verb in (reader.fetch, reader.publish, reader.put):
            with pytest.raises(ValueError, match=r"key 'w'.*freed, resized or moved"):
                verb({"w": view})
        with pytest.raises(ValueError, match="freed, resized or moved"):
            view.tobytes()


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
def test_a_masked_tensor_is_refused(reader):
    masked = torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False]))
    for verb in (reader.fetch, reader.publish):
        with pytest.raises(TypeError, match="MaskedTensor"):
            verb({"w": masked})
