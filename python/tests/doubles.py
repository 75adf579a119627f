"""Runs Python tests on the simulated devices. See docs/doubles.md.

A test makes a `Machine` and starts its processes with `env=machine.env()`. Everything else is for
those processes, and wraps the functions of doubles/doubles.h.
"""

import ctypes
import functools
import os
import subprocess
import tempfile
from ctypes import c_char_p, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

POISON = 0xDB
_HERE = Path(__file__).resolve().parent


@functools.cache
def folder():
    """Where the doubles are. The first call brings them up to date."""
    command = ["make", "-s", "doubles-folder"]
    env = {name: value for name, value in os.environ.items() if name != "MAKEFLAGS"}
    return Path(subprocess.check_output(command, cwd=_HERE.parents[1], env=env, text=True).strip())


class Machine:
    """The settings and the log of one test's processes. Leaving its `with` block asserts that
    nothing was reported. A process must not exit with a communicator alive or a group open."""

    def __init__(self, *, old=False, allow_leaks=False, **variables):
        self._libraries = folder() / "old" if old else folder()
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.variables = {"DOUBLES_LEAKS": "" if allow_leaks else "comms,groups", **variables}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.assert_clean()
        finally:
            self.close()

    def close(self):
        self._log.close()

    def env(self, **variables):
        """This process's environment, with what puts a process on the machine."""
        env = {k: v for k, v in os.environ.items() if not k.endswith("_VISIBLE_DEVICES")}
        for name, first in [("LD_LIBRARY_PATH", self._libraries), ("PYTHONPATH", _HERE)]:
            env[name] = os.pathsep.join(filter(None, [str(first), env.get(name)]))
        settings = {"DOUBLES_LOG": self._log.name, **self.variables, **variables}
        return env | {name: str(value) for name, value in settings.items()}

    def reports(self, kind):
        return reports(kind, self._log.name)

    def assert_clean(self):
        found = self.reports("violation") + self.reports("deadlock")
        assert not found, found

    def total(self, counter):
        """The sum of a counter over the processes that have exited."""
        pairs = (pair.split("=") for line in self.reports("counters") for pair in line.split())
        return sum(int(value) for name, value in pairs if name == counter)


def reports(kind, log=None):
    """What has been reported of a kind: `violation`, `deadlock` or `stall`."""
    lines = Path(log or os.environ["DOUBLES_LOG"]).read_text().splitlines()
    return [line.split(" ", 2)[2] for line in lines if line.startswith(kind + " ")]


@functools.cache
def _hook(name):
    result, *arguments = {
        "alloc": (c_void_p, c_char_p, c_size_t, c_int),
        "free": (None, c_void_p),
        "write": (None, c_void_p, c_char_p, c_size_t),
        "read": (None, c_void_p, c_void_p, c_size_t),
        "stream": (c_void_p, c_char_p),
        "default_stream": (c_void_p, c_char_p),
        "stream_write": (None, c_void_p, c_void_p, c_char_p, c_size_t),
        "stream_delay": (None, c_void_p, c_uint64),
        "stream_hold": (None, c_void_p),
        "stream_release": (None, c_void_p),
        "stream_synchronize": (None, c_void_p),
        "counter": (c_uint64, c_char_p),
        "fault": (None, c_char_p),
    }[name]
    return ctypes.CFUNCTYPE(result, *arguments)((f"doubles_{name}", ctypes.CDLL("libdoubles.so")))


def write(address, data):
    """Writes bytes, or an array's bytes, to any device memory at once."""
    data = memoryview(data).tobytes()
    _hook("write")(address, data, len(data))


def read(address, length):
    """Reads any device memory at once."""
    data = ctypes.create_string_buffer(length)
    _hook("read")(data, address, length)
    return data.raw


def counter(name):
    return _hook("counter")(name.encode())


def fault(text):
    _hook("fault")(text.encode())


class Memory:
    """Device memory of the test's own. It lasts until `free`."""

    def __init__(self, device, length, *, exportable=True):
        self.address = _hook("alloc")(device.encode(), length, exportable)
        self.device = device
        self._length = length

    def __len__(self):
        return self._length

    def write(self, offset, data):
        write(self.address + offset, data)

    def read(self):
        return read(self.address, self._length)

    def free(self):
        _hook("free")(self.address)


class Stream:
    """A stream of the test's own, on which it queues stand-ins for kernels."""

    def __init__(self, device, *, default=False):
        self.handle = _hook("default_stream" if default else "stream")(device.encode())

    def write(self, address, data):
        data = memoryview(data).tobytes()
        _hook("stream_write")(self.handle, address, data, len(data))

    def delay(self, seconds):
        _hook("stream_delay")(self.handle, round(seconds * 1000))

    def hold(self):
        _hook("stream_hold")(self.handle)

    def release(self):
        _hook("stream_release")(self.handle)

    def synchronize(self):
        _hook("stream_synchronize")(self.handle)
