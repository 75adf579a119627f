"""Memory, streams, copies and IPC of the CUDA and ACL doubles."""

import ctypes
import mmap
import os
import signal
import struct
import threading
import time

import pytest
from forked_ranks import SIZE, payload, poison
from vendors import VendorError, eventually, words

import doubles

BUFFER_ID, IPC_CAPABLE = 7, 10


def failure(function, *arguments):
    with pytest.raises(VendorError) as caught:
        function(*arguments)
    return caught.value.code


def held_stream(device, **options):
    stream = doubles.Stream(f"{device.kind}:0", **options)
    stream.hold()
    return stream


def test_memory_is_poisoned_and_its_address_is_reused(ranks):
    def body(_, device):
        address = device.holding(payload(1))
        assert doubles.read(address, SIZE) == payload(1)
        device.free(address)
        assert device.alloc(SIZE) == address
        assert device.read(address, SIZE) == poison()
        assert (doubles.counter("h2d_bytes"), doubles.counter("d2h_bytes")) == (SIZE, SIZE)

    ranks.run(1, body)


@pytest.mark.real
def test_an_allocation_too_large_and_a_device_not_there_are_errors(ranks):
    def body(rank, device):
        assert failure(device.alloc, 2**40) == {"cuda": 2, "npu": 207001}[device.kind]
        assert failure(rank.open, 63) == {"cuda": 101, "npu": 107001}[device.kind]

    ranks.run(1, body)


def test_a_process_sees_eight_devices_by_default(ranks):
    def body(rank, _):
        rank.open(7)
        failure(rank.open, 8)

    ranks.run(1, body)


@pytest.mark.cuda
def test_ordinals_follow_the_visible_devices_and_uuids_do_not(ranks):
    def body(rank, device):
        uuid = ctypes.create_string_buffer(16)
        device.call("cuDeviceGetUuid_v2", uuid, rank.number)
        assert uuid.raw[-1] == [5, 2][rank.number]
        failure(rank.open, 2)

    ranks.run(2, body, CUDA_VISIBLE_DEVICES="5,2")


def test_a_copy_reads_when_it_runs_and_an_event_covers_only_what_came_before(ranks):
    def body(_, device):
        source, target = device.holding(payload(1)), device.alloc(SIZE)
        stream = doubles.Stream(f"{device.kind}:0")
        before = device.record(stream.handle)
        stream.hold()
        device.copy(target, source, SIZE, stream.handle)
        after = device.record(stream.handle)
        eventually(lambda: device.has_fired(before))
        assert not device.has_fired(after)
        assert doubles.read(target, SIZE) == poison()
        doubles.write(source, payload(2))
        stream.release()
        eventually(lambda: device.has_fired(after))
        assert doubles.read(target, SIZE) == payload(2)

    ranks.run(1, body)


@pytest.mark.cuda
def test_the_legacy_stream_holds_up_blocking_streams_only(ranks):
    def body(_, device):
        legacy = held_stream(device, default=True)
        blocked = [device.record(stream) for stream in (0, 1, 2, device.stream(flags=0))]
        free = device.record(device.main)
        eventually(lambda: device.has_fired(free))
        assert not any(map(device.has_fired, blocked))
        legacy.release()
        eventually(lambda: all(map(device.has_fired, blocked)))

    ranks.run(1, body)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["cuMemAlloc_v2", "cuMemFree_v2", "cuMemHostAlloc"])
def test_cuda_allocates_and_frees_only_once_the_whole_device_is_done(ranks, name):
    def body(_, device):
        address = device.alloc(1)
        calls = {
            "cuMemAlloc_v2": lambda: device.alloc(1),
            "cuMemFree_v2": lambda: device.free(address),
            "cuMemHostAlloc": lambda: device.pinned(1),
        }
        stream = held_stream(device)
        thread = threading.Thread(target=lambda: (device.bind(), calls[name]()))
        thread.start()
        eventually(lambda: f"{name} waits for the whole device" in doubles.reports("stall"))
        stream.release()
        thread.join()

    ranks.run(1, body, DOUBLES_STALL_MS=20)


@pytest.mark.real
def test_a_2d_copy_and_a_batch_move_their_rows(ranks):
    def body(_, device):
        data, host = payload(1, 64), device.pinned(24)
        source = device.holding(data)
        sources, targets = words(source + 40, source), words(host + 12, host + 18)
        if device.kind == "cuda":
            rows = words(1, 0, 2, 0, source, 0, 16, 0, 0, 1, host, 0, 0, 4, 4, 3)
            device.call("cuMemcpy2DAsync_v2", rows, device.main)
            batch = [targets, sources, words(6, 6), 2, words(1, 0, 0), words(0), 1]
            failed = ctypes.create_string_buffer(8)
            device.call("cuMemcpyBatchAsync", *batch, failed, device.main)
        else:
            device.call("aclrtMemcpy2dAsync", host, 4, source + 1, 16, 4, 3, 2, device.main)
            to_host, failed = struct.pack("4I16x", 0, 0, 0, 1), ctypes.create_string_buffer(8)
            batch = [targets, words(6, 6), sources, words(6, 6), 2, to_host, words(0), 1]
            device.call("aclrtMemcpyBatchAsync", *batch, failed, device.main)
        device.sync()
        expected = data[1:5] + data[17:21] + data[33:37] + data[40:46] + data[:6]
        assert ctypes.string_at(host, 24) == expected

    ranks.run(1, body)


@pytest.mark.cuda
@pytest.mark.real
def test_pointer_attributes_tell_host_from_device_and_one_allocation_from_the_next(ranks):
    def body(_, device):
        address, pageable = device.alloc(SIZE), ctypes.create_string_buffer(1)
        assert [device.attribute(2, at) for at in (device.pinned(1), address + 9)] == [1, 2]
        assert failure(device.attribute, 2, ctypes.addressof(pageable)) == 1
        assert device.attribute(IPC_CAPABLE, address) == 1
        first = device.attribute(BUFFER_ID, address)
        device.free(address)
        assert device.attribute(BUFFER_ID, device.alloc(SIZE)) != first

    ranks.run(1, body)


@pytest.mark.cuda
def test_ipc_maps_the_real_bytes_counts_opens_and_ends_with_the_allocation(ranks):
    def exporter(rank, device):
        unexportable = doubles.Memory("cuda:0", 8, exportable=False).address
        assert device.attribute(IPC_CAPABLE, unexportable) == 0
        failure(device.export, unexportable)
        address = device.alloc(SIZE)
        rank.put("handle", handle := device.export(address))
        failure(device.open, handle)
        rank.meet("opened")
        doubles.write(address, payload(1))
        rank.meet("written")
        rank.meet("read")
        device.free(address)
        rank.meet("freed")
        rank.meet("done")

    def importer(rank, device):
        address = device.open(handle := rank.get("handle"))
        assert device.open(handle) == address
        rank.meet("opened")
        rank.meet("written")
        assert device.read(address, SIZE) == payload(1)
        assert (doubles.counter("ipc_opens"), doubles.counter("ipc_bytes")) == (2, SIZE)
        rank.meet("read")
        rank.meet("freed")
        assert device.read(address, SIZE) == poison()
        for still_open in (1, 0):
            device.call("cuIpcCloseMemHandle", address)
            assert doubles.counter("ipc_mappings") == still_open
        failure(device.open, handle)
        rank.meet("done")

    ranks.run_each(exporter, importer)


@pytest.mark.cuda
def test_a_dma_buf_maps_the_bytes_of_its_range(ranks):
    def body(_, device):
        address, page = device.holding(payload(1)), mmap.PAGESIZE
        fd = device.make("cuMemGetHandleForAddressRange", address + page, page, 1, 0)
        mapped = mmap.mmap(fd, page, offset=os.lseek(fd, 0, os.SEEK_CUR))
        assert mapped[:] == payload(1)[page : 2 * page]
        assert device.status("cuFlushGPUDirectRDMAWrites", 0, 100) == 801

    ranks.run(1, body, DOUBLES_GPUDIRECT=1, DOUBLES_CUDA_ATTRIBUTES="117=0")


def test_faults_strike_by_name_occurrence_and_seed(ranks):
    def body(rank, device):
        def codes(count):
            return [device.status(name, ctypes.create_string_buffer(8), 1, 0) for _ in range(count)]

        name = "cuMemAlloc_v2" if device.kind == "cuda" else "aclrtMalloc"
        assert codes(4) == [0, 999, 0, 0]
        doubles.fault(f"{name}@3+=2")
        assert codes(4) == [0, 0, 2, 2]
        doubles.fault("")
        doubles.fault(f"{name}@50%=2")
        rank.put(rank.number, drawn := codes(40))
        assert set(drawn) == {0, 2}
        assert drawn == rank.get(rank.next)
        assert doubles.counter(name) == 48

    ranks.run(2, body, DOUBLES_FAULTS="cuMemAlloc_v2|aclrtMalloc@2=999", DOUBLES_SEED=7)


def test_a_lost_context_fails_every_later_call(ranks):
    def body(_, device):
        event = device.record(held_stream(device).handle)
        doubles.fault("cuStreamCreate|aclrtCreateStream@1=lost")
        codes = {failure(device.stream), failure(device.alloc, 1), failure(device.has_fired, event)}
        assert codes == {700 if device.kind == "cuda" else 507899}

    ranks.run(1, body)


def test_a_process_can_die_in_the_middle_of_a_copy(ranks):
    faults = "cuMemcpyAsync|aclrtMemcpyAsync=exit:1000"
    ranks.start(1, lambda _, device: device.holding(payload(1)), DOUBLES_FAULTS=faults)
    ranks.finish({0: -signal.SIGKILL})


def test_a_device_that_waits_takes_no_processor_time(ranks):
    def body(rank, device):
        comm = rank.connected()
        if rank.number == 0:
            device.recv(comm, 1, device.alloc(1), 1)
            start = time.process_time()
            time.sleep(0.5)
            assert time.process_time() - start < 0.1
        rank.meet("done")

    ranks.run(2, body)


@pytest.mark.ascend
@pytest.mark.parametrize("whole_device", [False, True])
def test_an_npu_goes_on_after_a_failed_task_and_one_wait_tells(ranks, whole_device):
    def body(_, device):
        source, lost, kept = device.holding(payload(1)), device.alloc(SIZE), device.alloc(SIZE)
        doubles.fault("aclrtMemcpyAsync@1=fail:507899")
        device.copy(lost, source, SIZE, device.main)
        device.copy(kept, source, SIZE, device.main)
        event = device.record(device.main)
        eventually(lambda: device.has_fired(event))
        assert (doubles.read(lost, SIZE), doubles.read(kept, SIZE)) == (poison(), payload(1))
        wait = (lambda: device.call("aclrtSynchronizeDevice")) if whole_device else device.sync
        assert failure(wait) == 507899
        device.sync()

    ranks.run(1, body)
