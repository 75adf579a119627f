"""Inits, transfers, reductions, aborts and faults of the NCCL and HCCL doubles."""

import os
import signal

import numpy as np
import pytest
from forked_ranks import SIZE, payload, poison
from vendors import AGAIN, IN_PROGRESS, OPERATORS, VendorError, eventually

import doubles


def test_eight_ranks_exchange_with_all_and_every_byte_is_counted(ranks):
    def body(rank, device):
        peers = [peer for peer in range(8) if peer != rank.number]
        sends = [("send", p, device.holding(payload(8 * rank.number + p)), SIZE) for p in peers]
        recvs = [("recv", p, device.alloc(SIZE), SIZE) for p in peers]
        device.exchange(comm := rank.join(), sends + recvs)
        device.sync()
        for _, peer, address, _ in recvs:
            assert device.read(address, SIZE) == payload(8 * peer + rank.number)
        device.destroy(comm)
        eventually(lambda: not any("doubles-id" in path for path in open_files()))

    ranks.run(8, body)
    assert ranks.machine.total("sent_bytes") == ranks.machine.total("received_bytes") == 56 * SIZE


def open_files():
    return [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]


@pytest.mark.cuda
@pytest.mark.real
@pytest.mark.parametrize("size", [1, 2])
def test_transfers_to_one_peer_keep_their_order_in_a_group(ranks, size):
    def body(rank, device):
        lengths = [SIZE, 1, 70_000]
        sends = [("send", rank.next, device.holding(payload(n, n)), n) for n in lengths]
        recvs = [("recv", rank.next, device.alloc(n), n) for n in lengths]
        device.exchange(comm := rank.join(), recvs + sends)
        device.sync()
        assert [device.read(at, n) for *_, at, n in recvs] == [payload(n, n) for n in lengths]
        device.destroy(comm)

    ranks.run(size, body)


@pytest.mark.real
def test_reductions_match_numpy_in_place_and_out_of_place(ranks):
    def body(rank, device):
        comm, count = rank.join(), 3 * 20_000
        numbers = np.random.default_rng(0).integers(-3, 4, (3, count))
        for dtype, operator in zip(["int8", "int32", "float16", "float32"], OPERATORS, strict=True):
            inputs = numbers.astype(dtype)
            combine = {"sum": np.add, "product": np.multiply, "max": np.maximum, "min": np.minimum}
            total = combine[operator].reduce(inputs, dtype=dtype)
            buffer, part = device.holding(inputs[rank.number].tobytes()), device.alloc(total.nbytes)
            device.reduce("ReduceScatter", comm, buffer, part, count // 3, dtype, operator)
            device.reduce("AllReduce", comm, buffer, buffer, count, dtype, operator)
            device.sync()
            assert device.read(buffer, total.nbytes) == total.tobytes()
            assert device.read(part, total.nbytes // 3) == np.split(total, 3)[rank.number].tobytes()

    ranks.run(3, body)


def test_a_collective_against_a_transfer_in_another_communicator_deadlocks(ranks):
    def body(rank, device):
        first, second, buffer = rank.connected("a"), rank.connected("b"), device.alloc(4)
        if rank.number == 0:
            device.reduce("AllReduce", first, buffer, buffer, 1, "int32", "sum")
        else:
            device.recv(second, 0, buffer, 4)
        device.sync()

    assert ranks.end_in("deadlock", 2, body).count("waits for") == 2


@pytest.mark.cuda
def test_nccl_says_in_progress_at_init_and_at_every_group_end(ranks):
    def body(rank, device):
        comm, buffer = device.begin_init(device.new_id(), 0, 1), device.alloc(2)
        for _ in range(3):
            assert device.state(comm) == IN_PROGRESS
            device.settle(comm)
            items = [("send", 0, buffer, 1), ("recv", 0, buffer + 1, 1)]
            assert device.begin_exchange(comm, items) == IN_PROGRESS

    ranks.run(1, body)


@pytest.mark.cuda
@pytest.mark.real
def test_an_init_whose_partner_never_comes_can_be_aborted(ranks):
    def body(_, device):
        comm = device.begin_init(device.new_id(), 0, 2)
        assert {device.state(comm) for _ in range(100)} == {IN_PROGRESS}
        device.abort(comm)

    ranks.run(1, body, DOUBLES_LEAKS="comms")


@pytest.mark.ascend
def test_hccl_times_out_on_a_rank_that_never_comes(ranks):
    def body(rank, _):
        if rank.number:
            doubles.fault("HcclCommInitRootInfoConfig=absent")
        with pytest.raises(VendorError, match=r"returned 9$"):
            rank.join()
        rank.meet("failed")

    ranks.run(2, body, DOUBLES_HCCL_TIMEOUT_MS=100, DOUBLES_LEAKS="comms")


@pytest.mark.real
def test_two_ranks_on_one_device_are_refused(ranks):
    def body(rank, _):
        os.environ.pop("NCCL_HOSTID", None)
        rank.device = rank.open(0)
        code = {"cuda": 5, "npu": 1}[rank.device.kind]
        with pytest.raises(VendorError, match=f"returned {code}$"):
            rank.join()
        rank.meet("refused")

    ranks.run(2, body)


@pytest.mark.cuda
@pytest.mark.real
def test_different_host_ids_let_two_ranks_share_a_gpu(ranks):
    def body(rank, _):
        os.environ["NCCL_HOSTID"] = f"host-{rank.number}"
        rank.device = rank.open(0)
        assert rank.device.state(rank.connected()) == 0

    ranks.run(2, body)


@pytest.mark.ascend
def test_an_hccl_communicator_takes_twice_its_buffer(ranks):
    def body(rank, _):
        rank.join("fits", megabytes=20)
        with pytest.raises(VendorError, match=r"returned 24$"):
            rank.join("does not", megabytes=20)

    ranks.run(1, body, DOUBLES_MEMORY_MIB=64)


def start_half_a_transfer(rank, device, fault):
    """Rank 0 sends and meets `fault` after 1000 bytes; rank 1 receives."""
    comm, buffer = rank.connected(), device.holding(payload(rank.number))
    if rank.number == 0:
        doubles.fault(f"ncclSend|HcclSend={fault}:1000")
        device.send(comm, 1, buffer, SIZE)
    else:
        device.recv(comm, 0, buffer, SIZE)
        eventually(lambda: doubles.read(buffer, 1000) == payload(0)[:1000])
    return comm, buffer, device.record(device.main)


def test_a_dead_sender_raises_nothing_and_an_abort_still_writes(ranks):
    def body(rank, device):
        comm, buffer, event = start_half_a_transfer(rank, device, "exit")
        if rank.number == 0:
            device.sync()
        eventually(lambda: doubles.reports("stall"))
        assert (device.state(comm), device.has_fired(event)) == (0, False)
        assert doubles.read(buffer + 1000, 8) == payload(1)[1000:1008]
        if device.kind == "cuda":
            device.abort(comm)
            assert device.has_fired(event)
            assert doubles.read(buffer + 1000, 8) == poison(8)
        else:
            device.call("aclrtStreamAbort", device.main)
            assert device.status("HcclCommDestroy", comm) == AGAIN
            assert doubles.read(buffer + 1000, 8) != poison(8)
            device.call("HcclCommDestroy", comm)
            eventually(lambda: doubles.read(buffer + 1000, 8) == poison(8))
            assert not device.has_fired(event)

    ranks.start(2, body, DOUBLES_STALL_MS=100)
    ranks.finish({0: -signal.SIGKILL})


def test_a_frozen_sender_is_a_stall_and_goes_on_when_continued(ranks):
    def body(rank, device):
        _, buffer, _ = start_half_a_transfer(rank, device, "freeze")
        device.sync()
        assert device.read(buffer, SIZE) == payload(0)

    ranks.start(2, body, DOUBLES_STALL_MS=300)
    ranks.wait_until_stopped(0)
    eventually(lambda: ranks.machine.reports("stall"))
    ranks.signal(0, signal.SIGCONT)
    ranks.finish()


def test_an_async_error_leaves_the_operation_unfinished(ranks):
    def body(rank, device):
        comm, buffer = rank.connected(), device.alloc(1)
        if rank.number == 0:
            doubles.fault("ncclRecv|HcclRecv=async:6")
            stream = doubles.Stream(f"{device.kind}:0")
            stream.hold()
            device.main = stream.handle
            device.recv(comm, 1, buffer, 1)
            event = device.record(device.main)
            stream.release()
            eventually(lambda: device.state(comm) == 6)
            assert not device.has_fired(event)
            device.abort(comm)

    ranks.run(2, body)


@pytest.mark.cuda
def test_an_error_inside_a_group_ends_the_communicator(ranks):
    def body(rank, device):
        comm = rank.join()
        device.call("ncclGroupStart")
        assert device.status("ncclSend", device.alloc(1), 1, 1, 5, comm, device.main) == 4
        assert device.status("ncclGroupEnd") == device.state(comm) == 4
        device.abort(comm)

    ranks.run(1, body, DOUBLES_LEAKS="comms,groups")
