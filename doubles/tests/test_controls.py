"""Negative controls: each naive order must fail as stated, and its corrected twin must pass.

If a control ever succeeds, the doubles have gone soft.
"""

import pytest
from forked_ranks import SIZE, payload, poison
from vendors import eventually

import doubles


def assert_cycle(report, length):
    nodes = report.split(" waits for ")
    assert nodes[0] == nodes[-1], report
    assert len(set(nodes)) == length, report


def pass_on(issue, length=SIZE):
    """Each rank sends to the next, with the calls that `issue` makes of a send and a receive."""

    def body(rank, device):
        comm = rank.connected()
        source, target = device.holding(payload(rank.number, length)), device.alloc(length)
        send, recv = ("send", rank.next, source, length), ("recv", rank.previous, target, length)
        for items in issue(rank, send, recv):
            device.exchange(comm, items)
        device.sync()
        assert device.read(target, length) == payload(rank.previous, length)
        device.destroy(comm)

    return body


def send_first(_, send, recv):
    return [[send], [recv]]


def in_rounds(rank, send, recv):
    """Round r is the transfer from rank r to its next, so only rank 0 sends first."""
    return [[send], [recv]] if rank.number < rank.previous else [[recv], [send]]


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_that_all_send_first_deadlock_even_on_one_byte(ranks, size):
    assert_cycle(ranks.end_in("deadlock", size, pass_on(send_first, 1)), size)


@pytest.mark.real
@pytest.mark.parametrize("size", [2, 3])
def test_pairwise_rounds_pass(ranks, size):
    ranks.run(size, pass_on(in_rounds))


@pytest.mark.real
def test_a_send_and_a_receive_in_one_group_pass(ranks):
    ranks.run(2, pass_on(lambda _, send, recv: [[send, recv]]))


def test_first_transfers_that_all_send_first_deadlock_while_connecting(ranks):
    def body(rank, device):
        device.send(rank.join(), rank.next, device.alloc(1), 1)

    assert_cycle(ranks.end_in("deadlock", 2, body), 2)


def init_pairs(order, maker):
    """Pair p is of rank p and its next. Its id comes from the rank `maker` after p."""

    def body(rank, device):
        pairs = [rank.number, rank.previous]
        ids = {pair: rank.share_id(pair, (pair + maker) % 3) for pair in sorted(pairs)}
        comms = [device.init(ids[pair], pair != rank.number, 2) for pair in order(pairs)]
        assert doubles.counter("comms_made") == len(comms) == 2

    return body


def test_a_ring_of_inits_deadlocks(ranks):
    assert_cycle(ranks.end_in("deadlock", 3, init_pairs(list, maker=1)), 3)


def test_a_ring_of_inits_deadlocks_also_when_nobody_knows_who_is_missing(ranks):
    report = ranks.end_in("deadlock", 3, init_pairs(list, maker=0), DOUBLES_RANKS=3)
    assert report.endswith("waits for a rank that has not come to an init")


@pytest.mark.parametrize("maker", [0, 1])
def test_inits_in_one_order_pass(ranks, maker):
    ranks.run(3, init_pairs(sorted, maker), DOUBLES_RANKS=3)


def two_communicators(order):
    def body(rank, device):
        comms, streams = [rank.connected("a"), rank.connected("b")], [device.main, device.stream()]
        buffers = [device.holding(payload(2 * rank.number + n)) for n in range(2)]
        for n in order(rank):
            verb = device.recv if rank.number else device.send
            verb(comms[n], rank.next, buffers[n], SIZE, streams[n])
        for n in range(2):
            device.sync(streams[n])
            assert device.read(buffers[n], SIZE) == payload(n)

    return body


def test_two_communicators_in_opposite_orders_deadlock_on_separate_streams(ranks):
    body = two_communicators(lambda rank: [rank.number, rank.next])
    assert_cycle(ranks.end_in("deadlock", 2, body), 2)


@pytest.mark.real
def test_two_communicators_in_the_same_order_pass(ranks):
    ranks.run(2, two_communicators(lambda _: [0, 1]))


def free_beside_transfers(between_steps):
    def body(rank, device):
        comm, spare = rank.connected(), device.alloc(SIZE)
        source, target = device.holding(payload(rank.number)), device.alloc(SIZE)
        send, recv = ("send", rank.next, source, SIZE), ("recv", rank.next, target, SIZE)
        first, second = (send, recv) if between_steps and rank.number == 0 else (recv, send)
        device.exchange(comm, [first])
        device.free(spare)
        rank.put("freed")
        device.exchange(comm, [second], device.stream())
        device.call("cuCtxSynchronize")
        assert device.read(target, SIZE) == payload(rank.next)

    return body


@pytest.mark.cuda
def test_freeing_behind_a_posted_receive_deadlocks(ranks, tmp_path):
    assert_cycle(ranks.end_in("deadlock", 2, free_beside_transfers(between_steps=False)), 2)
    assert not (tmp_path / "freed").exists()


@pytest.mark.cuda
@pytest.mark.real
def test_freeing_between_steps_passes(ranks):
    ranks.run(2, free_beside_transfers(between_steps=True))


def abort_beside_a_receive(one_step_in_flight):
    def body(rank, device):
        idle, busy, target = rank.connected("idle"), rank.connected("busy"), device.alloc(SIZE)
        if rank.number == 0:
            device.recv(busy, 1, target, SIZE)
            if one_step_in_flight:
                device.abort(busy)
            device.abort(idle)
        rank.meet("aborted")

    return body


@pytest.mark.cuda
def test_an_abort_stalls_behind_a_receive_that_has_no_partner(ranks):
    ranks.end_in("stall", 2, abort_beside_a_receive(False), DOUBLES_STALL_MS=200)
    eventually(lambda: "ncclCommAbort waits for the whole device" in ranks.machine.reports("stall"))


@pytest.mark.cuda
@pytest.mark.real
def test_aborting_the_step_in_flight_first_passes(ranks):
    ranks.run(2, abort_beside_a_receive(True))


@pytest.mark.cuda
@pytest.mark.parametrize("polls_first", [False, True], ids=["control", "twin"])
def test_an_event_recorded_while_in_progress_covers_nothing(ranks, polls_first):
    def body(rank, device):
        comm, buffer = rank.connected(), device.holding(payload(rank.number))
        device.begin_exchange(comm, [("recv" if rank.number else "send", rank.next, buffer, SIZE)])
        if polls_first:
            device.settle(comm)
        event = device.record(device.main)
        eventually(lambda: device.has_fired(event))
        if rank.number:
            assert (device.read(buffer, SIZE) == payload(0)) == polls_first

    ranks.run(2, body)


@pytest.mark.parametrize("waits", [False, True], ids=["control", "twin"])
def test_a_copy_that_ignores_the_callers_stream_reads_too_early(ranks, waits):
    def body(_, device):
        source, target = device.alloc(SIZE), device.alloc(SIZE)
        callers = doubles.Stream(f"{device.kind}:0")
        callers.hold()
        callers.write(source, payload(1))
        if waits:
            device.wait_for(device.main, device.record(callers.handle))
        device.copy(target, source, SIZE, device.main)
        if waits:
            callers.release()
        device.sync()
        assert device.read(target, SIZE) == (payload(1) if waits else poison())

    ranks.run(1, body)


@pytest.mark.parametrize("sender_aborts", [True, False], ids=["control", "twin"])
def test_a_receive_completes_with_wrong_bytes_unless_its_sender_confirms(ranks, sender_aborts):
    def body(rank, device):
        comm, buffer = rank.connected(), device.holding(payload(rank.number))
        if rank.number == 0:
            if sender_aborts:
                doubles.fault("ncclSend|HcclSend=stall:1000")
            sent = doubles.counter("sent_bytes")
            device.send(comm, 1, buffer, SIZE)
            eventually(lambda: doubles.counter("sent_bytes") >= sent + 1000)
            if sender_aborts:
                device.abort(comm)
            else:
                device.sync()
            rank.put("confirmed", not sender_aborts)
        else:
            device.recv(comm, 0, buffer, SIZE)
            device.sync()
            assert device.state(comm) == 0
            stale = payload(0)[:1000] + poison(SIZE - 1000)
            assert device.read(buffer, SIZE) == (payload(0) if rank.get("confirmed") else stale)

    ranks.run(2, body)


@pytest.mark.cuda
@pytest.mark.real
@pytest.mark.parametrize("adds_offset", [False, True], ids=["control", "twin"])
def test_an_ipc_handle_opens_at_the_base_of_its_allocation(ranks, adds_offset):
    def body(rank, device):
        if rank.number == 0:
            rank.put("handle", device.export(device.holding(payload(1) + payload(2)) + SIZE))
        else:
            address = device.open(rank.get("handle")) + SIZE * adds_offset
            assert device.read(address, SIZE) == payload(2 if adds_offset else 1)
        rank.meet("read")

    ranks.run(2, body)
