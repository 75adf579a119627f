"""Forked ranks, each with a device. The test's own process never loads a vendor library."""

import ctypes
import faulthandler
import os
import pickle
import random
import signal
import sys
import traceback

from vendors import eventually

import doubles

# Several windows of the doubles, and not a whole number of them.
SIZE = 300_001
# Set by `make test-gpu`, for the tests that also hold on a real GPU.
ON_HARDWARE = bool(os.environ.get("DOUBLES_ON_HARDWARE"))
_PR_SET_PDEATHSIG = 1


def payload(seed, length=SIZE):
    return random.Random(seed).randbytes(length)


def poison(length=SIZE):
    return bytes([doubles.POISON]) * length


class Rank:
    """What a rank's body gets: its number, its device, and values that all ranks can see."""

    def __init__(self, number, size, folder):
        self.number, self.size, self._folder = number, size, folder
        self.next, self.previous = (number + 1) % size, (number - 1) % size
        self.device = None

    def put(self, key, value=None):
        part = self._folder / f"part-{self.number}"
        part.write_bytes(pickle.dumps(value))
        part.rename(self._folder / str(key))

    def get(self, key):
        eventually((self._folder / str(key)).exists)
        return pickle.loads((self._folder / str(key)).read_bytes())

    def meet(self, name):
        self.put((name, self.number))
        for number in range(self.size):
            self.get((name, number))

    def share_id(self, name, maker=0):
        if self.number == maker:
            self.put(name, self.device.new_id())
        return self.get(name)

    def join(self, name="all", **config):
        """A communicator of all ranks."""
        return self.device.init(self.share_id(name), self.number, self.size, **config)

    def connected(self, name="all"):
        """The same, after a first transfer each way between neighbours."""
        comm, buffer = self.join(name), self.device.alloc(4)
        for offset, (to, of) in enumerate([(self.next, self.previous), (self.previous, self.next)]):
            items = [("send", to, buffer + offset, 1), ("recv", of, buffer + 2 + offset, 1)]
            self.device.exchange(comm, items)
        self.device.sync()
        return comm


class Ranks:
    """Runs one set of ranks. Keyword arguments are environment variables."""

    def __init__(self, vendor, folder, *, one_gpu=ON_HARDWARE):
        self.vendor, self._folder, self._one_gpu = vendor, folder, one_gpu
        self.machine = None if ON_HARDWARE else doubles.Machine(allow_leaks=True)
        self._running, self._codes = {}, {}

    def start(self, size, body, **variables):
        libraries = "" if ON_HARDWARE else doubles.folder()
        for number in range(size):
            if (pid := os.fork()) == 0:
                self._become(Rank(number, size, self._folder), body, libraries, variables)
            self._running[number] = pid

    def _become(self, rank, body, libraries, variables):
        libc, code = ctypes.CDLL(None), 0
        try:
            libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            faulthandler.disable()
            if self.machine:
                env = self.machine.env(**{"DOUBLES_DEADLOCK_MS": 200, **variables})
                os.environ.clear()
                os.environ.update(env)
            if self._one_gpu:
                # NCCL takes two ranks on one GPU if it believes them to be on two hosts.
                os.environ.update(NCCL_HOSTID=f"rank-{rank.number}", NCCL_SOCKET_IFNAME="lo")
                os.environ.update(NCCL_IB_DISABLE="1")
            rank.open = lambda ordinal: self._open(libraries, ordinal)
            rank.device = rank.open(0 if self._one_gpu else rank.number)
            body(rank, rank.device)
        except BaseException:
            traceback.print_exc()
            code = 1
        sys.stdout.flush()
        sys.stderr.flush()
        # Unlike `os._exit`, this runs the doubles' check for leaks.
        libc.exit(code)

    def _open(self, libraries, ordinal):
        device = self.vendor(libraries, ordinal)
        device.prepare(4 * SIZE)
        return device

    def _reap(self):
        for number, pid in list(self._running.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                del self._running[number]
                self._codes[number] = os.waitstatus_to_exitcode(status)
        assert 1 not in self._codes.values(), "a rank raised an exception"
        return not self._running

    def signal(self, number, signal_number):
        os.kill(self._running[number], signal_number)

    def wait_until_stopped(self, number):
        assert os.WIFSTOPPED(os.waitpid(self._running[number], os.WUNTRACED)[1])

    def finish(self, codes=None):
        """Every rank exits with 0, or as `codes` says, and nothing has been reported."""
        eventually(lambda: self._reap() or -signal.SIGABRT in self._codes.values())
        if self.machine:
            self.machine.assert_clean()
        assert self._codes == dict.fromkeys(self._codes, 0) | (codes or {})

    def run(self, size, body, **variables):
        self.start(size, body, **variables)
        self.finish()

    def run_each(self, *bodies, codes=None, **variables):
        """One rank for each body."""
        self.start(len(bodies), lambda rank, device: bodies[rank.number](rank, device), **variables)
        self.finish(codes)

    def end_in(self, kind, size, body, **variables):
        """The first report, which must be of this kind. All but a stall abort a rank."""
        self.start(size, body, **variables)
        if kind == "stall":
            eventually(lambda: self._reap() or self.machine.reports(kind))
            self.machine.assert_clean()
        else:
            eventually(lambda: self._reap() or -signal.SIGABRT in self._codes.values())
        reports = self.machine.reports(kind)
        assert reports, f"no {kind} was reported; the ranks ended with {self._codes}"
        assert set(self._codes.values()) <= {0, -signal.SIGABRT}
        return reports[0]

    def close(self):
        for pid in self._running.values():
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        if self.machine:
            self.machine.close()
