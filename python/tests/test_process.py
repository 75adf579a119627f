"""Living in a Python process: Ctrl-C, exit, threads, fork and logging."""

import logging
import os
import queue
import signal
import threading
import time

import numpy as np
import pytest

import tensorwire as tw
from samples import both_transports

# Defines `interrupted(call)`, which sends itself SIGINT during the call and checks the delay.
INTERRUPTING = """
        import asyncio, os, signal, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def interrupted(call, after=0.05):
            threading.Timer(after, os.kill, [os.getpid(), signal.SIGINT]).start()
            started = time.monotonic()
            try:
                call()
            except KeyboardInterrupt:
                assert time.monotonic() - started < after + 1
            else:
                raise SystemExit("the call returned")
"""


def stop(process):
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)


def test_ctrl_c_ends_every_verb_that_waits_for_a_frozen_node(script):
    server = script("""
        node = tw.Node()
        print(node.address)
        input()
    """)
    address = server.process.stdout.readline().strip()
    client = script(f"""{INTERRUPTING}
        peer = tw.connect({address!r})
        print("connected")
        input()
        interrupted(lambda: tw.connect({address!r}))
        interrupted(lambda: peer.publish(dict(w=b"x")))
        interrupted(lambda: peer.fetch(dict(k=bytearray(1))))
        for verb in (peer.get, peer.skip, peer.delete, peer.exists, peer.stat):
            interrupted(lambda: verb(["k"]))
        interrupted(peer.list)
        interrupted(peer.nodes)
        assert peer.stats().ops == 0
        interrupted(peer.close)
    """)
    client.expect("connected")
    stop(server.process)
    client.tell()
    client.finish()
    server.process.send_signal(signal.SIGCONT)
    server.tell()
    server.finish()


def test_ctrl_c_cancels_result_and_await_but_not_wait(script):
    script(f"""{INTERRUPTING}
        peer = tw.connect(address)
        op = peer.send(dict(kv=b"x"))
        interrupted(op.wait)
        interrupted(lambda: op.wait(keys=["kv"]))
        interrupted(lambda: peer.queue().poll(None))
        assert not op.done()
        interrupted(op.result)
        assert type(op.failures()["kv"]) is tw.Cancelled

        async def main():
            await op
        op = peer.get_async(["never"], wait=None)
        interrupted(lambda: asyncio.run(main()))
        assert op.done()
    """).finish()


def test_an_exception_sent_to_a_thread_ends_its_wait(script):
    script("""
        import ctypes, threading, time
        peer = tw.connect(address)

        def wait(call):
            try:
                call()
            except ZeroDivisionError:
                ended.set()

        send = ctypes.pythonapi.PyThreadState_SetAsyncExc
        for call in (
            lambda: peer.fetch({"never": bytearray(1)}, wait=None),
            lambda: peer.get(["never"], wait=None),
        ):
            ended = threading.Event()
            thread = threading.Thread(target=wait, args=[call], daemon=True)
            thread.start()
            while not peer.stats().ops:
                time.sleep(0.001)
            assert not ended.wait(0.05)
            assert send(ctypes.c_ulong(thread.ident), ctypes.py_object(ZeroDivisionError)) == 1
            assert ended.wait(5)
            assert peer.stats().ops == 0
    """).finish()


def frozen_owner(script, reader_source):
    """Starts both, and stops the owner while the reader waits after printing "ready"."""
    owner = script("""
        peer = tw.connect(address)
        peer.publish({"small": b"x", "big": np.ones(16 << 20, "uint8")})
        print(peer.contact)
        input()
        peer.publish({"late": np.ones(16 << 20, "uint8")}, listed=False)
        input()
    """)
    contact = owner.process.stdout.readline().strip()
    reader = script(f"{INTERRUPTING}\n        contact = {contact!r}{reader_source}")
    reader.expect("ready")
    stop(owner.process)
    reader.tell()
    return owner, reader


# Over shm, a reader needs the owner only to link up, and for what is not offered yet.
@pytest.mark.parametrize(
    ("transport", "is_linked", "key"),
    [("tcp", True, "big"), ("shm", False, "big"), ("tcp", True, "late"), ("shm", True, "late")],
)
def test_an_interrupted_fetch_from_a_frozen_owner_writes_nothing_later(
    script, transport, is_linked, key
):
    source = f"""
        peer = tw.connect(address, transports=[{transport!r}])
        key, source = {key!r}, contact if {key == "late"} else None
        if {is_linked}:
            peer.get(["small"])
        print("ready")
        input()
        out = np.zeros(16 << 20, "uint8")
        interrupted(lambda: peer.fetch({{key: out}}, source=source))
        out[:] = 7
        print("interrupted")
        assert peer.get([key], source=source)[key].numpy().all()
        assert (out == 7).all()
    """
    owner, reader = frozen_owner(script, source)
    reader.expect("interrupted")
    owner.process.send_signal(signal.SIGCONT)
    owner.tell()
    reader.finish()
    owner.finish(told="\n")


def test_a_frozen_owner_does_not_hold_up_a_linked_reader_on_its_machine(script):
    source = """
        peer = tw.connect(address, transports=["shm"])
        peer.get(["small"])
        print("ready")
        input()
        out = np.zeros(16 << 20, "uint8")
        peer.fetch(dict(big=out))
        assert (out == 1).all()
    """
    owner, reader = frozen_owner(script, source)
    reader.finish()
    owner.process.send_signal(signal.SIGCONT)
    owner.finish(told="\n\n")


def test_a_script_may_end_with_everything_open(script):
    child = script("""
        import atexit, threading
        node = tw.Node()
        peer, other = tw.connect(address), tw.connect(node.address)
        tensor = tw.empty(1000, "float32")
        exports = [tensor.numpy(), np.from_dlpack(tensor), tensor.__dlpack__()]
        peer.publish({"w": np.ones(1000), "t": tensor})
        queue = peer.queue()
        ops = [peer.send({"s": b"x"}), peer.fetch_async({"f": np.ones(3)}, wait=None, queue=queue)]
        ops.append(ops)
        threading.Thread(target=other.get_async(["k"], wait=None).wait, daemon=True).start()
        threading.Thread(target=other.queue().poll, args=[None], daemon=True).start()
        print("ending")
    """)
    child.expect("ending")
    started = time.monotonic()
    assert child.finish() == ""
    assert time.monotonic() - started < 2


def test_a_script_may_end_while_daemon_threads_are_inside_verbs(script):
    script("""
        import contextlib, threading
        peer, started = tw.connect(address), threading.Barrier(4)
        peer.publish({"w": b"abc"})

        def repeat(call):
            started.wait()
            while True:
                with contextlib.suppress(tw.Error):
                    call()

        for call in (
            lambda: peer.fetch({"w": bytearray(3)}),
            lambda: peer.fetch([("never", bytearray(3))], wait=0.001),
            lambda: peer.exists(iter(["w"])),
        ):
            threading.Thread(target=repeat, args=[call], daemon=True).start()
        started.wait()
    """).finish()


def test_exit_handlers_can_still_connect(script):
    child = script("""
        import atexit
        atexit.register(lambda: print(tw.connect(address).exists(["w"])))
    """)
    assert child.finish() == "[False]\n"


def test_other_threads_run_while_calls_block(node, owner):
    gaps, ended = [], threading.Event()

    def tick():
        last = time.monotonic()
        while not ended.wait(0.002):
            gaps.append(time.monotonic() - last)
            last += gaps[-1]

    data, out = np.ones((64, 1 << 20), "uint8"), np.zeros((64, 1 << 20), "uint8")
    owner.publish({"w": data})
    ticker = threading.Thread(target=tick)
    ticker.start()
    with tw.connect(node.address, transports=["tcp", "shm"]) as peer:
        peer.fetch({"w": peer.register(list(out))})
        with pytest.raises(tw.NotFound):
            peer.get(["never"], wait=0.5)
    ended.set()
    ticker.join()
    assert out.all()
    # Holding the GIL would allow one tick for each wait of 100 ms.
    assert len(gaps) > 50
    assert sorted(gaps)[-2] < 0.1
    assert max(gaps) < 0.5


def test_a_forked_child_is_refused_connects_afresh_and_leaves_its_parent_alone(script, reader):
    parent = script("""
        import asyncio, os, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        peer = tw.connect(address)
        peer.publish({"parent": np.arange(100_000)})
        view, queue = tw.raw(b"abc"), peer.queue()
        op = peer.get_async(["child"], wait=None)
        if (child := os.fork()) == 0:
            for call in (peer.list, op.result, queue.poll, view.tobytes):
                try:
                    call()
                    raise SystemExit(f"{call} worked")
                except tw.Closed as error:
                    assert "fork" in str(error)
            peer.close()
            del peer, op, view, queue, call

            async def main():
                await tw.connect(address).send({"child": b"hello"})
            asyncio.run(main())
            sys.exit()
        assert op.result()["child"].tobytes() == b"hello"
        assert os.waitpid(child, 0)[1] == 0
        print("child ended")
        input()
    """)
    parent.expect("child ended")
    assert np.array_equal(reader.get(["parent"])["parent"], np.arange(100_000))
    parent.tell()
    parent.finish()


def test_library_logs_reach_logging_at_the_loggers_level(node, caplog):
    records = queue.SimpleQueue()
    handler = logging.Handler()
    handler.emit = records.put
    logging.getLogger("tensorwire").addHandler(handler)
    try:
        with caplog.at_level(logging.INFO, "tensorwire"), tw.connect(node.address) as peer:
            while peer.id not in (record := records.get(timeout=10)).getMessage():
                assert record.levelno >= logging.INFO
    finally:
        logging.getLogger("tensorwire").removeHandler(handler)
    assert (record.name, record.levelno) == ("tensorwire", logging.INFO)
    assert abs(record.created - time.time()) < 60


def test_peers_leave_no_threads_or_descriptors_behind(script):
    script("""
        import os

        def churn(times):
            for _ in range(times):
                with tw.connect(address) as peer:
                    peer.publish({"w": b"abc"})
                    assert peer.get_async(["w"], queue=peer.queue()).result()["w"].nbytes == 3
                    peer.withdraw(["w"])
            return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

        before, after = churn(2), churn(50)
        # A thread that has been joined stays listed for a moment.
        assert after[0] <= before[0] + 2 and after[1] == before[1], (before, after)
    """).finish()


@pytest.mark.slow
def test_a_waiting_process_is_idle(script):
    script("""
        import time
        peer = tw.connect(address)
        op, before = peer.get_async(["never"], wait=None), time.process_time()
        assert not op.wait(5)
        assert time.process_time() - before < 0.02 * 5
    """).finish()


def test_ctrl_c_ends_the_store_reservations_and_joins_on_a_frozen_node(script):
    server = script("""
        node = tw.Node(resources={"license": 2})
        print(node.address)
        input()
    """)
    address = server.process.stdout.readline().strip()
    client = script(f"""{INTERRUPTING}
        peer = tw.connect({address!r})
        slots, held = peer.create(dict(slot=8)), peer.reserve(resources=dict(license=1))
        pending = peer.reserve_async(resources=dict(license=2), wait=None)
        print("connected")
        input()
        interrupted(lambda: tw.Node(join={address!r}))
        interrupted(lambda: peer.put(dict(small=b"x")))
        interrupted(lambda: peer.put(dict(large=bytes(1 << 20))))
        interrupted(lambda: peer.create(dict(other=8)))
        interrupted(slots.commit)
        interrupted(lambda: peer.pin(["k"]))
        interrupted(lambda: peer.exists(["k"], hold=1))
        interrupted(lambda: peer.reserve(resources=dict(license=1)))
        interrupted(pending.why_pending)
        interrupted(held.release)
        interrupted(lambda: peer.group("ranks", rank=0, size=2))
    """)
    client.expect("connected")
    stop(server.process)
    client.tell()
    client.finish()
    server.process.send_signal(signal.SIGCONT)
    server.tell()
    server.finish()


@both_transports
def test_ctrl_c_ends_every_call_of_a_group_whose_other_rank_is_late(script, transport):
    script(f"""{INTERRUPTING}
        peers = [tw.connect(address, transports=[{transport!r}]) for _ in range(2)]
        part, whole = np.ones(1 << 16, "float32"), np.ones(2 << 16, "float32")
        calls = dict(
            send=lambda group: group.send(part, 1),
            recv=lambda group: group.recv(part, 1),
            barrier=lambda group: group.barrier(),
            broadcast=lambda group: group.broadcast(part, 0),
            all_reduce=lambda group: group.all_reduce(part),
            all_gather=lambda group: group.all_gather(whole, part),
            reduce_scatter=lambda group: group.reduce_scatter(part, whole),
            all_to_all=lambda group: group.all_to_all(whole, whole.copy()),
        )
        for name, call in calls.items():
            interrupted(lambda: peers[0].group(name + " alone", rank=0, size=2, wait=None))
            late = peers[1].group_async(name, rank=1, size=2)
            with peers[0].group(name, rank=0, size=2) as group, late.result():
                interrupted(lambda: call(group))
        assert (part == 1).all() and (whole == 1).all()
    """).finish()


def test_a_script_may_end_inside_a_collective_with_slots_pins_and_a_reservation(script, reader):
    child = script("""
        import threading
        peer, other = tw.connect(address), tw.connect(address)
        peer.put({"stored": b"abc"})
        held = peer.pin(["stored"]), peer.create({"slot": 4096}), peer.reserve(resources={"cpu": 1})
        late = other.group_async("pair", rank=1, size=2)
        group = peer.group("pair", rank=0, size=2)
        ops = [group.all_reduce_async(np.ones(1000)), peer.group_async("alone", rank=0, size=2)]
        ops.append(peer.reserve_async(require={"absent": tw.Exists()}, wait=None))
        threading.Thread(target=group.recv_async(np.ones(3), 1).wait, daemon=True).start()
        print("ending")
    """)
    child.expect("ending")
    started = time.monotonic()
    assert child.finish() == ""
    assert time.monotonic() - started < 2
    assert reader.get(["stored"])["stored"].tobytes() == b"abc"
    (node,) = reader.nodes()
    reader.reserve(resources={"cpu": node.resources["cpu"]}).release()


def test_without_shared_memory_tcp_takes_over_with_one_warning_unless_shm_is_required(script, node):
    with tw.connect(node.address) as owner:
        owner.publish({"w": np.arange(100_000)})
        script("""
            import logging, queue, resource
            records, handler = queue.SimpleQueue(), logging.Handler()
            handler.emit = records.put
            logging.getLogger("tensorwire").addHandler(handler)
            logging.getLogger("tensorwire").setLevel(logging.INFO)
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
            try:
                tw.connect(address, transports=["shm"])
                raise SystemExit("it connected")
            except tw.Unsupported as error:
                assert "shm" in str(error) and "ulimit -f" in str(error)

            peer, out = tw.connect(address), np.zeros(100_000, "int64")
            for _ in range(2):
                assert peer.fetch({"w": out}).transports == ["tcp"]
            assert (out == np.arange(100_000)).all()
            # Records come in order, so this one's is the last.
            last, warnings = tw.connect(address, transports=["tcp"]), []
            while last.id not in (record := records.get(timeout=10)).getMessage():
                warnings += [record.getMessage()] * (record.levelno >= logging.WARNING)
            assert len(warnings) == 1 and "ulimit -f" in warnings[0], warnings
        """).finish()
