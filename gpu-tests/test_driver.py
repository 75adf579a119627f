"""What the vendors' documents leave open. Each test asserts what tensorwire relies on, and prints
the rest, so that a difference from the doubles can be mended in them."""

import ctypes
import mmap
import os
import signal
import time

from forked_ranks import SIZE, payload
from vendors import eventually

# Far above NCCL's 4 MiB of buffers.
LARGE = 64 << 20
DMA_BUF_SUPPORTED = 124


def test_which_calls_wait_for_the_whole_device(ranks):
    def body(_, gpu):
        pages = mmap.mmap(-1, 1 << 20)
        host, held = ctypes.addressof(ctypes.c_char.from_buffer(pages)), {}
        calls = {
            "cuMemAlloc": lambda: held.update(device=gpu.alloc(LARGE)),
            "cuMemFree": lambda: gpu.free(held["device"]),
            "cuMemHostAlloc": lambda: held.update(pinned=gpu.pinned(LARGE)),
            "cuMemFreeHost": lambda: gpu.call("cuMemFreeHost", held["pinned"]),
            "cuMemHostRegister": lambda: gpu.call("cuMemHostRegister_v2", host, len(pages), 1),
            "cuMemHostUnregister": lambda: gpu.call("cuMemHostUnregister", host),
        }
        for name, call in calls.items():
            kernel, start = gpu.record(gpu.long_kernel(0.3)), time.monotonic()
            call()
            verb = "waited for" if gpu.has_fired(kernel) else "ran beside"
            print(f"{name} {verb} a kernel of 0.3 s, in {time.monotonic() - start:.3f} s")
            gpu.call("cuCtxSynchronize")

        # tensorwire makes these calls beside other work.
        address, pinned = gpu.alloc(SIZE), gpu.pinned(SIZE)
        kernel = gpu.record(gpu.long_kernel(30))
        gpu.attribute(7, address)
        gpu.export(address)
        gpu.copy(pinned, address, SIZE, stream := gpu.stream())
        copied = gpu.record(stream)
        eventually(lambda: gpu.has_fired(copied))
        gpu.destroy_stream(stream)
        assert not gpu.has_fired(kernel)
        # An orderly exit would wait for the kernel.
        print(end="", flush=True)
        os._exit(0)

    ranks.run(1, body)


def test_a_mapping_outlives_its_killed_exporter_without_a_hang(ranks):
    def importer(rank, gpu):
        pid, handle = rank.get("handle")
        address, pinned = gpu.open(handle), gpu.pinned(SIZE)
        assert gpu.read(address, SIZE) == payload(1)
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: not os.path.exists(f"/proc/{pid}/fd/0"))
        codes = [
            gpu.status("cuMemcpyAsync", pinned, address, SIZE, gpu.main),
            gpu.status("cuStreamSynchronize", gpu.main),
        ]
        intact = not any(codes) and ctypes.string_at(pinned, SIZE) == payload(1)
        print(f"a copy from a killed exporter returns {codes}; bytes intact: {intact}")
        assert gpu.status("cuIpcCloseMemHandle", address) == 0, "the reader's context is lost"

    def exporter(rank, gpu):
        rank.put("handle", (os.getpid(), gpu.export(gpu.holding(payload(1)))))
        signal.pause()

    ranks.run_each(importer, exporter, codes={1: -signal.SIGKILL})


def test_two_large_sends_block_each_other_until_they_are_aborted(ranks):
    def body(rank, gpu):
        comm, buffer = rank.connected(), gpu.alloc(LARGE)
        gpu.send(comm, rank.next, buffer, LARGE)
        sent = gpu.record(gpu.main)
        rank.meet("sending")
        time.sleep(1)
        assert not gpu.has_fired(sent)
        rank.meet("stuck")
        gpu.abort(comm)
        eventually(lambda: gpu.has_fired(sent))

    ranks.run(2, body, DOUBLES_DEADLOCK_MS=600_000)


def test_a_receive_whose_sender_aborted_can_be_given_up(ranks):
    def receiver(rank, gpu):
        comm, buffer = rank.connected(), gpu.alloc(LARGE)
        rank.get("aborted")
        gpu.begin_exchange(comm, [("recv", 1, buffer, LARGE)])
        eventually(lambda: gpu.state(comm) != 7)
        received = gpu.record(gpu.main)
        time.sleep(1)
        print(
            f"after its sender's abort: complete {gpu.has_fired(received)}, state {gpu.state(comm)}"
        )
        gpu.abort(comm)
        eventually(lambda: gpu.has_fired(received))

    def sender(rank, gpu):
        comm = rank.connected()
        gpu.send(comm, 0, gpu.alloc(LARGE), LARGE)
        gpu.abort(comm)
        rank.put("aborted")

    ranks.run_each(receiver, sender)


def test_a_dma_buf_is_exported_where_the_device_says_so(ranks):
    def body(_, gpu):
        supported, fd = gpu.make("cuDeviceGetAttribute", DMA_BUF_SUPPORTED, 0), ctypes.c_int(-1)
        address = gpu.alloc(LARGE)
        code = gpu.status("cuMemGetHandleForAddressRange", ctypes.byref(fd), address, LARGE, 1, 0)
        print(f"dma-buf: supported {supported}, export returns {code}")
        assert (code == 0) == bool(supported)
        if supported:
            os.close(fd.value)

    ranks.run(1, body, DOUBLES_GPUDIRECT=1)
