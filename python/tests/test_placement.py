"""Joined nodes and placement. The numbered cases are those of Ray's label scheduling."""

import asyncio
import gc
import signal
import time

import numpy as np
import pytest

import tensorwire as tw
from tensorwire import DoesNotExist, Exists, In, NotIn

CPU = {"cpu": 1}


@pytest.fixture
def join(script):
    """Starts a node in a process of its own that joins `node`, and gives its id and address."""
    members = []

    def start(**options):
        members.append(
            script(f"""
                with tw.Node(join=address, **{options!r}) as node:
                    print(node.id, node.address)
                    sys.stdin.read()
            """)
        )
        return members[-1].process.stdout.readline().split()

    yield start
    for member in members:
        member.finish()


@pytest.fixture
def node(own_settings):
    with tw.Node(labels={"gpu_type": "A100", "azone": "azone-1"}, resources=CPU) as node:
        yield node


def test_p6_to_p18_with_the_four_operators(node, join, owner):
    n1 = node.id
    n2, n3 = (join(labels={"gpu_type": "T100", "azone": f"azone-{n}"})[0] for n in (1, 2))
    n4, _ = join()
    zone = {"azone": In("azone-1")}
    for require, prefer, expected in [
        ({"gpu_type": In("A100")}, None, {n1}),
        ({"tensorwire/node-id": In(n4)}, None, {n4}),
        ({"gpu_type": In("T100")}, {}, {n2, n3}),
        ({"azone": In("azone-1", "azone-2")}, None, {n1, n2, n3}),
        ({"gpu_type": In("T100"), **zone}, None, {n2}),
        ({"gpu_type": NotIn("A100")}, None, {n2, n3, n4}),
        ({"gpu_type": DoesNotExist()}, None, {n4}),
        ({"gpu_type": Exists()}, None, {n1, n2, n3}),
        (zone, {"gpu_type": In("T100")}, {n2}),
        (zone, {"gpu_type": In("H100")}, {n1, n2}),
        (None, {"gpu_type": Exists()}, {n1, n2, n3}),
        ({}, {"gpu_type": In("H100")}, {n1, n2, n3, n4}),
    ]:
        held = [owner.reserve(require=require, prefer=prefer, wait=0) for _ in range(4)]
        assert {reservation.node_id for reservation in held} == expected, (require, prefer)
        held.clear()
    with pytest.raises(tw.Timeout, match="no node matches `azone=azone-3`"):
        owner.reserve(require={"azone": In("azone-3")}, prefer={"gpu_type": In("T100")}, wait=0.05)


def test_p19_to_p23_wait_for_a_release(node, join, owner):
    other, _ = join(resources=CPU)
    fast = {"gpu_type": In("A100")}
    with pytest.raises(TimeoutError, match="a total of cpu=2"):
        owner.reserve(require=fast, resources={"cpu": 2}, wait=0.05)
    with owner.reserve(require=fast, resources=CPU) as first:
        second = owner.reserve(prefer=fast, resources=CPU)
        assert (first.node_id, second.node_id) == (node.id, other)
        op = owner.reserve_async(prefer=fast, resources=CPU, wait=None)
        assert not op.wait(0.05)
        assert f"waits for node {node.id}" in op.why_pending()
    assert (op.result().node_id, op.why_pending()) == (node.id, None)
    assert (first.held, second.held, op.result().held) == (False, True, True)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        pytest.param(lambda _: In(123), ["In", "position 0", "string"], id="V1"),
        pytest.param(lambda _: NotIn(123), ["NotIn", "position 0", "string"], id="V2"),
        pytest.param(lambda _: In(), ["In", "at least one value"], id="V3"),
        pytest.param(lambda _: NotIn(), ["NotIn", "at least one value"], id="V4"),
        pytest.param(lambda r: r(require=None, prefer=["1"]), ["prefer", "mapping"], id="V5"),
        pytest.param(lambda r: r(require={111: "1111"}), ["require", "keys", "strings"], id="V6"),
        pytest.param(
            lambda r: r(require={"gpu_type": "1111"}),
            ["gpu_type", "In(", "NotIn(", "Exists(", "DoesNotExist("],
            id="V7",
        ),
        pytest.param(lambda r: r(require={}), ["require", "prefer", "at least one"], id="V8"),
        pytest.param(lambda _: In("a", ["b"]), ["position 1", "list"], id="list"),
        pytest.param(lambda r: r(prefer={"a,b": Exists()}), ["'a,b'", "prefer"], id="key"),
        pytest.param(lambda r: r(resources={"cpu": -1}), ["cpu", "-1"], id="negative"),
        pytest.param(lambda r: r(resources={"cpu": float("nan")}), ["cpu", "NaN"], id="nan"),
        pytest.param(lambda r: r(resources={"cpu": 10**400}), ["cpu", "1e14"], id="huge"),
        pytest.param(lambda r: r(resources=CPU, count=0), ["count"], id="count"),
        pytest.param(lambda _: tw.Node(labels={"tensorwire/node-id": "1"}), ["built in"], id="own"),
        pytest.param(lambda _: tw.Node(labels={"a": "\n"}), ["control"], id="control"),
    ],
)
def test_bad_input_is_a_value_error_that_names_its_cause(owner, call, words):
    with pytest.raises(ValueError, match=words[0]) as caught:
        call(owner.reserve_async)
    assert all(word in str(caught.value) for word in words), caught.value
    assert owner.stats().ops == 0


def test_labels_are_any_text_and_amounts_are_exact(node, join, owner):
    text = 'a "b", c\\ (é)'
    other, address = join(labels={"note": text, "empty": ""}, resources={"share": 1})
    require = {"note": In(text), "empty": In("")}
    with owner.reserve(require=require, resources={"share": np.float32(0.1)}, count=10) as tenths:
        assert [(slot.id, slot.address) for slot in tenths.nodes] == [(other, address)] * 10
        leader, info = owner.nodes()
        assert (leader.id, leader.leader, info.leader) == (node.id, True, False)
        assert (info.labels["note"], info.labels["tensorwire/host"]) == (text, info.host)
        assert (info.resources["share"], info.free["share"]) == (1, 0)
    assert owner.nodes()[1].free["share"] == 1


def test_dropping_an_op_or_a_reservation_gives_the_slot_back(owner):
    gc.disable()
    try:
        held = owner.reserve(resources=CPU)
        owner.reserve_async(resources=CPU, wait=None)
        granted = owner.reserve_async(resources=CPU, wait=None)
        del held
        assert granted.wait(60)
        del granted
        assert owner.reserve(resources=CPU, wait=0).held
    finally:
        gc.enable()


def test_a_request_can_be_awaited_queued_and_cancelled(owner):
    async def take_turns():
        first = await owner.reserve_async(resources=CPU)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(owner.reserve_async(resources=CPU, wait=None), 0.05)
        return first

    first, queue = asyncio.run(take_turns()), owner.queue()
    owner.reserve_async(resources=CPU, wait=None, queue=queue)
    first.release()
    (op,) = queue.poll(60)
    assert op.result().held


def test_ctrl_c_ends_a_wait_and_a_killed_holder_frees_its_slot(script, owner):
    holder = script("""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        peer = tw.connect(address)
        held = peer.reserve(resources={"cpu": 1})
        try:
            print("held")
            peer.reserve(resources={"cpu": 1}, wait=None)
        except KeyboardInterrupt:
            print("interrupted", peer.stats().ops)
        sys.stdin.read()
    """)
    holder.expect("held")
    op = owner.reserve_async(resources=CPU, wait=None)
    assert not op.wait(0.1)
    holder.process.send_signal(signal.SIGINT)
    holder.expect("interrupted 0")
    holder.process.kill()
    holder.finish(-signal.SIGKILL)
    assert op.result().held


def test_a_put_goes_to_its_own_node_or_to_the_one_that_it_names(join, owner):
    _, address = join(labels={"tier": "cold"})
    values = {key: np.arange(50_000) + index for index, key in enumerate("abc")}
    with tw.connect(address) as peer:
        peer.put({"a": values["a"]})
        peer.put({"b": values["b"]}, prefer={"gpu_type": Exists()})
    owner.put_async({"c": values["c"]}, require={"tier": In("cold")}).result()
    with owner.create({"d": 3}) as slots:
        slots["d"].numpy()[:] = values["d"] = np.array([1, 2, 3], np.uint8)
        slots.commit(require={"gpu_type": DoesNotExist()})
    for key, tensor in owner.get(values).items():
        np.testing.assert_array_equal(tensor.numpy(), values[key])
    deadline = time.monotonic() + 60
    while (counts := [info.values for info in owner.nodes()]) != [1, 3]:
        assert time.monotonic() < deadline, counts
    with pytest.raises(tw.Timeout, match="tier=hot"):
        owner.put({"e": values["a"]}, require={"tier": In("hot")}, wait=0)


def test_a_value_in_two_copies_outlives_a_node(node, owner):
    value = np.arange(50_000)
    with pytest.raises(tw.Timeout, match="2 copies need 2 nodes"):
        owner.put({"a": value}, copies=2, wait=0)
    with pytest.raises(ValueError, match="copies"):
        owner.put({"a": value}, copies=0)
    with tw.Node(join=node.address) as other, tw.connect(other.address) as peer:
        peer.put({"a": value}, copies=2)
        with peer.create({"b": 3}) as slots:
            slots["b"].numpy()[:] = [1, 2, 3]
            slots.commit(copies=2)
    found = owner.get(["a", "b"], wait=0)
    np.testing.assert_array_equal(found["a"].numpy(), value)
    assert found["b"].numpy().tolist() == [1, 2, 3]
