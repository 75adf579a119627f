"""Ctrl-C at every step of the code that takes tags from the library, or has just started an op."""

import itertools
import sys
import threading

import numpy as np
import pytest

from samples import collected
from tensorwire import _process, _wrap
from tensorwire._abi import lib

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


def test_no_release_or_wake_up_is_lost():
    def stall():
        stalled.set()
        resume.wait(PATIENCE)

    for step in itertools.count():
        # The package's thread is kept busy, so that this one takes the tags.
        stalled, resume, woken = threading.Event(), threading.Event(), threading.Event()
        lib.tw_queue_push(_process.queue(), _process.call_later(stall))
        assert stalled.wait(PATIENCE)
        owners, tags = [np.zeros(1), np.zeros(1)], _process.new_tags(2)
        events = [woken, *map(collected, owners)]
        _process.hold(tags, owners)
        del owners
        for tag in (tags[0], _process.call_later(woken.set), tags[1]):
            lib.tw_queue_push(_process.queue(), tag)
        interrupted = is_interrupted(
            _process._process.drain, step, lambda frame: frame.f_globals is vars(_process)
        )
        assert interrupted or all(event.is_set() for event in events)
        resume.set()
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


def test_an_op_ends_if_ctrl_c_comes_while_its_views_are_freed(reader, monkeypatch):
    free = _wrap.Wrapped.__exit__

    def interrupted(*arguments):
        free(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(_wrap.Wrapped, "__exit__", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        reader.fetch({"a": np.zeros(1), "b": np.zeros(1)}, wait=None)
    assert caught.traceback
    assert reader.stats().ops == 0
