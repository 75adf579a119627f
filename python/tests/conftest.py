"""Fixtures: a node on loopback, peers over each transport, and scripts in other processes."""

import os
import secrets
import subprocess
import sys
import textwrap

import pytest

import tensorwire as tw
from jobs import Process


@pytest.fixture(autouse=True)
def own_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith("TENSORWIRE_") and name != "TENSORWIRE_LIBRARY":
            monkeypatch.delenv(name)
    monkeypatch.setenv("TENSORWIRE_TOKEN", secrets.token_hex(16))


@pytest.fixture
def node(own_settings):
    with tw.Node() as node:
        yield node


@pytest.fixture
def transport():
    """Tests marked `both_transports` override this."""
    return "shm"


@pytest.fixture
def owner(node, transport):
    with tw.connect(node.address, transports=[transport]) as peer:
        yield peer


@pytest.fixture
def reader(node, transport):
    with tw.connect(node.address, transports=[transport]) as peer:
        yield peer


class Script:
    """Python source in a process of its own, with `tw`, `np`, `sys` and `address` defined."""

    def __init__(self, source, address):
        head = f"import sys\nimport numpy as np\nimport tensorwire as tw\naddress = {address!r}\n"
        pipe = subprocess.PIPE
        command = [sys.executable, "-u", "-c", head + textwrap.dedent(source)]
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True)

    def expect(self, line):
        said = self.process.stdout.readline()
        assert said == line + "\n", said or self.process.stderr.read()

    def tell(self):
        self.process.stdin.write("\n")
        self.process.stdin.flush()

    def finish(self, status=0, told=None):
        """Gives the rest of its output. It must have printed no error."""
        output, errors = self.process.communicate(told)
        assert (self.process.returncode, errors) == (status, ""), errors
        return output


@pytest.fixture
def script(node):
    started = []

    def start(source):
        started.append(Script(source, node.address))
        return started[-1]

    yield start
    unfinished = [script.process for script in started if script.process.returncode is None]
    for process in unfinished:
        process.kill()
        process.communicate()
    assert not unfinished, "the test did not check the exit status of a script"


@pytest.fixture
def start(monkeypatch):
    """Starts a command with these variables, and none of a launcher that runs the tests."""
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin:/sbin")
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_COMM_", "PMI_")) or name in ("RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)
    started = []

    def start(command, **variables):
        started.append(Process(command, variables))
        return started[-1]

    yield start
    unfinished = [process for process in started if process.popen.returncode is None]
    for process in unfinished:
        process.stop()
    assert not unfinished, "the test did not check the exit status of a process"
