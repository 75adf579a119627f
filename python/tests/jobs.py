"""Launchers, and network namespaces that stand for machines."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tensorwire as tw

_BESIDE = [Path(tw.get_library()), Path(sys.executable)]
COMMAND = next((str(p) for p in (b.with_name("tensorwire") for b in _BESIDE) if p.is_file()), None)
LAUNCHERS = {
    "run": [COMMAND, "run", "-n"],
    "openmpi": [
        *("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
        *("--mca", "oob_tcp_if_include", "lo", "-n"),
    ],
    "mpich": ["mpirun.mpich", "-launcher", "fork", "-localhost", "127.0.0.1", "-n"],
    "torchrun": [
        *(sys.executable, "-m", "torch.distributed.run", "--no-python", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--nproc-per-node"),
    ],
}


def under(launcher, size, *program):
    """The command that starts `size` ranks."""
    command = LAUNCHERS[launcher]
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed; `make setup` installs it")
    return [*command, size, *program]


def python(source):
    return [sys.executable, "-uc", f"import os, sys\nimport tensorwire as tw\n{source}"]


def slurm(rank, size, machines=1, step=0):
    """What `srun` gives a task."""
    variables = {"PROCID": rank, "NTASKS": size, "STEP_NUM_TASKS": size, "STEP_ID": step}
    variables |= {"NNODES": machines, "STEP_NUM_NODES": machines, "JOB_ID": os.getpid()}
    return {f"SLURM_{name}": str(value) for name, value in variables.items()}


class Process:
    def __init__(self, command, variables):
        pipe, environment = subprocess.PIPE, os.environ | {"OMP_NUM_THREADS": "1"} | variables
        self.popen = subprocess.Popen(
            list(map(str, command)),
            env=environment,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            text=True,
            start_new_session=True,
        )

    def line(self):
        line = self.popen.stdout.readline()
        assert line, self.popen.stderr.read()
        return line.rstrip("\n")

    def tell(self):
        self.popen.stdin.write("\n")
        self.popen.stdin.flush()

    def finish(self, status=0):
        """Gives the rest of its lines, sorted. What it wrote to stderr is then in `errors`."""
        output, self.errors = self.popen.communicate()
        assert self.popen.returncode == status, output + self.errors
        return sorted(output.splitlines())

    def stop(self):
        """A launcher that is killed may leave its ranks, so this asks first."""
        for ending in (signal.SIGTERM, signal.SIGKILL):
            if self.popen.poll() is None:
                os.killpg(self.popen.pid, ending)
            with contextlib.suppress(subprocess.TimeoutExpired):
                return self.popen.wait(15)


class Machine:
    """A network namespace, which lasts as long as the process that holds it."""

    def __init__(self, start, unshare, address):
        self._start, self.address = start, address
        self._holder = start([*unshare, "--net", "sh", "-c", "echo up; exec cat"])
        assert self._holder.line() == "up"
        self.pid = self._holder.popen.pid
        self.enter = ["nsenter", "--user", "--net", "--preserve-credentials", "--target", self.pid]

    def ip(self, *commands):
        for command in commands:
            self._start([*self.enter, "ip", *command.split()]).finish()

    def end(self):
        self._holder.finish()


@contextlib.contextmanager
def machines(start, count):
    """Machines on one bridge, with no route to anywhere else."""
    probe = "unshare --map-root-user --net ip link add name a type veth peer name b"
    tried = subprocess.run(probe, shell=True, capture_output=True, text=True)
    if tried.returncode:
        pytest.skip(f"cannot make network namespaces here: {tried.stderr}")
    made = [Machine(start, ["unshare", "--map-root-user"], "10.77.0.1")]
    made[0].ip("link add wire type bridge")
    for number in range(2, count + 1):
        made.append(Machine(start, [*made[0].enter, "unshare"], f"10.77.0.{number}"))
        made[0].ip(
            f"link add port{number} type veth peer name wire netns {made[-1].pid}",
            f"link set port{number} master wire up",
        )
    for machine in made:
        machine.ip(
            f"address add {machine.address}/24 dev wire", "link set wire up", "link set lo up"
        )
    yield made
    for machine in made:
        machine.end()
