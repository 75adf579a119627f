"""One C program and one Python program, unchanged, as 8 ranks under every launcher."""

import os
import re
import signal
import subprocess
import sys

import pytest

import tensorwire as tw
from jobs import COMMAND, machines, python, slurm, under
from samples import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

PYTHON_EXAMPLE = [sys.executable, ROOT / "examples/ranks.py"]
TORCHRUN = pytest.param("torchrun", marks=[pytest.mark.torch, pytest.mark.full])


def passed(size, transport="shm"):
    return [f"rank {rank} of {size} passed, over {transport}" for rank in range(size)]


@pytest.fixture(scope="module")
def c_example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    (folder / "libtensorwire.so.1").symlink_to(os.path.abspath(tw.get_library()))
    flags = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror", f"-I{ROOT / 'include'}"]
    inputs = [ROOT / "examples/c/ranks.c", folder / "libtensorwire.so.1", f"-Wl,-rpath,{folder}"]
    subprocess.run(
        [os.environ.get("CC", "cc"), *flags, *inputs, "-o", folder / "ranks"], check=True
    )
    return [folder / "ranks"]


@pytest.fixture(params=["c", "python"])
def example(request):
    return request.getfixturevalue("c_example") if request.param == "c" else PYTHON_EXAMPLE


@pytest.mark.parametrize("launcher", ["run", "openmpi", "mpich"])
def test_an_example_runs_under(start, launcher, example):
    job = start(under(launcher, 8, *example))
    assert (job.finish(), job.errors) == (passed(8), "")


@pytest.mark.torch
def test_the_python_example_runs_under_torchrun(start):
    assert start(under("torchrun", 8, *PYTHON_EXAMPLE)).finish() == passed(8)


def test_an_example_runs_with_slurms_variables(start, example):
    ranks = [start(example, **slurm(rank, 8)) for rank in range(8)]
    assert [line for rank in ranks for line in rank.finish()] == passed(8)


def test_an_example_runs_alone(start, example):
    assert start(example).finish() == passed(1)


@pytest.mark.parametrize("launcher", ["run", "openmpi", "mpich"])
def test_an_example_runs_on_reserved_slots(start, launcher, example):
    with tw.Node(resources={"cpu": 8}) as node:
        reserve = [COMMAND, "reserve", "--address", node.address, "-n", "8", "--"]
        assert start([*reserve, *under(launcher, "{n}", *example)]).finish() == passed(8)


def test_an_example_runs_across_three_machines_with_a_node_each(start, example):
    with machines(start, 3) as three:
        nodes, addresses = [], []
        for machine in three:
            join = ["--join", addresses[0]] if addresses else []
            serve = [COMMAND, "serve", "--listen", f"{machine.address}:0", *join]
            nodes.append(start([*machine.enter, *serve]))
            addresses.append(nodes[-1].line().removeprefix("listening on "))
        ranks = [
            start(
                [*three[rank // 3].enter, *example],
                TENSORWIRE_ADDRESS=addresses[rank // 3],
                **slurm(rank, 8, machines=3),
            )
            for rank in range(8)
        ]
        # Each reports the transport from the rank before it.
        expected = [passed(8, "shm" if rank % 3 else "tcp")[rank] for rank in range(8)]
        assert [line for rank in ranks for line in rank.finish()] == expected
        for node in reversed(nodes):
            node.popen.send_signal(signal.SIGTERM)
            node.finish()


@pytest.mark.parametrize("shared_node", [False, True])
@pytest.mark.parametrize("launcher", ["run", "openmpi", "mpich", TORCHRUN])
def test_two_jobs_at_once_do_not_meet(start, launcher, node, shared_node, tmp_path):
    # Each job's second rank comes late, so that both first ranks wait at the same time.
    source = f"""
import pathlib, time
import numpy as np
which, folder = os.environ["WHICH"], pathlib.Path({str(tmp_path)!r})
if "0" in map(os.environ.get, ["TENSORWIRE_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK"]):
    (folder / which).touch()
else:
    while len(list(folder.iterdir())) < 2:
        time.sleep(0.01)
    time.sleep(0.2)
with tw.init() as group:
    jobs = np.empty(group.size, np.int64)
    group.all_gather(jobs, np.array([int(which)]))
    sys.stdout.write(f"{{group.rank}} {{jobs}} {{group.name}}\\n")
"""
    variables = {"TENSORWIRE_ADDRESS": node.address} if shared_node else {}
    jobs = [start(under(launcher, 2, *python(source)), WHICH=which, **variables) for which in "12"]
    lines = [line.rpartition(" ") for job in jobs for line in job.finish()]
    assert [line[0] for line in lines] == ["0 [1 1]", "1 [1 1]", "0 [2 2]", "1 [2 2]"]
    assert len({line[2] for line in lines}) == 2


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("run", "mpich"),
        ("run", "run"),
        ("mpich", "openmpi"),
        ("openmpi", "run"),
        pytest.param("run", "torchrun", marks=pytest.mark.torch),
    ],
)
def test_the_innermost_launcher_counts(start, c_example, outer, inner):
    command = under(outer, 2, *under(inner, 3, "sh", "-c", '"$0"; exit $?', *c_example))
    assert start(command, **slurm(1, 4, machines=2)).finish() == sorted(passed(3) * 2)


@pytest.mark.parametrize("launcher", ["run", "mpich"])
def test_one_job_may_run_several_programs(start, c_example, launcher):
    # Rank 0 is still in the first program's group when the others start the second.
    first = (
        "import time\ngroup = tw.init()\ngroup.barrier()\ntime.sleep(1 if group.rank == 0 else 0)"
    )
    script = '"$@" && "$0" && "$0"'
    command = under(launcher, 3, "sh", "-c", script, *c_example, *python(first))
    assert start(command).finish() == sorted(passed(3) * 2)


def test_a_job_on_several_machines_needs_an_address(start, c_example, node):
    command = under("mpich", 4, "-hosts", "127.0.0.1:2,127.0.0.2:2", *c_example)
    job = start(command)
    assert job.finish(status=1) == []
    assert re.search(r"TW_UNAVAILABLE: .*tensorwire serve.*TENSORWIRE_ADDRESS=", job.errors)
    assert start(command, TENSORWIRE_ADDRESS=node.address).finish() == passed(4)


def test_the_manuals_example_runs_as_written(start, tmp_path, monkeypatch):
    page = (ROOT / "docs/groups.md").read_text()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "total.py").write_text(re.search(r"^```python\n(.*?)^```", page, re.S | re.M)[1])
    command, output = re.search(r"^```console\n\$ (.*?)\n(.*?)^```", page, re.S | re.M).groups()
    path = ":".join([*map(os.path.dirname, [COMMAND, sys.executable]), os.environ["PATH"]])
    assert start(["sh", "-c", command], PATH=path).finish() == output.splitlines()
