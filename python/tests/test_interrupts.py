"""Ctrl-C at every step of the code that takes tags from the library, or has just started an op."""

import contextlib
import itertools
import sys
import threading
from array import array

import numpy as np
import pytest

from samples import collected
from tensorwire import _process, _wrap
from tensorwire._abi import TW_FOREVER, lib

PATIENCE = 20.0


def is_interrupted(call, step, traces):
    """Raises KeyboardInterrupt at that instruction of the code that `traces` chooses."""
    steps = itertools.count()

    def trace(frame, event, _):
        if not traces(frame):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(steps) == step:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@contextlib.contextmanager
def busy_package_thread():
    """So that this thread takes the tags."""

    def stall():
        stalled.set()
        resume.wait(PATIENCE)

    stalled, resume = threading.Event(), threading.Event()
    lib.tw_queue_push(_process.queue(), _process.call_later(stall))
    assert stalled.wait(PATIENCE)
    try:
        yield
    finally:
        resume.set()


def test_no_release_or_wake_up_is_lost():
    for step in itertools.count():
        with busy_package_thread():
            owners, tags, woken = (
                [np.zeros(1), np.zeros(1)],
                _process.new_tags(2),
                threading.Event(),
            )
            events = [woken, *map(collected, owners)]
            _process.hold(tags, owners)
            del owners
            for tag in (tags[0], _process.call_later(woken.set), tags[1]):
                lib.tw_queue_push(_process.queue(), tag)
            interrupted = is_interrupted(
                _process._process.drain, step, lambda frame: frame.f_globals is vars(_process)
            )
            assert interrupted or all(event.is_set() for event in events)
        assert all(event.wait(PATIENCE) for event in events), f"step {step}"
        if not interrupted:
            break
    assert step > 50


def test_a_queue_keeps_the_ops_that_an_interrupted_poll_had_taken(reader):
    queue = reader.queue()
    for step in itertools.count():
        ops = [reader.exists_async(["a"], queue=queue) for _ in range(2)]
        assert all(op.wait(PATIENCE) for op in ops)
        reader.stats()  # The turn that ended them has queued them too.
        assert is_interrupted(queue.poll, step, lambda frame: frame.f_code.co_name != "__del__")
        if not queue._ops:
            break  # The result was ready, and only its return was left.
        assert queue.poll() == ops, f"step {step}"
    assert step > 50


def test_a_signal_during_the_wait_of_a_queue_loses_no_op(script):
    script("""
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        peer = tw.connect(address)
        queue = peer.queue()
        op = peer.get_async(["absent"], wait=0.06, queue=queue)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            polled = queue.poll(None)
            signal.pause()
        except KeyboardInterrupt:
            assert globals().get("polled") or queue.poll(20) == [op]
    """).finish()


def test_an_op_ends_if_ctrl_c_comes_while_its_views_are_freed(owner, reader, monkeypatch):
    free = _wrap.Wrapped.__exit__

    def interrupted(*arguments):
        free(*arguments)
        raise KeyboardInterrupt

    joining = owner.group_async("pair", rank=0, size=2)
    with reader.group("pair", rank=1, size=2) as group, joining.result():
        monkeypatch.setattr(_wrap.Wrapped, "__exit__", interrupted)
        # An `array` is none of the classes that the library reads by itself.
        out = array("i", [0])
        for call in (lambda: reader.fetch({"a": out}, wait=None), lambda: group.recv(out, 0)):
            with pytest.raises(KeyboardInterrupt) as caught:
                call()
            assert caught.traceback
            assert reader.ops() == []


@pytest.mark.parametrize("kind", [np.ndarray, np.recarray])
def test_a_fetch_that_is_interrupted_anywhere_has_ended_and_holds_nothing(owner, reader, kind):
    def fetch():
        batch = [("w", np.frombuffer(out, "uint8").view(kind)), ("never", np.zeros(1))]
        reader.fetch(batch, wait=0, version=np.int8(0), partial=True)

    def traces(frame):
        return frame.f_globals["__name__"].startswith("tensorwire.")

    owner.publish({"w": b"abc"})
    for step in itertools.count():
        out = bytearray(3)
        interrupted = is_interrupted(fetch, step, traces)
        assert reader.stats().ops == 0, f"step {step}"
        out += b"d"
        if not interrupted:
            break
    assert step > 50
    assert out == b"abcd"


def test_memory_is_released_by_whichever_thread_takes_its_tag(owner):
    data = np.zeros(1)
    freed = collected(data)
    with busy_package_thread():
        sent = owner.send({"kv": data}, ttl=0.05)
        del data
        # Unlike the op's own methods, this drops nothing.
        lib.tw_op_wait(sent._id, TW_FOREVER)
        _process._process.drain()
        assert freed.is_set()
