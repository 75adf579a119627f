"""Every misuse is reported with its rule, and aborts the process."""

import ctypes
import os
import signal
import struct
import threading

import pytest
from forked_ranks import SIZE
from vendors import eventually, words

import doubles


def in_thread(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread


def no_context(rank, device):
    in_thread(lambda: device.alloc(1)).join()


def wrong_context(rank, device):
    rank.open(1).record(device.main)


def range_past_an_allocation(rank, device):
    first, second = device.alloc(512), device.alloc(512)
    assert second == first + 512
    device.copy(device.alloc(1024), first, 1024, device.main)


def use_after_free(rank, device):
    source, target = device.alloc(8), device.alloc(8)
    device.free(source)
    device.copy(target, source, 8, device.main)


def free_of_an_inner_pointer(rank, device):
    device.free(device.alloc(8) + 1)


def use_after_destroy(rank, device):
    device.destroy_stream(device.main)
    device.record(device.main)


def pageable_memory(rank, device):
    pageable = ctypes.create_string_buffer(8)
    device.copy(device.alloc(8), ctypes.addressof(pageable), 8, device.main, "h2d")


def wrong_magic(rank, device):
    rank.join(magic=1)


def host_buffer(rank, device):
    comm = rank.join()
    device.reduce("AllReduce", comm, device.pinned(4), device.alloc(4), 1, "int32", "sum")


def id_used_twice(rank, device):
    unique = device.new_id()
    for _ in range(2):
        device.init(unique, 0, 1)


def communicator_used_after_destroy(rank, device):
    device.destroy(comm := rank.join())
    device.state(comm)


def count_mismatch(rank, device):
    verb = device.recv if rank.number else device.send
    verb(rank.join(), rank.next, device.alloc(9), 8 + rank.number)
    device.sync()


def type_mismatch(rank, device):
    buffer, dtype = device.alloc(4), ["int32", "float32"][rank.number]
    device.reduce("AllReduce", rank.join(), buffer, buffer, 1, dtype, "sum")
    device.sync()


def concurrent_issue(rank, device):
    def init():
        device.bind()
        device.init(device.new_id(), 0, 2, **({"blocking": 1} if device.kind == "cuda" else {}))

    for thread in [in_thread(init), in_thread(init)]:
        thread.join()


def destroy_with_work_in_flight(rank, device):
    comm = rank.connected()
    if rank.number == 0:
        device.recv(comm, 1, device.alloc(1), 1)
        device.destroy(comm)


def misspelt_fault(rank, device):
    doubles.fault("ncclSend|HcclSent=1")


def misspelt_counter(rank, device):
    assert doubles.counter("HcclSend") == 0
    doubles.counter("HcclSent")


def call_during_in_progress(rank, device):
    device.send(device.begin_init(device.new_id(), 0, 1), 0, device.alloc(1), 1)


def open_group(rank, device):
    device.call("ncclGroupStart")
    device.record(device.main)


def zero_for_unset(rank, device):
    rank.join(unset=0)


def lone_send_to_self(rank, device):
    device.send(rank.join(), 0, device.alloc(1), 1)


def empty_transfer(rank, device):
    device.send(rank.join(), 0, device.alloc(1), 0)


def registered_buffer(rank, device):
    device.call("ncclCommRegister", rank.join(), device.alloc(1), 1, None)


def abort_during_a_call(rank, device):
    comm, buffer = rank.join(blocking=1), device.alloc(1)
    if rank.number == 0:
        in_thread(lambda: (device.bind(), device.send(comm, 1, buffer, 1)))
        eventually(lambda: doubles.counter("ncclGroupEnd"))
        device.abort(comm)


def batch_on_the_legacy_stream(rank, device):
    lists = [words(device.alloc(1)), words(device.alloc(1)), words(1)]
    device.call("cuMemcpyBatchAsync_v2", *lists, 1, words(1, 0, 0), words(0), 1, 0)


def early_free(rank, device):
    held, source = doubles.Stream("npu:0"), device.alloc(SIZE)
    held.hold()
    device.copy(device.alloc(SIZE), source, SIZE, held.handle)
    device.free(source)
    assert device.alloc(SIZE) == source
    held.release()
    held.synchronize()


def wrong_copy_kind(rank, device):
    device.copy(device.alloc(1), device.alloc(1), 1, device.main, "h2d")


def two_batch_items_for_one_peer(rank, device):
    device.exchange(rank.join(), [("send", rank.next, device.alloc(1), 1)] * 2)


def batch_between_devices(rank, device):
    lists = [words(device.alloc(1)), words(1), words(device.alloc(1)), words(1)]
    attribute, failed = struct.pack("4I16x", 0, 1, 0, 1), ctypes.create_string_buffer(8)
    device.call("aclrtMemcpyBatchAsync", *lists, 1, attribute, words(0), 1, failed, device.main)


def finalize(rank, device):
    device.call("aclFinalize")


def check(ranks, misuse, size, rules, text):
    report = ranks.end_in("violation", size, misuse)
    assert report.split(":")[0] in rules.split(), report
    assert text in report


@pytest.mark.parametrize(
    ("misuse", "size", "rules", "text"),
    [
        (no_context, 1, "G1", "no current context"),
        (wrong_context, 1, "G1", "but the context of"),
        (range_past_an_allocation, 1, "range", "its allocation has 512"),
        (use_after_free, 1, "range", "not allocated"),
        (free_of_an_inner_pointer, 1, "handle", "not the start"),
        (use_after_destroy, 1, "handle", "no live stream"),
        (pageable_memory, 1, "G5", "pageable"),
        (wrong_magic, 1, "N2 H1", "magic"),
        (host_buffer, 1, "range", "not device memory"),
        (id_used_twice, 1, "N1 H2", "used before"),
        (communicator_used_after_destroy, 1, "handle", "no live communicator"),
        (count_mismatch, 2, "N4 H4", "expects 9"),
        (type_mismatch, 2, "N4 H4", "type"),
        (concurrent_issue, 1, "G1", "another thread"),
        (destroy_with_work_in_flight, 2, "N8 H7", "aborted"),
        (misspelt_fault, 1, "setting", "HcclSent"),
        (misspelt_counter, 1, "setting", "HcclSent"),
    ],
)
def test_a_misuse_of_either_vendor_is_a_violation(ranks, misuse, size, rules, text):
    check(ranks, misuse, size, rules, text)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("misuse", "size", "rule", "text"),
    [
        (call_during_in_progress, 1, "N3", "InProgress"),
        (open_group, 1, "N6", "group open"),
        (zero_for_unset, 1, "N2", "INT_MIN"),
        (lone_send_to_self, 1, "N6", "same group"),
        (empty_transfer, 1, "N4", "empty"),
        (registered_buffer, 1, "N11", "abort"),
        (abort_during_a_call, 2, "N9", "another thread"),
        (batch_on_the_legacy_stream, 1, "G6", "legacy"),
    ],
)
def test_a_misuse_of_cuda_is_a_violation(ranks, misuse, size, rule, text):
    check(ranks, misuse, size, rule, text)


@pytest.mark.ascend
@pytest.mark.parametrize(
    ("misuse", "size", "rule", "text"),
    [
        (early_free, 1, "G4", "freed while"),
        (wrong_copy_kind, 1, "range", "kind"),
        (two_batch_items_for_one_peer, 2, "H5", "two items"),
        (batch_between_devices, 1, "G6", "host and device"),
        (finalize, 1, "G1", "whole process"),
    ],
)
def test_a_misuse_of_ascend_is_a_violation(ranks, misuse, size, rule, text):
    check(ranks, misuse, size, rule, text)


def test_a_forked_child_cannot_use_the_runtime_and_its_parent_goes_on(ranks):
    def body(_, device):
        if (pid := os.fork()) == 0:
            device.alloc(1)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGABRT
        device.alloc(1)

    assert ranks.end_in("violation", 1, body).startswith("G7")


@pytest.mark.parametrize(("leaks", "text"), [("streams", "streams is 2"), ("all", "comms is 1")])
def test_a_leak_at_exit_is_a_violation(ranks, leaks, text):
    report = ranks.end_in("violation", 1, lambda rank, _: rank.join(), DOUBLES_LEAKS=leaks)
    assert report == f"leak: exit: {text}"


def test_releasing_the_context_leaves_no_leak(ranks):
    def body(rank, device):
        device.destroy(rank.join())
        device.alloc(1)
        release = "cuDevicePrimaryCtxRelease_v2" if device.kind == "cuda" else "aclrtResetDevice"
        device.call(release, 0)

    ranks.run(1, body, DOUBLES_LEAKS="all")


def test_the_host_cannot_touch_device_memory(ranks):
    ranks.start(1, lambda _, device: ctypes.string_at(device.alloc(1), 1))
    ranks.finish({0: -signal.SIGSEGV})
