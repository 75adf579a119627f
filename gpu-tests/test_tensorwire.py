"""tensorwire between processes that share one GPU."""

import contextlib
import os
import signal

import numpy as np
import pytest
from gpus import numbers
from numpy.testing import assert_array_equal

import tensorwire as tw

# Far above the staging chunks and NCCL's buffers.
LARGE = 5 << 20
WAIT = 50.0
IPC_CAPABLE = 10


@contextlib.contextmanager
def connected(rank, *transports, stall_timeout=WAIT):
    """Rank 0 hosts the node. The others stay until it has finished."""
    with contextlib.ExitStack() as stack:
        if rank.number == 0:
            rank.put("address", stack.enter_context(tw.Node(store="256MiB")).address)
        options = {"transports": list(transports) or None, "stall_timeout": stall_timeout}
        with tw.connect(rank.get("address"), device="cuda:0", **options) as peer:
            yield peer
            rank.get("finished") if rank.number else rank.put("finished")


def fetch(peer, key, target):
    return peer.fetch({key: target}, wait=WAIT).transports


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("memory", ["pinned", "pageable"])
def test_host_memory_goes_to_the_device_and_back(ranks, transport, memory):
    def host(gpu, array):
        return gpu.pinned_tensor(array) if memory == "pinned" else array

    def on_host(rank, gpu):
        with connected(rank, transport) as peer:
            peer.publish({"there": host(gpu, numbers(1, LARGE))})
            target = host(gpu, numbers(0, LARGE))
            assert fetch(peer, "back", target) == [transport]
            assert_array_equal(np.asarray(target), numbers(1, LARGE))

    def on_device(rank, gpu):
        with connected(rank, transport) as peer:
            fetch(peer, "there", tensor := gpu.tensor(numbers(0, LARGE)))
            assert_array_equal(gpu.array(tensor), numbers(1, LARGE))
            peer.publish({"back": tensor})

    ranks.run_each(on_host, on_device)


def test_the_store_takes_and_fills_device_memory(ranks):
    def body(rank, gpu):
        with connected(rank) as peer:
            peer.put({"w": gpu.tensor(numbers(1, LARGE))})
            assert_array_equal(peer.get(["w"], device="cpu")["w"].numpy(), numbers(1, LARGE))
            fetch(peer, "w", target := gpu.tensor(numbers(0, LARGE)))
            assert_array_equal(gpu.array(target), numbers(1, LARGE))

    ranks.run(1, body)


@pytest.mark.parametrize("transport", ["shm", "cuda_ipc", "nccl"])
def test_whole_tensors_offset_slices_strides_and_blocks_move(ranks, transport):
    pool, ids = numbers(1, 640, 8192), np.random.default_rng(2).permutation(640)
    theirs, ours = ids[:300].tolist(), ids[300:600].tolist()

    def reader(rank, gpu):
        with connected(rank, transport) as peer:
            for key, expected in [("whole", pool), ("slice", pool[7:9]), ("rows", pool[:, 3:503])]:
                target = gpu.tensor(np.zeros(expected.shape, np.int32))
                assert fetch(peer, key, target) == [transport]
                assert_array_equal(gpu.array(target), expected)
            target = gpu.tensor(expected := numbers(0, *pool.shape))
            assert fetch(peer, "blocks", tw.blocks(target, ours, axis=0)) == [transport]
            expected[ours] = pool[theirs]
            assert_array_equal(gpu.array(target), expected)

    def owner(rank, gpu):
        with connected(rank, transport) as peer:
            tensor = gpu.tensor(pool)
            peer.publish(
                {
                    "whole": tensor,
                    "slice": gpu.window(tensor, (2, 8192), (8192, 1), 7 * 8192),
                    "rows": gpu.window(tensor, (640, 500), (8192, 1), 3),
                    "blocks": tw.blocks(tensor, theirs, axis=0),
                }
            )

    ranks.run_each(reader, owner)


@pytest.mark.parametrize("transport", ["shm", "cuda_ipc", "nccl"])
def test_sources_and_targets_wait_for_the_work_on_their_stream(ranks, transport):
    def reader(rank, gpu):
        with connected(rank, transport) as peer:
            target = gpu.tensor(numbers(0, LARGE))
            rank.meet("connected")
            fetch(peer, "w", target)
            assert_array_equal(gpu.array(target), numbers(1, LARGE))
            with gpu.filling_late(target, numbers(2, LARGE)) as stream:
                peer.fetch({"w": target}, stream=stream)
            gpu.call("cuCtxSynchronize")
            assert_array_equal(gpu.array(target), numbers(1, LARGE))

    def owner(rank, gpu):
        with connected(rank, transport) as peer:
            source = gpu.tensor(numbers(0, LARGE))
            rank.meet("connected")
            with gpu.filling_late(source, numbers(1, LARGE)) as stream:
                peer.publish({"w": source}, stream=stream)

    ranks.run_each(reader, owner)


def test_expandable_segments_move_and_the_receipt_says_how(ranks):
    def reader(rank, gpu):
        with connected(rank) as peer:
            target = gpu.tensor(numbers(0, LARGE))
            assert fetch(peer, "w", target) == ["shm"]
            assert_array_equal(gpu.array(target), numbers(1, LARGE))

    def owner(rank, gpu):
        source = gpu.unexportable(numbers(1, LARGE))
        assert gpu.attribute(IPC_CAPABLE, gpu.address(source)) == 0
        with connected(rank) as peer:
            peer.publish({"w": source})

    ranks.run_each(reader, owner)


def test_memory_that_is_freed_and_allocated_again_is_mapped_afresh(ranks):
    def reader(rank, gpu):
        with connected(rank, "cuda_ipc") as peer:
            target = gpu.tensor(numbers(9, LARGE))
            for turn in range(4):
                assert fetch(peer, f"w{turn}", target) == ["cuda_ipc"]
                assert_array_equal(gpu.array(target), numbers(turn, LARGE))

    def owner(rank, gpu):
        with connected(rank, "cuda_ipc") as peer:
            for turn in range(4):
                source = gpu.tensor(numbers(turn, LARGE))
                peer.send({f"w{turn}": source}).result()
                gpu.release(source)

    ranks.run_each(reader, owner)


@pytest.mark.parametrize("transport", ["cuda_ipc", "nccl"])
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_lost_owner_fails_its_own_keys_only(ranks, transport, fate):
    def reader(rank, gpu):
        with connected(rank, transport, stall_timeout=5.0) as peer:
            target, pid = gpu.tensor(numbers(0, LARGE)), rank.get("pid")
            assert fetch(peer, "first", target) == [transport]
            os.kill(pid, fate)
            with pytest.raises((tw.PeerLost, tw.NotFound)):
                peer.fetch({"second": target}, wait=0.0)
            assert fetch(peer, "other", target) == [transport]
            assert_array_equal(gpu.array(target), numbers(2, LARGE))
            if fate == signal.SIGSTOP:
                os.kill(pid, signal.SIGKILL)

    def lost(rank, gpu):
        with connected(rank, transport) as peer:
            peer.publish(dict.fromkeys(["first", "second"], gpu.tensor(numbers(1, LARGE))))
            rank.put("pid", os.getpid())

    def other(rank, gpu):
        with connected(rank, transport) as peer:
            peer.publish({"other": gpu.tensor(numbers(2, LARGE))})

    ranks.run_each(reader, lost, other, codes={1: -signal.SIGKILL})


def test_nccl_between_two_ranks_of_one_gpu_and_host_is_refused(ranks):
    def body(rank, gpu):
        del os.environ["NCCL_HOSTID"]
        with connected(rank, "nccl") as peer:
            tensor = gpu.tensor(numbers(rank.number, LARGE))
            if rank.number:
                peer.publish({"w": tensor})
            else:
                with pytest.raises(tw.Unsupported):
                    fetch(peer, "w", tensor)

    ranks.run(2, body)


def test_a_group_reduces_and_exchanges_over_nccl(ranks):
    def body(rank, gpu):
        inputs = [numbers(number, 2, 1 << 20) for number in range(2)]
        with connected(rank) as peer, peer.group("g", rank=rank.number, size=2, wait=WAIT) as group:
            source, target = gpu.tensor(inputs[rank.number]), gpu.tensor(numbers(9, 2, 1 << 20))
            assert "nccl" in group.all_to_all(target, source).transports
            assert_array_equal(gpu.array(target), [rows[rank.number] for rows in inputs])
            assert "nccl" in group.all_reduce(source).transports
            assert_array_equal(gpu.array(source), inputs[0] + inputs[1])
            rank.meet("reduced")

    ranks.run(2, body)


def test_bad_pointers_devices_and_sizes_are_typed_errors(ranks):
    def body(_, gpu):
        host, tensor = numbers(0, 8), gpu.tensor(numbers(0, 8))
        with pytest.raises(ValueError, match="host"):
            tw.from_pointer(host.ctypes.data, (8,), "int32", "cuda:0")
        assert tw.device_of(gpu.address(tensor)) == "cuda:0"
        with pytest.raises(ValueError, match="not host memory"):
            tw.from_pointer(gpu.address(tensor), (8,), "int32", "cpu")
        with pytest.raises(tw.OutOfMemory):
            tw.empty(2**40, "uint8", "cuda:0")
        with pytest.raises(tw.Unsupported, match="cuda:63"):
            tw.empty(1, "uint8", "cuda:63")

    ranks.run(1, body)
